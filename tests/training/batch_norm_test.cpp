// BatchNorm as a layer, and under Trainer and DistributedDataParallel. The op table has its kernel.
#include <cmath>

#include "tests/support/notices.h"
#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

struct NormedNet : nn::Module {
  explicit NormedNet(int64_t group_size)
      : conv((manual_seed(3), add<nn::Conv2d>("conv", 2, 3, 2, Conv2dOptions{}, false))),
        planes(add<nn::BatchNorm2d>("planes", 3, nn::BatchNormOptions{.group_size = group_size})),
        fc(add<nn::Linear>("fc", 12, 5, false)),
        columns(add<nn::BatchNorm1d>(
            "columns", 5, nn::BatchNormOptions{.momentum = {}, .group_size = group_size})),
        head(add<nn::Linear>("head", 5, 3)) {}

  Tensor backbone(const Tensor& x) { return planes(conv(x), Activation::relu).flatten(1); }
  Tensor operator()(const Tensor& x) {
    const auto body = [this](const Tensor& rows) { return columns(fc(backbone(rows))); };
    return head(tanh(recomputes ? nn::recompute(body, x) : body(x)));
  }
  dist::LossFunction loss() {
    return [this](const nn::Batch& batch) {
      return dist::Loss{cross_entropy((*this)(batch["x"]), batch["y"]), batch.rows};
    };
  }

  nn::Conv2d& conv;
  nn::BatchNorm2d& planes;
  nn::Linear& fc;
  nn::BatchNorm1d& columns;
  nn::Linear& head;
  bool recomputes = false;
};

nn::Batch image_rows(int64_t count) {
  Generator random(5);
  nn::Batch rows{{}, count, 0, count};
  rows.set("x", randn({count, 2, 3, 3}, random) + 1);
  rows.set("y", randint(0, 3, {count}, random));
  return rows;
}

void expect_same_state(const NamedTensors& actual, const NamedTensors& expected) {
  for (const auto& [name, value] : actual) {
    EXPECT_TRUE(close(value.to(DType::f32), expected[name].to(DType::f32), 1e-4)) << name;
    for (const float number : value.to(DType::f32).to_vector()) EXPECT_TRUE(std::isfinite(number));
  }
}

// One process, with no wrapper.
void train_alone(NormedNet& model, const nn::Batch& rows, int64_t batch_size, double momentum = 0) {
  nn::SGD optimizer(model.parameters(), {.lr = 0.1, .momentum = momentum});
  for (const nn::Batch& batch :
       nn::DataLoader(as_dataset(rows), {.batch_size = batch_size, .shuffle = false})) {
    optimizer.zero_grad();
    model.loss()(batch).mean.backward();
    optimizer.step();
  }
}

TEST(BatchNorm, WithOneGroupFiveStepsArePyTorchs) {
  const NamedTensors saved = load_safetensors(fixture("batch_norm.safetensors")).tensors;
  const auto part = [&](const std::string& prefix) {
    NamedTensors found;
    for (const auto& [name, value] : saved) {
      if (name.starts_with(prefix)) found.set(name.substr(prefix.size()), value);
    }
    return found;
  };
  on_ranks({1, 2}, [&](Group group) {
    const nn::Batch rows{part("rows."), 40, 0, 40};
    NormedNet alone(8), shared(8);
    for (NormedNet* model : {&alone, &shared}) model->load_state_dict(part("start."));
    train_alone(alone, rows, 8, 0.9);
    nn::SGD optimizer(shared.parameters(), {.lr = 0.1, .momentum = 0.9});
    Session(shared, optimizer, rows, 8, group, shared.loss()).trainer.train(5);
    for (NormedNet* model : {&alone, &shared}) {
      expect_same_state(model->state_dict(), part("end."));
      model->eval();
      EXPECT_TRUE(close((*model)(rows["x"]), saved["logits"], 1e-4));
    }
  });
}

