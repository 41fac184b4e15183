// A checkpoint says which run it belongs to in prose, which is compared for equality. If one of
// these spellings changes, or a key comes or goes, users' checkpoints no longer resume. One
// without "rules of reading" is resumed under the first rules, which add no key.
#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

std::string identity_in(const std::filesystem::path& checkpoint) {
  std::string text = "\n";
  for (const auto& [key, value] : load_safetensors(checkpoint).metadata) {
    if (key.starts_with("run.")) text.append(key, 4).append(": ").append(value).append("\n");
  }
  return text;
}

std::string identity_of_command(const std::string& words, const std::string& data = "synthetic") {
  const TempDir out;
  const Outcome outcome = run(train_command(words, out.path(), {"--steps", "2", "--data", data}));
  EXPECT_EQ(outcome.code, 0) << outcome.err;
  return identity_in(out / "checkpoint.safetensors");
}

TEST(CheckpointIdentity, OfTheToy) {
  EXPECT_EQ(identity_of_command("toy --batch 8 --no-shuffle --warmup 3"), R"(
batch size: 8
clip: 0
data order: unshuffled
dataset: 3840 rows with fingerprint 7de4ba398e75ce33
exact mode: off
model: toy(input=[10], outputs=5, width=10, dropout=0)
optimizer: sgd(lr=0.001, momentum=0, dampening=0, weight_decay=0, nesterov=false)
precision: f32
rules of reading: 2
schedule: constant with a warm-up of 3
seed: 0
)");
}

TEST(CheckpointIdentity, OfTheMlp) {
  EXPECT_EQ(
      identity_of_command(
          "mlp --batch 8 --width 4 --dropout 0.1 --optimizer adam --exact --clip 0.5 --seed 7"),
      R"(
batch size: 8
clip: 0.5
data order: shuffled with seed 7
dataset: 3840 rows with fingerprint e37accfe0345b21c
exact mode: on, with micro-batches of 1
model: mlp(input=[1, 28, 28], classes=10, width=4, layers=2, dropout=0.1)
optimizer: adam(lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0)
precision: f32
rules of reading: 2
schedule: constant
seed: 7
)");
}

TEST(CheckpointIdentity, OfTheCnn) {
  EXPECT_EQ(
      identity_of_command(
          "cnn --batch 2 --width 4 --channels 2 --schedule cosine --warmup 1 --precision bf16"),
      R"(
batch size: 2
clip: 0
data order: shuffled with seed 0
dataset: 3840 rows with fingerprint 4c7ef4b70ee7daa8
exact mode: off
model: cnn(input=[1, 28, 28], classes=10, width=4, channels=2, dropout=0)
optimizer: adamw(lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01)
precision: bf16
rules of reading: 2
schedule: cosine over 2 steps with a warm-up of 1
seed: 0
)");
}

TEST(CheckpointIdentity, OfTheGpt) {
  EXPECT_EQ(identity_of_command("gpt --batch 2 --width 8 --heads 2 --layers 1 --context 4",
                                fixture("gpt/text.txt")),
            R"(
batch size: 2
clip: 0
data order: shuffled with seed 0
dataset: 369 rows with fingerprint e628e5b79854edd0
exact mode: off
model: gpt(vocabulary=256, context=4, window=4, width=8, heads=2, layers=1, dropout=0)
optimizer: adamw(lr=0.001, betas=(0.9, 0.999), eps=1e-08, weight_decay=0.01)
precision: f32
rules of reading: 2
schedule: constant
seed: 0
)");
}

TEST(CheckpointIdentity, OfWhatOnlyAProgramCanAskFor) {
  on_ranks({1}, [](Group group) {
    Net model;
    nn::SGD optimizer(model.fc1.parameters(), {.lr = 0.5, .momentum = 0.25, .nesterov = true});
    optimizer.add_param_group(model.fc2.parameters(),
                              {.lr = 2, .momentum = 0.5, .dampening = 0.125, .weight_decay = 0.75});
    nn::DataLoader loader(as_dataset(net_rows(9)), {.batch_size = 4, .drop_last = true});
    const std::filesystem::path path = shared_folder() / "checkpoint";
    dist::Trainer(model, optimizer, loader, group, std::bind_front(&Net::loss, &model),
                  {.checkpoint = path, .definition = {{"own key", "own value"}}})
        .save();
    EXPECT_TRUE(contains(
        identity_in(path),
        {"\nbatch size: 4, never short\n", "\nown key: own value\n",
         "\noptimizer: sgd(lr=0.5, momentum=0.25, dampening=0, weight_decay=0, nesterov=true), "
         "sgd(lr=2, momentum=0.5, dampening=0.125, weight_decay=0.75, nesterov=false)\n"}));
  });
}

}  // namespace
}  // namespace lockstep::test
