// Models and optimizers that change during a run or between two, and optimizers of one's own.
#include <algorithm>
#include <cmath>

#include "tests/support/lion.h"
#include "tests/support/notices.h"
#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

// A Net that may gain a last layer, with a temperature from outside it.
struct Growing : Net {
  Tensor operator()(const Tensor& x) {
    const Tensor logits = Net::operator()(x) * temperature;
    return last != nullptr ? (*last)(logits) : logits;
  }
  dist::Loss loss(const nn::Batch& batch) {
    return {cross_entropy((*this)(batch["x"]), batch["y"]), batch.rows};
  }
  // Ranks start it differently, so that a missing broadcast shows.
  void grow(nn::SGD& optimizer, int rank) {
    manual_seed(rank);
    last = &add<nn::Linear>("last", 3, 3);
    optimizer.add_param_group(last->parameters(), {.lr = 0.5});
  }
  nn::SGD make_optimizer() const {
    std::vector<Tensor> all = parameters();
    all.push_back(temperature);
    return nn::SGD(all, {.lr = 0.5});
  }

  const Tensor temperature = ones({}).requires_grad_();
  nn::Linear* last = nullptr;
};

void expect_like_one_process(const Growing& model) {
  Growing alone;
  nn::SGD optimizer = alone.make_optimizer();
  for (int step = 0; step < 4; ++step) {
    if (step == 2) alone.grow(optimizer, 0);
    optimizer.zero_grad();
    alone.loss(net_rows(7)).mean.backward();
    optimizer.step();
  }
  EXPECT_TRUE(same_weights(model, alone));
  EXPECT_TRUE(close(model.temperature, alone.temperature));
}

TEST(GrowingModel, FollowsOneProcessAfterRefreshAndThroughExtraParameters) {
  on_ranks({1, 3}, [](Group group) {
    Notices notices;
    Growing model;
    nn::SGD optimizer = model.make_optimizer();
    dist::DistributedDataParallel ddp(model, group, {{"temperature", model.temperature}});
    const nn::Batch own = share_of(net_rows(7), group);
    for (int step = 0; step < 4; ++step) {
      if (step == 2) model.grow(optimizer, group.rank()), ddp.refresh();
      optimizer.zero_grad();
      cross_entropy(ddp(own["x"]), own["y"]).backward();
      optimizer.step();
    }
    ddp.check_replicas();
    expect_like_one_process(model);
    EXPECT_EQ(notices.take(), "");

    model.add<nn::Linear>("uneven", 2, 1 + group.rank() / 2);
    if (group.world_size() > 1) {
      EXPECT_TRUE(throws([&] { ddp.refresh(); }, {"different models", "uneven.weight"}));
    }
  });
}

TEST(GrowingModel, IsFollowedByTrainer) {
  on_ranks({1, 3}, [](Group group) {
    for (const bool exact : {false, true}) {
      Growing model;
      nn::SGD optimizer = model.make_optimizer();
      Session session(model, optimizer, net_rows(7), 7, group,
                      std::bind_front(&Growing::loss, &model),
                      {.exact = exact, .extra_parameters = {{"temperature", model.temperature}}});
      session.trainer.train(2);
      model.grow(optimizer, group.rank());
      session.trainer.train(4);
      session.trainer.check_replicas();
      expect_like_one_process(model);

      optimizer.add_param_group({ones({5}).requires_grad_()}, {});
      EXPECT_TRUE(throws([&] { session.trainer.train(5); }, {"f32[5]", "extra_parameters"}));
    }
  });
}

TEST(GrowingModel, NeverDriftsInSilence) {
  on_ranks({2}, [](Group group) {
    Notices notices;
    Growing model;
    nn::SGD optimizer = model.make_optimizer();
    dist::DistributedDataParallel ddp(model, group);
    const nn::Batch own = share_of(net_rows(7), group);
    const auto step = [&](bool reduces_by_hand) {
      optimizer.zero_grad();
      cross_entropy(ddp(own["x"]), own["y"]).backward();
      if (reduces_by_hand) group.all_reduce(model.temperature.grad());
      optimizer.step();
      return group.all_gather_text(notices.take())[0];
    };
    EXPECT_EQ(step(true), "");
    EXPECT_TRUE(contains(step(false), {"parameter 4, f32[]", "extra_parameters"}));
    model.grow(optimizer, 0);
    EXPECT_TRUE(contains(step(false), {"'last.weight' and 1 more", "ddp.refresh()"}));
    EXPECT_EQ(step(false), "");
  });
}