TEST(BatchNorm, AveragesGroupsByTheirRows) {
  nn::BatchNorm1d layer(1, {.momentum = 1, .affine = false, .group_size = 3});
  const Tensor y = layer(tensor<float>({1, 2, 3, 10, 30}).reshape({5, 1}));
  EXPECT_TRUE(close(y.flatten(), tensor<float>({-1.22474f, 0, 1.22474f, -1, 1}), 1e-4));
  EXPECT_FLOAT_EQ(layer.running_mean.item(), (3 * 2 + 2 * 20) / 5.f);
  EXPECT_FLOAT_EQ(layer.running_var.item(), (3 * 1 + 2 * 200) / 5.f);
  // A row on its own has no variance to tell.
  EXPECT_EQ(layer(tensor<float>({4, 5, 6, 99}).reshape({4, 1})).to_vector().back(), 0);
  EXPECT_FLOAT_EQ(layer.running_mean.item(), 5);
  layer(full({1, 1}, 7));
  layer(full({3, 1}, NAN));
  EXPECT_FLOAT_EQ(layer.running_mean.item(), 5);
  EXPECT_EQ(layer.num_batches_tracked.item<int64_t>(), 2);
}

TEST(BatchNorm, RefusesWhatItCannotNormalize) {
  nn::BatchNorm2d layer(3);
  EXPECT_TRUE(throws([&] { layer(ones({4, 3})); }, {"[rows, 3, height, width]", "[4, 3]"}));
  EXPECT_TRUE(throws([&] { layer(ones({4, 2, 5, 5})); }, {"[4, 2, 5, 5]"}));
  EXPECT_TRUE(
      throws([&] { layer(ones({4, 3, 1, 1}), Activation::relu, ones({3})); }, {"residual"}));
  EXPECT_TRUE(throws([] { nn::BatchNorm1d(3, {.group_size = 0}); }, {"group_size", "0"}));
}

// The last batch has 2 rows, and then 1.
TEST(BatchNorm, J1_RanksAndMicroBatchesChangeNothing) {
  on_ranks({1, 2, 3, 4}, [](Group group) {
    for (const int64_t count : {38, 37}) {
      const nn::Batch rows = image_rows(count);
      NormedNet reference(4);
      train_alone(reference, rows, 18);
      for (const int64_t micro_batch : {0, 3, 9, 18}) {
        for (const bool exact : {false, true}) {
          NormedNet model(4);
          nn::SGD optimizer(model.parameters(), {.lr = 0.1});
          Session(model, optimizer, rows, 18, group, model.loss(),
                  {.micro_batch = micro_batch, .exact = exact})
              .trainer.train(3);
          expect_same_state(model.state_dict(), reference.state_dict());
          if (!exact) continue;
          EXPECT_TRUE(same_as_in_first_job(group, std::to_string(count * 100 + micro_batch),
                                           serialize_safetensors(model.state_dict())));
        }
      }
    }
  });
}

TEST(BatchNorm, J1_TheWrapperGivesOneProcesssResult) {
  on_ranks({1, 2, 3, 4}, [](Group group) {
    const nn::Batch rows = image_rows(38);
    NormedNet reference(4), model(4);
    train_alone(reference, rows, 18);
    Notices notices;
    dist::DistributedDataParallel ddp(model, group);
    nn::SGD optimizer(model.parameters(), {.lr = 0.1});
    nn::DataLoader loader(as_dataset(rows), {.batch_size = 18, .shuffle = false});
    loader.set_shard({group.rank(), group.world_size(), 4, false, {}, 4});
    for (int64_t step = 0; step < 3; ++step) {
      optimizer.zero_grad();
      const std::vector<nn::Batch> share = loader.next_micro_batches();
      for (const nn::Batch& batch : share) {
        std::optional<dist::Replica::NoSync> accumulating;
        if (&batch != &share.back()) accumulating.emplace(ddp);
        const nn::RandomScope scope(0, step, batch.first_row, batch.rows);
        ddp.backward(cross_entropy(ddp(batch["x"]), batch["y"]), static_cast<double>(batch.rows));
      }
      optimizer.step();
    }
    expect_same_state(model.state_dict(), reference.state_dict());
    EXPECT_EQ(notices.take(), "");

    ddp(rows["x"]);
    EXPECT_EQ(!!contains(notices.take(), {"\"planes\"", "RandomScope"}), group.world_size() > 1);
    const nn::RandomScope scope(0, 0, 19, 38);
    ddp(rows["x"]);
    EXPECT_TRUE(contains(notices.take(), {"groups of 4 rows", "row 19", "granule"}));
  });
}

