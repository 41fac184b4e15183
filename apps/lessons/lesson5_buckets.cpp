// Lesson 5: a gradient can travel while backward is still working on earlier layers.
// See docs/lessons/5-buckets.md.

#include "apps/lessons/lesson.h"

using namespace lockstep;

constexpr int kLayers = 6;
constexpr int64_t kWidth = 512, kRows = 64;

// Packs gradients into buckets as backward finishes them, and sends each bucket when it is full.
class Buckets {
 public:
  Buckets(const dist::ProcessGroup& group, size_t bytes) : group_(group), capacity_(bytes) {}

  void add(const Tensor& gradient) {
    filling_.push_back(gradient.flatten().clone());
    filled_ += gradient.nbytes();
    if (filled_ >= capacity_) send();
    group_.progress();  // Moves earlier buckets along, if no thread is doing so.
  }

  // All the summed gradients, in the order in which they were added.
  Tensor finish() {
    if (!filling_.empty()) send();
    for (const dist::Work& work : works_) work.wait();
    return cat(sent_);
  }
  size_t count() const { return sent_.size(); }

 private:
  void send() {
    sent_.push_back(cat(filling_));
    works_.push_back(group_.all_reduce_async(sent_.back()));  // Returns at once.
    filling_.clear();
    filled_ = 0;
  }

  const dist::ProcessGroup& group_;
  size_t capacity_, filled_ = 0;
  std::vector<Tensor> filling_, sent_;
  std::vector<dist::Work> works_;
};

// Returns the summed gradients.
static Tensor backward_with_buckets(const dist::ProcessGroup& group, const char* name,
                                    size_t bytes) {
  lesson::Network model(kLayers, kWidth);
  model.to(group.device());
  Buckets buckets(group, bytes);
  size_t early = 0;
  for (const Tensor& parameter : model.parameters()) {
    parameter.register_hook([&](const Tensor& gradient) {
      early = buckets.count();  // In the end: those that left before the last gradient was ready.
      buckets.add(gradient);
      return gradient;
    });
  }
  Generator random(/*seed=*/1, /*stream=*/group.rank());
  mean(model(randn({kRows, kWidth}, random).to(group.device()))).backward();
  Tensor sums = buckets.finish();

  if (group.rank() == 0) {
    fmt::print("{}: {} all-reduces, {} of them begun during backward\n", name, buckets.count(),
               early);
  }
  lesson::claim((early > 0) == (buckets.count() > 1), "all but a lone bucket overlap backward");
  return sums;
}

static void compare(const dist::ProcessGroup& group) {
  const Tensor one = backward_with_buckets(group, "One bucket for all ", SIZE_MAX);
  const Tensor some = backward_with_buckets(group, "Buckets of 2 MiB   ", 2 << 20);
  const Tensor many = backward_with_buckets(group, "One for each tensor", 1);
  lesson::claim(
      lesson::largest_difference(one, some) < 1e-5 && lesson::largest_difference(one, many) < 1e-5,
      "buckets change when gradients are summed, not the sums");
  if (group.rank() == 0) fmt::print("The sums are the same.\n");
}

int main(int argc, char** argv) {
  return lesson::run_on_ranks(argc, argv, 2, "Buckets and overlap", compare);
}