TEST(OwnOptimizers, HaveTheSameBytesAtAnyWorldSizeAndAcrossAResume) {
  on_ranks({1, 3, 2}, [](Group group) {
    Net model(0.1);
    const auto& unused = model.add<nn::Linear>("unused", 2, 2);
    const Tensor untouched = unused.weight.detach().clone();
    Lion lion({model.fc1.weight, unused.weight}, 0.02);
    nn::RMSprop rmsprop({model.fc2.weight}, {.momentum = 0.5});
    nn::AdamW adamw({model.fc1.bias, model.fc2.bias}, {.lr = 0.02});
    nn::CombinedOptimizer all({lion, rmsprop, adamw});
    nn::ReduceLROnPlateau plateau(all, {.factor = 0.9, .patience = 2, .threshold = 0.9});
    Session session(model, all, net_rows(12), 12, group, std::bind_front(&Net::loss, &model),
                    {.exact = true,
                     .clip = 0.5,
                     .schedule = nn::warmup_schedule(3),
                     .checkpoint = shared_folder() / "saved"});
    if (group.world_size() == 2) {
      ASSERT_TRUE(session.trainer.resume());
    }
    while (session.trainer.steps() < 20) {
      session.trainer.train(session.trainer.steps() + 1);
      plateau.step(session.reports.back().loss);
      if (session.trainer.steps() == 6 && group.world_size() == 3) session.trainer.save();
    }
    EXPECT_LT(session.reports.back().loss, 0.6);
    EXPECT_LT(lion.lr(), 0.015);
    EXPECT_TRUE(same_bits(unused.weight, untouched));
    EXPECT_TRUE(same_as_in_first_job(
        group, "all",
        serialize_safetensors(model.state_dict()) + serialize_safetensors(all.state_dict())));
  });
}

TEST(OwnOptimizers, ChangeNothingInADroppedStep) {
  on_ranks({2}, [](Group group) {
    Net model, before;
    Lion lion(model.parameters(), 0.1);
    Session session(model, lion, net_rows(4), 4, group, [&](const nn::Batch& batch) {
      return dist::Loss{model.loss(batch).mean * (group.rank() == 1 ? NAN : 1), batch.rows};
    });
    session.trainer.train(1);
    EXPECT_FALSE(session.reports[0].updated);
    EXPECT_TRUE(same_weights(model, before));
    EXPECT_EQ(sum(lion.state_dict()["steps"]).item<int>(), 0);

    Lion other(before.parameters(), 0.1);
    EXPECT_TRUE(throws(
        [&] {
          Session(before, other, net_rows(4), 4, group, std::bind_front(&Net::loss, &before),
                  {.cuda_graph = true});
        },
        {"cannot record", "lion"}));
  });
}

// Three layers of one shape, named by digits as positions in an optimizer are.
struct Stack : nn::Module {
  explicit Stack(const std::vector<int>& order = {0, 1, 2}) {
    for (const int layer : order) {
      manual_seed(layer);
      layers[layer] = &add<nn::Linear>(std::to_string(layer), 6, 6);
    }
  }
  dist::Loss loss(const nn::Batch& batch) {
    Tensor x = batch["x"];
    for (nn::Linear* layer : layers) x = tanh((*layer)(x));
    return {cross_entropy(x * temperature, batch["y"]), batch.rows};
  }
  void freeze_first(bool frozen) const {
    for (const Tensor& parameter : layers[0]->parameters()) parameter.requires_grad_(!frozen);
  }
  std::vector<Tensor> all_but_first() const {
    std::vector<Tensor> found;
    for (const auto& [name, value] : named_parameters()) {
      if (!name.starts_with("0.")) found.push_back(value);
    }
    return found;
  }