TEST(BatchNorm, J2_ADroppedStepOrAStrayPassMovesNothing) {
  on_ranks({1, 3}, [](Group group) {
    for (const bool exact : {false, true}) {
      NormedNet model(4);
      nn::SGD optimizer(model.parameters(), {.lr = 0.1});
      bool spoils = false;
      const auto loss = [&](const nn::Batch& batch) {
        dist::Loss result = model.loss()(batch);
        if (spoils && batch.first_row == 0) result.mean = result.mean * NAN;
        return result;
      };
      Session session(model, optimizer, image_rows(12), 12, group, loss, {.exact = exact});
      session.trainer.train(1);
      const std::string before = serialize_safetensors(model.state_dict());
      Notices notices;
      model(image_rows(4)["x"] * 100);
      spoils = true;
      session.trainer.train(2);
      EXPECT_TRUE(contains(notices.take(), {"BatchNorm", "eval()"}));
      EXPECT_FALSE(session.reports.back().updated);
      EXPECT_TRUE(serialize_safetensors(model.state_dict()) == before);

      spoils = false;
      session.trainer.train(3);
      NormedNet reference(4);
      for (int step = 0; step < 2; ++step) train_alone(reference, image_rows(12), 12);
      expect_same_state(model.state_dict(), reference.state_dict());
    }
  });
}

TEST(BatchNorm, J2_AFrozenBackboneStaysThroughTrainAndARepeatedStep) {
  on_ranks({2, 1}, [](Group group) {
    const auto run = [&](int64_t group_size, bool resumes) {
      NormedNet model(group_size);
      model.backbone(image_rows(8)["x"]);
      for (const Tensor& weight : {model.conv.weight, model.planes.weight, model.planes.bias})
        weight.requires_grad_(false);
      const std::string frozen = serialize_safetensors(model.planes.state_dict());
      model.train();
      nn::SGD optimizer(model.parameters(), {.lr = 0.1});
      Session session(model, optimizer, image_rows(24), 8, group, model.loss(),
                      {.exact = true, .checkpoint = shared_folder() / "checkpoint"});
      if (resumes) {
        EXPECT_TRUE(session.trainer.resume());
      } else {
        session.trainer.train(2);
        session.trainer.save();
      }
      session.trainer.train(4);
      EXPECT_TRUE(serialize_safetensors(model.planes.state_dict()) == frozen);
      EXPECT_EQ(model.columns.num_batches_tracked.item<int64_t>(), 4);
      EXPECT_TRUE(same_as_in_first_job(group, "end", serialize_safetensors(model.state_dict())));
    };
    run(4, false);
    run(4, true);
    EXPECT_TRUE(throws([&] { run(2, true); }, {"BatchNorm groups"}));
  });
}

TEST(BatchNorm, FreezingCanBeSetApartFromTheWeight) {
  nn::BatchNorm1d layer(2);
  const Tensor x = tensor<float>({1, 2, 5, 8}).reshape({2, 2});
  layer.frozen = true;
  EXPECT_TRUE(close(layer(x), x));
  layer.frozen = false;
  layer.weight.requires_grad_(false);
  EXPECT_TRUE(close(layer(x).flatten(), tensor<float>({-1, -1, 1, 1})));
  EXPECT_EQ(layer.num_batches_tracked.item<int64_t>(), 1);
}

TEST(BatchNorm, F12_RecomputingCountsOnce) {
  on_ranks({1, 2}, [](Group group) {
    std::string bytes[2];
    for (const bool recomputes : {false, true}) {
      NormedNet alone(4), model(4);
      alone.recomputes = model.recomputes = recomputes;
      train_alone(alone, image_rows(20), 10);
      nn::SGD optimizer(model.parameters(), {.lr = 0.1});
      Session(model, optimizer, image_rows(20), 10, group, model.loss()).trainer.train(2);
      EXPECT_EQ(model.planes.num_batches_tracked.item<int64_t>(), 2);
      bytes[recomputes] =
          serialize_safetensors(alone.state_dict()) + serialize_safetensors(model.state_dict());
    }
    EXPECT_TRUE(bytes[0] == bytes[1]);
  });
}

}  // namespace
}  // namespace lockstep::test
