// Whatever model is built from the library's layers, exact mode gives it the same bytes at any rank
// count, across a resume, and with recomputation.
#include <algorithm>

#include "tests/support/lion.h"
#include "tests/support/notices.h"
#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

constexpr int kRandomModels = 40;
constexpr int64_t kRandomSteps = 6;

// Maps [rows, 6] to [rows, 6].
using Piece = std::function<Tensor(const Tensor&)>;

class RandomModel : public nn::Module {
 public:
  // The reference leaves recomputation out.
  RandomModel(uint64_t seed, bool recomputes) : dice_(seed, 1), recomputes_(recomputes) {
    manual_seed(seed);
    body_ = compose(3);
    for (const Tensor& parameter : parameters()) parameter.requires_grad_(roll(5) > 0);
    head_ = &add<nn::Linear>("head", 6, 3);
  }
  int roll(int sides) { return static_cast<int>(dice_.next() % sides); }
  dist::Loss loss(const nn::Batch& batch) {
    return {cross_entropy((*head_)(body_(batch["x"])), batch["y"]), batch.rows};
  }

 private:
  template <class Layer, class... Args>
  Piece layer(const Shape& row, Args... args) {
    Layer& made = add<Layer>(std::to_string(revision()), args...);
    return [&made, row](const Tensor& x) { return made(x.reshape(row)).reshape(x.shape()); };
  }

  Piece simple() {
    switch (roll(9)) {
      case 0:
        return layer<nn::LayerNorm>({-1, 6}, 6);
      case 1:
        return layer<nn::MultiheadAttention>({-1, 3, 2}, 2, 1);
      case 2:
        return layer<nn::Conv2d>({-1, 1, 2, 3}, 1, 1, 3, Conv2dOptions{.padding = 1});
      case 3:
        return layer<nn::GroupNorm>({-1, 2, 3}, 1, 2);
      case 4:
        return layer<nn::Dropout>({-1, 6}, 0.3);
      case 5:
        return [](const Tensor& x) { return x + randn_like(x) * shared_rand({}); };
      case 6:
        return layer<nn::GELU>({-1, 6});
      default:
        return layer<nn::Linear>({-1, 6}, 6, 6);
    }
  }

  Piece compose(int depth) {
    if (depth == 0) return made_.emplace_back(simple());
    const Piece a = compose(depth - 1), b = compose(roll(depth));
    switch (roll(6)) {
      case 0:  // Both branches.
        return [=](const Tensor& x) {
          const Tensor first = a(x);
          return first + b(x);
        };
      case 1:  // A branch that the data chooses, so that some micro-batches leave `b` unused.
        return [=](const Tensor& x) { return x[0][0].item() > 0 ? b(a(x)) : a(x); };
      case 2:  // Sharing.
        return [=, again = made_[roll(static_cast<int>(made_.size()))]](const Tensor& x) {
          return again(b(a(x)));
        };
      case 3:  // `b` is never used.
        return a;
      default:
        return [=, this](const Tensor& x) { return b(recomputes_ ? nn::recompute(a, x) : a(x)); };
    }
  }

  Generator dice_;
  const bool recomputes_;
  std::vector<Piece> made_;
  Piece body_;
  nn::Linear* head_ = nullptr;
};

std::unique_ptr<nn::Optimizer> random_optimizer(RandomModel& model) {
  const std::vector<Tensor> all = model.parameters();
  switch (model.roll(4)) {
    case 0:
      return std::make_unique<nn::SGD>(all, nn::SGDOptions{.lr = 0.05, .momentum = 0.9});
    case 1:
      return std::make_unique<nn::RMSprop>(all);
    case 2:
      return std::make_unique<Lion>(all, 0.01);
    default:
      return std::make_unique<nn::AdamW>(all, nn::AdamWOptions{.lr = 0.01});
  }
}

// The first job trains every model alone. Then each model draws two of the others: one takes its
// first steps and saves, and a later one resumes.
TEST(RandomModels, HaveTheSameBytesAtARandomRankCountAndAcrossAResume) {
  static const std::vector<int> kJobs{1, 3, 5, 2, 4};
  on_ranks(kJobs, [](Group group) {
    const auto job = std::find(kJobs.begin(), kJobs.end(), group.world_size()) - kJobs.begin();
    for (uint64_t seed = 0; seed < kRandomModels; ++seed) {
      Notices notices;
      RandomModel model(seed, job > 0);
      const int saver = 1 + model.roll(3), resumer = saver + 1 + model.roll(4 - saver);
      if (job != 0 && job != saver && job != resumer) continue;
      const std::string name = "model " + std::to_string(seed);
      const auto optimizer = random_optimizer(model);
      nn::DataLoader loader(as_dataset(net_rows(13 + model.roll(12), seed)),
                            {.batch_size = 3 + model.roll(10), .seed = seed});
      dist::Trainer trainer(model, *optimizer, loader, group,
                            std::bind_front(&RandomModel::loss, &model),
                            {.micro_batch = 1 + model.roll(3),
                             .exact = true,
                             .clip = 0.5 * model.roll(2),
                             .seed = seed,
                             .precision = model.roll(4) == 0 ? DType::bf16 : DType::f32,
                             .checkpoint = shared_folder() / (name + ".checkpoint")});
      const std::string start = serialize_safetensors(model.state_dict());
      EXPECT_EQ(trainer.resume(), job == resumer);
      trainer.train(job == saver ? 1 + model.roll(kRandomSteps - 1) : kRandomSteps);
      EXPECT_EQ(notices.take(), "") << name;
      if (job == saver) {
        trainer.save();
        continue;
      }
      const std::string end = serialize_safetensors(model.state_dict());
      EXPECT_TRUE(end != start) << name;
      EXPECT_TRUE(
          same_as_in_first_job(group, name, end + serialize_safetensors(optimizer->state_dict())));
    }
  });
}

TEST(Recompute, LeavesTheGptsBytesAsTheyWere) {
  const TempDir folder;
  const std::string flags =
      "gpt --layers 12 --batch 32 --width 8 --heads 2 --context 4 --dropout 0.1 --steps 2 --nproc "
      "2";
  for (const std::string more : {"", " --recompute"}) {
    const Outcome outcome = run(
        train_command(flags + more, folder / ("run" + more), {"--data", fixture("gpt/text.txt")}));
    ASSERT_EQ(outcome.code, 0) << outcome;
  }
  EXPECT_TRUE(read_file(folder / "run/checkpoint.safetensors") ==
              read_file(folder / "run --recompute/checkpoint.safetensors"));
}

}  // namespace
}  // namespace lockstep::test
