// The ResNets, and `lockstep train` and `predict` on pictures.
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>
#include <sstream>

#include "apps/data/pictures/config.h"
#include "apps/data/pictures/folder.h"
#include "apps/models/resnet/weights.h"
#include "apps/models/trained.h"
#include "lockstep/autograd/autograd.h"
#include "lockstep/autograd/ops.h"
#include "tests/support/expect.h"
#include "tests/support/process.h"
#include "tests/vision/pictures.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

// As in make_pictures.py.
Tensor patterned(const std::string& name, const Shape& shape) {
  Tensor values = empty(shape);
  const bool is_scale = name.ends_with("weight") || name.ends_with("running_var");
  const float gain =
      shape.size() > 1 ? std::sqrt(3.f * shape[0] / static_cast<float>(shape.numel())) : 0.25f;
  const float offset = shape.size() <= 1 && is_scale ? 1 : 0;
  float* value = values.data<float>();
  for (int64_t i = crc_of(name) % 1000, end = i + values.numel(); i < end; ++i)
    *value++ = offset + gain * static_cast<float>((i * i % 10007 * 31 + i) % 2001 - 1000) / 1000;
  return values;
}

TEST(SlowResNet, HasTimmsTensorsAndLogits) {
  const NoGrad no_grad;
  for (const int64_t depth : {18, 34, 50}) {
    const auto model = apps::make_model({.name = "resnet",
                                         .input = {3, 40, 33},
                                         .outputs = 4,
                                         .width = 64,
                                         .layers = depth,
                                         .will_be_loaded = true});
    std::map<std::string, std::string> shapes;
    for (const auto& [name, value] : model->state_dict()) {
      shapes[name] = to_string(value.shape());
      if (value.dim() > 0) value.copy_(patterned(name, value.shape()));
    }
    std::string names;
    for (const auto& [name, shape] : shapes) names += name + shape;
    const NamedTensors& timms = expected_of_pictures();
    EXPECT_EQ(crc_of(names), timms["names." + std::to_string(depth)].item<int64_t>());
    model->eval();
    const Tensor logits = (*model)(patterned("x", {2, 3, 40, 33}) * 40);
    EXPECT_TRUE(close(logits, timms["logits." + std::to_string(depth)], 1e-4)) << depth;
  }
}

class PictureRuns : public testing::Test {
 protected:
  PictureRuns() {
    write_colours(folder / "train", 14);
    write_colours(folder / "test", 3, 2);
  }

  // Paths are given as @NAME.
  Args command(const std::string& words, const std::string& name = "lockstep") const {
    Args all{program(name)};
    std::istringstream stream(words);
    for (std::string word; stream >> word;)
      all.push_back(word[0] == '@' ? (folder / word.substr(1)).string() : word);
    return all;
  }
  Outcome succeed(const std::string& words, const std::string& name = "lockstep",
                  const Env& env = {{"LOCKSTEP_DEVICE", "cpu"}}) const {
    const Outcome outcome = run(command(words, name), env);
    EXPECT_EQ(outcome.code, 0) << words << "\n" << outcome;
    return outcome;
  }
  testing::AssertionResult refuses(const std::string& words, Phrases phrases) const {
    const Outcome outcome = run(command(words));
    if (outcome.code != 2) return testing::AssertionFailure() << outcome;
    return contains(outcome.err, phrases);
  }
  std::string weights(const std::string& out) const {
    return read_file(folder / out / "model.safetensors");
  }
  static double figure(const Outcome& outcome, const char* key) {
    return nlohmann::json::parse(outcome.out).at(key);
  }

  const TempDir folder;
  const std::string small = "train resnet --data @train --width 2 --image-size 16 --json ";
  // An epoch's last batch has two rows.
  const std::string exact = small + "--exact --augment crop --dropout 0.1 --batch 20 --bn-group 4 ";
};

TEST_F(PictureRuns, J3_LearnAndPredictByTheClassesNames) {
  fs::remove_all(folder / "test/blue");
  for (const std::string model :
       {"resnet --width 4 --optimizer adam --lr 0.01", "cnn --channels 4"}) {
    const Outcome trained =
        succeed("train " + model + " --data @train --test-data @test --image-size 16 --batch 14 " +
                "--epochs 12 --augment flip --json --overwrite --out @run");
    EXPECT_EQ(figure(trained, "test_samples"), 6);
    EXPECT_EQ(figure(trained, "test_accuracy"), 1);

    write_file(folder / "test/red/9.jpg", "");
    const Outcome all = succeed("predict @run --data @test --probabilities");
    EXPECT_TRUE(all.out.starts_with("file,class,p(blue),p(green),p(red)\n")) << all;
    EXPECT_TRUE(contains(all.out, {"green/2.png,green,", "red/0.png,red,", "red/9.jpg,\"\","}));
    EXPECT_TRUE(contains(all.err, {"red/9.jpg: it is empty"}));
    EXPECT_TRUE(succeed("predict @run --data @train/blue/3.png").out.ends_with("3.png,blue\n"));
    EXPECT_TRUE(refuses("predict @run --data @test/red/9.jpg", {"takes pictures", "empty"}));
    EXPECT_TRUE(refuses("predict @run --prompt a", {"--data"}));
  }
}

