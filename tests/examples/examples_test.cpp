// The programs of apps/examples, against their PyTorch twins in twins.py and against themselves.
#include <sstream>

#include "lockstep/autograd/ops.h"
#include "lockstep/tensor/safetensors.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::test {
namespace {

struct Example {
  const char *name, *data;
  bool is_exact;
  const char* last_word = nullptr;
};

// Each dataset ends in a batch of two rows, which leaves one of three ranks with none.
const Example kExamples[] = {{"vae", "examples", true},
                             {"dcgan", "examples", false},
                             {"lstm", "examples/text.txt", false},
                             {"lstm", "examples/text.txt", true, "exact"},
                             {"contrastive", "examples", false}};

// One folder, trained on by one job after another.
class Training {
 public:
  explicit Training(const Example& example) : example_(example) {}

  void go_to_step(int step, int world_size) {
    Args command{program(std::string("example_") + example_.name), fixture(example_.data),
                 out_.path(), std::to_string(step)};
    if (example_.last_word != nullptr) command.emplace_back(example_.last_word);
    const auto outcomes = Ranks(world_size, command, {{"LOCKSTEP_DEVICE", "cpu"}}).wait();
    for (const Outcome& outcome : outcomes) {
      ASSERT_EQ(outcome.code, 0) << outcome;
      EXPECT_EQ(outcome.err, "");  // No notice.
    }
    std::istringstream words(outcomes[0].out);
    for (std::string word; words >> word;) {
      if (word == "loss" || word == "generator's") words >> losses_.emplace_back();
    }
  }

  Tensor losses() const { return tensor(losses_); }
  std::filesystem::path model() const { return out_ / "model.safetensors"; }
  std::string checkpoint() const { return read_file(out_ / "checkpoint.safetensors"); }

 private:
  const Example& example_;
  TempDir out_;
  std::vector<float> losses_;
};

// The fixture holds evenly spread elements of each weight.
void expect_to_follow_twin(const Training& training, const std::string& name) {
  const NamedTensors twin = load_safetensors(fixture("examples/twins.safetensors")).tensors;
  EXPECT_TRUE(close(training.losses(), twin[name + ".losses"], 1e-5));
  for (const auto& [key, weight] : load_safetensors(training.model()).tensors) {
    const Tensor& want = twin[name + "." + key];
    const Tensor got = weight.flatten().slice(0, 0, INT64_MAX, weight.numel() / 100 + 1);
    EXPECT_TRUE(close(got, want, 1e-5)) << key;
  }
}

class Examples : public testing::TestWithParam<size_t> {};

TEST_P(Examples, FollowPyTorchAtAnyRankCountAndAcrossAResume) {
  const Example& example = kExamples[GetParam()];
  Training alone(example), two(example), three(example), resumed(example);
  ASSERT_NO_FATAL_FAILURE(alone.go_to_step(5, 1));
  ASSERT_NO_FATAL_FAILURE(two.go_to_step(5, 2));
  ASSERT_NO_FATAL_FAILURE(three.go_to_step(5, 3));
  ASSERT_NO_FATAL_FAILURE(resumed.go_to_step(2, 2));
  ASSERT_NO_FATAL_FAILURE(resumed.go_to_step(5, 1));
  for (const Training* training : {&alone, &two, &three, &resumed}) {
    SCOPED_TRACE(training == &alone ? "alone" : training == &resumed ? "resumed" : "several ranks");
    expect_to_follow_twin(*training, example.name);
    if (!example.is_exact) continue;
    EXPECT_TRUE(read_file(training->model()) == read_file(alone.model()));
    EXPECT_TRUE(training->checkpoint() == alone.checkpoint());
  }
}

TEST_P(Examples, SayHowTheyAreCalled) {
  const Outcome outcome = run({program(std::string("example_") + kExamples[GetParam()].name)});
  EXPECT_EQ(outcome.code, 2);
  EXPECT_TRUE(contains(outcome.err, {"usage", "OUT_FOLDER"}));
}

INSTANTIATE_TEST_SUITE_P(All, Examples, testing::Range<size_t>(0, std::size(kExamples)),
                         [](const auto& info) {
                           const Example& example = kExamples[info.param];
                           return std::string(example.name) + (example.is_exact ? "_exact" : "");
                         });

}  // namespace
}  // namespace lockstep::test