  std::array<nn::Linear*, 3> layers{};
  const Tensor temperature = full({}, 2);
};

// Fine-tuning: after two steps the first layer thaws and joins as a group, and a rate is lowered.
struct FineTuning {
  FineTuning(Group group, const std::filesystem::path& path,
             const std::vector<int>& order = {0, 1, 2}, bool thawed_from_start = false,
             bool trains_temperature = false)
      : model(order) {
    model.freeze_first(true);
    dist::TrainerOptions options{.exact = true, .checkpoint = path};
    if (trains_temperature) {
      optimizer.add_param_group({model.temperature.requires_grad_()}, {.lr = 0.1});
      options.extra_parameters = {{"temperature", model.temperature}};
    }
    if (thawed_from_start) thaw();
    session.emplace(model, optimizer, net_rows(10), 4, group, std::bind_front(&Stack::loss, &model),
                    options);
  }
  void thaw() {
    model.freeze_first(false);
    optimizer.add_param_group(model.layers[0]->parameters(), {.lr = 0.02, .weight_decay = 0});
  }
  void train_four_steps() {
    trainer().train(2);
    thaw();
    trainer().train(3);
    optimizer.set_lr(0.1 / 7, 0);
    optimizer.set_lr(0.1 / 9, optimizer.group_count() - 1);
    trainer().train(4);
    trainer().save();
  }
  dist::Trainer& trainer() { return session->trainer; }
  bool has_bits_of(const FineTuning& other) const {
    const NamedTensors own = model.state_dict(), theirs = other.model.state_dict();
    return std::all_of(own.begin(), own.end(), [&](const auto& entry) {
      return same_bits(entry.second, theirs[entry.first]);
    });
  }

  Stack model;
  nn::AdamW optimizer{model.all_but_first(), {.lr = 0.05}};
  std::optional<Session> session;
};

TEST(Checkpoint, KeepsALateGroupAndItsRatesInAnyOrderOfLayers) {
  on_ranks({2}, [](Group group) {
    const std::filesystem::path path = shared_folder() / "saved";
    FineTuning unbroken(group, path);
    unbroken.train_four_steps();
    unbroken.trainer().train(7);

    for (const bool thawed_before_trainer : {true, false}) {
      FineTuning run(group, path, {2, 0, 1}, thawed_before_trainer);
      if (!thawed_before_trainer) {
        EXPECT_TRUE(throws([&] { run.trainer().resume(); },
                           {"group with '0.bias'", "before resume()", "saved_steps()"}));
        EXPECT_EQ(run.optimizer.lr(0), 0.05);
        run.thaw();
      }
      ASSERT_TRUE(run.trainer().resume());
      EXPECT_EQ(run.optimizer.lr(0), 0.1 / 7);
      EXPECT_EQ(run.optimizer.lr(1), 0.1 / 9);
      run.trainer().train(7);
      EXPECT_TRUE(run.has_bits_of(unbroken));
    }
  });
}

// Each job takes two more steps. The first also takes all six in one run.
TEST(Checkpoint, TellsAGrowingModelHowFarTheRunCame) {
  on_ranks({1, 3, 2}, [](Group group) {
    const auto train = [&](const std::string& name, int64_t more) {
      Growing model;
      nn::SGD optimizer = model.make_optimizer();
      Session session(model, optimizer, net_rows(7), 7, group,
                      std::bind_front(&Growing::loss, &model),
                      {.exact = true,
                       .checkpoint = shared_folder() / (group.rank() == 0 ? name : "elsewhere"),
                       .extra_parameters = {{"temperature", model.temperature}}});
      dist::Trainer& trainer = session.trainer;
      const int64_t saved = trainer.saved_steps();
      if (saved > 2) {
        EXPECT_TRUE(throws([&] { trainer.resume(); }, {"last.weight", "saved_steps()"}));
        model.grow(optimizer, 0);
      }
      EXPECT_EQ(trainer.resume(), saved > 0);
      EXPECT_EQ(trainer.steps(), saved);
      for (int64_t step = saved; step < saved + more; ++step) {
        if (step == 2) model.grow(optimizer, 0);
        optimizer.set_lr(0.5 / static_cast<double>(step + 1));
        trainer.train(step + 1);
      }
      trainer.save();
    };
    if (group.world_size() == 1) train("unbroken", 6);
    train("resumed", 2);
    if (group.world_size() == 2) {
      EXPECT_TRUE(read_file(shared_folder() / "resumed") ==
                  read_file(shared_folder() / "unbroken"));
    }
  });
}