// The loss on held-out pictures and `predict` both follow config.json, which follows --init's.
TEST_F(PictureRuns, J6_J7_EvaluationAndPredictUseTheSavedRecipe) {
  succeed(small + "--steps 3 --out @first");
  write_file(folder / "first/config.json",
             R"({"architecture": "resnet18", "pretrained_cfg": {"input_size": [3, 20, 20],
                 "crop_pct": 0.7, "interpolation": "bicubic", "mean": [0.1, 0.2, 0.3]}})");
  const Outcome tuned = succeed(
      "train resnet --init @first --data @train --test-data @test --augment crop --out @run "
      "--json");
  const apps::pictures::Preprocessing recipe{.size = 20,
                                             .crop_share = 0.7,
                                             .filter = apps::pictures::Filter::bicubic,
                                             .mean = {0.1f, 0.2f, 0.3f}};
  const auto model = apps::load_run(folder / "run");
  double loss = 0;
  const std::vector<apps::Prediction> predictions = model->predict(folder / "test");
  ASSERT_EQ(predictions.size(), 9);
  for (size_t i = 0; i < predictions.size(); ++i) {
    const Tensor x = prepare(apps::pictures::decode(read_file(predictions[i].keys[0])), recipe);
    const double own = softmax(model->forward(x.unsqueeze(0))).to_vector()[i / 3];
    EXPECT_NEAR(predictions[i].values[i / 3], own, 1e-5);
    loss -= std::log(own) / 9;
  }
  EXPECT_NEAR(figure(tuned, "test_loss"), loss, 1e-4);
}

TEST_F(PictureRuns, J1_J4_J7_TheSameBytesAtAnyRankCountAndAcrossAResume) {
  write_file(folder / "train/red/cut.jpg", picture_file("plain.jpg").substr(0, 300));
  std::string damaged = read_file(folder / "train/blue/1.png");
  damaged[damaged.size() / 2] ^= 1;
  write_file(folder / "train/blue/1.png", damaged);

  succeed(exact + "--steps 5 --workers 0 --out @1");
  for (const std::string ranks : {"2", "3", "5"}) {
    const Outcome outcome = succeed(exact + "--steps 5 --nproc " + ranks + " --out @" + ranks);
    EXPECT_TRUE(contains(outcome.err, {"skipped 1 of 43", "red/cut.jpg", "blue/1.png"}));
    EXPECT_TRUE(weights(ranks) == weights("1")) << ranks;
  }
  succeed(exact + "--steps 2 --nproc 3 --out @resumed");
  succeed(exact + "--steps 5 --nproc 2 --resume --out @resumed");
  EXPECT_TRUE(weights("resumed") == weights("1"));
  EXPECT_TRUE(refuses(exact + "--steps 6 --resume --out @1 --bn-group 2", {"group"}));
  fs::remove(folder / "train/green/0.png");
  EXPECT_TRUE(refuses(exact + "--steps 6 --resume --out @1", {"dataset"}));
}

TEST_F(PictureRuns, F12_RecomputingGivesTheSameBytesInLessMemory) {
  succeed(exact + "--depth 50 --steps 2 --out @plain");
  succeed(exact + "--depth 50 --steps 2 --recompute --out @again");
  EXPECT_TRUE(weights("again") == weights("plain"));
  const std::string bench = "bench step resnet --width 4 --image-size 64 --rows 8 --seconds 0.01 ";
  EXPECT_LT(figure(succeed(bench + "--recompute"), "peak_tensor_mib"),
            figure(succeed(bench), "peak_tensor_mib"));
}

TEST_F(PictureRuns, InitTakesTorchvisionsNamesAndReplacesTheHead) {
  apps::ModelSpec spec{
      .name = "resnet", .input = {3, 8, 8}, .outputs = 7, .width = 2, .layers = 34};
  NamedTensors file;
  for (const auto& [name, value] : apps::make_model(spec)->state_dict()) {
    if (!name.ends_with("num_batches_tracked")) file.set(name, value);
  }
  save_safetensors(folder / "old.safetensors", file);
  const std::string tune =
      "train resnet --init @old.safetensors --lr 0 --steps 1 --overwrite --out @run ";
  EXPECT_TRUE(
      contains(succeed(tune + "--data @train --image-size 16").err, {"7 classes", "for 3"}));
  const NamedTensors tuned = load_safetensors(folder / "run/model.safetensors").tensors;
  EXPECT_TRUE(same_bits(tuned["layer3.5.conv2.weight"], file["layer3.5.conv2.weight"]));
  EXPECT_EQ(tuned["fc.weight"].shape(), (Shape{3, 16}));
  EXPECT_EQ(apps::pictures::Config::in_folder(folder / "run")->architecture, "resnet34");

  save_safetensors(folder / "grey.safetensors",
                   {{"x", randn({6, 9, 9})}, {"y", randint(0, 2, {6})}});
  EXPECT_TRUE(contains(succeed(tune + "--data @grey.safetensors").err, {"grey"}));
  EXPECT_TRUE(succeed("predict @run --data @grey.safetensors").out.starts_with("prediction\n"));

  EXPECT_TRUE(refuses(tune + "--data @train --depth 18", {"--depth is 18", "34"}));
  write_file(folder / "run/config.json", R"({"architecture": "resnetblur34"})");
  EXPECT_TRUE(refuses("train resnet --init @run --data @train --out @other", {"resnetblur34"}));
}

TEST_F(PictureRuns, AHeadServesOnlyTheClassesThatItKnows) {
  succeed(small + "--steps 1 --out @first");
  const std::string tune = small + "--init @first --steps 1 --overwrite --out @run";
  EXPECT_FALSE(contains(succeed(tune).err, {"has a head for"}));
  fs::rename(folder / "train/blue", folder / "train/yellow");
  EXPECT_TRUE(contains(succeed(tune).err, {"3 classes of other names"}));
  EXPECT_TRUE(refuses("train llama --init @first --data synthetic --out @other", {"train resnet"}));
}

TEST_F(PictureRuns, APictureNeedsNoEndingAndARunIsNoClass) {
  fs::rename(folder / "train/red/0.png", folder / "train/red/0");
  write_file(folder / "train/red/README", "notes");
  for (const std::string steps : {"1", "2"}) {
    const Outcome outcome = succeed(small + "--out @train/run --resume --steps " + steps);
    EXPECT_TRUE(contains(outcome.err, {"on 42 rows"}));
    EXPECT_FALSE(contains(outcome.err, {"skipped"}));
  }
}

TEST_F(PictureRuns, RefuseFlagsThatDoNotApply) {
  EXPECT_TRUE(refuses("train mlp --data @train --out @run", {"resnet and cnn"}));
  EXPECT_TRUE(refuses("train cnn --data @train --depth 18 --out @run", {"--depth is for resnet"}));
  EXPECT_TRUE(refuses(small + "--depth 101 --out @run", {"18, 34 or 50"}));
  EXPECT_TRUE(refuses("train cnn --data synthetic --augment flip --out @run", {"--augment"}));
  EXPECT_TRUE(refuses(small + "--test-data @test/red/0.png --out @run", {"--test-data", "folder"}));
}

#ifdef LOCKSTEP_HAS_EMULATOR
using SlowPictureRuns = PictureRuns;

TEST_F(SlowPictureRuns, TrainOnTheEmulatedGpuInBothPrecisions) {
  const Env gpus{
      {"LOCKSTEP_DEVICE", "cuda"}, {"EMULATOR_GPUS", "2"}, {"CUDA_VISIBLE_DEVICES", "0,1"}};
  const std::string flags =
      "train resnet --data @train --width 2 --image-size 8 --json --batch 16 --bn-group 8 --lr "
      "0.001 ";
  const auto on_gpu = [&](const std::string& more) {
    return succeed(flags + more, "lockstep_emulated", gpus);
  };
  const auto statistics = [&](const std::string& out) {
    return load_safetensors(folder / out / "model.safetensors").tensors["layer2.0.bn1.running_var"];
  };
  const double on_cpu = figure(succeed(flags + "--out @cpu"), "loss");
  EXPECT_NEAR(figure(on_gpu("--cuda-graph --out @f32"), "loss"), on_cpu, 1e-3);
  EXPECT_TRUE(close(statistics("f32"), statistics("cpu"), 1e-4));
  EXPECT_NEAR(figure(on_gpu("--precision bf16 --exact --out @1"), "loss"), on_cpu, 0.1);
  EXPECT_TRUE(close(statistics("1"), statistics("cpu"), 2e-2));
  on_gpu("--precision bf16 --exact --recompute --nproc 2 --out @2");
  EXPECT_TRUE(weights("2") == weights("1"));
}
#endif

}  // namespace
}  // namespace lockstep::test