TEST(OptimizerState, ListsRatesOnlyOnceTheyHaveChanged) {
  Net model;
  nn::SGD first(model.parameters(), {.lr = 0.5}), second(model.parameters(), {.lr = 0.5});
  const NamedTensors fresh = first.state_dict();
  EXPECT_EQ(fresh.size(), 1u);
  first.set_lr(0.25);
  second.load_state_dict(first.state_dict());
  EXPECT_EQ(second.lr(), 0.25);
  second.load_state_dict(fresh);
  EXPECT_EQ(second.lr(), 0.25);
  first.set_lr(0.5);
  EXPECT_FALSE(first.state_dict().contains("rates"));
  first.set_lr_factor(0.5);
  EXPECT_TRUE(first.state_dict().contains("rates"));
}

TEST(Checkpoint, RefusesAGroupWithOtherSettingsOrOneThatTheRunNeverHad) {
  on_ranks({2}, [](Group group) {
    FineTuning(group, shared_folder() / "late").train_four_steps();
    FineTuning other(group, shared_folder() / "late");
    other.optimizer.add_param_group(other.model.layers[0]->parameters(), {.weight_decay = 0.5});
    EXPECT_TRUE(throws([&] { other.trainer().resume(); },
                       {"'0.bias' was adamw(", "weight_decay=0), and is now", "weight_decay=0.5"}));
    EXPECT_TRUE(other.has_bits_of(FineTuning(group, "unused")));
    EXPECT_EQ(other.optimizer.lr(0), 0.05);

    FineTuning(group, shared_folder() / "early").trainer().save();
    EXPECT_TRUE(throws(
        [&] { FineTuning(group, shared_folder() / "early", {0, 1, 2}, true).trainer().resume(); },
        {"'0.bias' was absent"}));
  });
}

TEST(Checkpoint, StartsTheStateOfAParameterThatIsThawedBeforeTheResume) {
  on_ranks({2}, [](Group group) {
    FineTuning first(group, shared_folder() / "saved", {0, 1, 2}, true);
    FineTuning second(group, shared_folder() / "saved", {0, 1, 2}, true);
    first.model.freeze_first(true);
    first.trainer().train(2);
    first.trainer().save();
    first.model.freeze_first(false);
    ASSERT_TRUE(second.trainer().resume());
    for (FineTuning* run : {&first, &second}) run->trainer().train(4);
    EXPECT_TRUE(second.has_bits_of(first));
  });
}

// Each fixture is what train_four_steps saved, when its format was the newest.
TEST(Checkpoint, EachFormatResumesWithItsGroupsRatesAndState) {
  on_ranks({2}, [](Group group) {
    for (const bool is_second : {false, true}) {
      const auto saved =
          fixture(is_second ? "checkpoint_v2.safetensors" : "checkpoint_v1_groups.safetensors");
      FineTuning unbroken(group, shared_folder() / "new", {0, 1, 2}, false, is_second);
      unbroken.train_four_steps();
      unbroken.trainer().train(7);

      const std::filesystem::path copy = shared_folder() / "old";
      if (group.rank() == 0) write_file(copy, read_file(saved));
      FineTuning run(group, copy, {0, 1, 2}, false, is_second);
      if (!is_second) {
        EXPECT_TRUE(throws([&] { run.trainer().resume(); }, {"had 6 parameters", "add them"}));
      }
      run.thaw();
      ASSERT_TRUE(run.trainer().resume());
      run.trainer().train(7);
      EXPECT_TRUE(same_weights(run.model, unbroken.model));
      EXPECT_TRUE(close(run.model.temperature, unbroken.model.temperature));
    }
  });
}

}  // namespace
}  // namespace lockstep::test
