#include <cmath>
#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

// Zero where the C library does not tell.
size_t heap_bytes_in_use() {
#if defined(__GLIBC__) && __GLIBC_MINOR__ >= 33
  return mallinfo2().uordblks + mallinfo2().hblkhd;
#else
  return 0;
#endif
}

// Whole shares, accumulation, and exact mode.
std::vector<dist::TrainerOptions> every_mode() {
  return {{}, {.micro_batch = 2}, {.micro_batch = 2, .exact = true}};
}

dist::LossFunction loss_of(Net& model) {
  return [&model](const nn::Batch& batch) { return model.loss(batch); };
}

TEST(Trainer, FollowsOneProcessWithClippingAScheduleAndAShortLastBatch) {
  on_ranks({1, 2, 3, 4}, [](Group group) {
    for (dist::TrainerOptions options : every_mode()) {
      Net model, reference;
      const nn::SGDOptions rule{.lr = 0.3, .momentum = 0.9};
      nn::SGD optimizer(model.parameters(), rule), plain(reference.parameters(), rule);
      const nn::Batch rows = net_rows(24);
      options.clip = 0.45;
      options.schedule = nn::warmup_schedule(3);
      Session session(model, optimizer, rows, 11, group, loss_of(model), options);
      ASSERT_TRUE(session.trainer.train(6));

      ASSERT_EQ(session.reports.size(), 6u);
      for (const dist::StepReport& report : session.reports) {
        const int64_t first = (report.step - 1) % 3 * 11;
        const dist::Loss loss =
            reference.loss(rows_of(rows, first, std::min<int64_t>(first + 11, 24)));
        plain.zero_grad();
        loss.mean.backward();
        EXPECT_NEAR(report.grad_norm, nn::clip_grad_norm_(reference.parameters(), 0.45).item(),
                    1e-5);
        EXPECT_NEAR(report.loss, loss.mean.item(), 1e-5);
        EXPECT_NEAR(report.lr, 0.3 * options.schedule(report.step - 1), 1e-9);
        EXPECT_EQ(report.weight, loss.weight);
        plain.set_lr_factor(options.schedule(report.step - 1));
        plain.step();
      }
      EXPECT_TRUE(same_weights(model, reference));
    }
  });
}

TEST(Trainer, EvaluationCountsEachRowOnce) {
  on_ranks({3}, [](Group group) {
    for (const dist::TrainerOptions& options : every_mode()) {
      Net model;
      nn::SGD optimizer(model.parameters());
      Session session(model, optimizer, net_rows(4), 4, group, loss_of(model), options);
      model.drop.eval();
      nn::DataLoader held_out(as_dataset(net_rows(10)), {.batch_size = 8});
      const dist::Totals totals = session.trainer.evaluate(held_out, [&](const nn::Batch& batch) {
        EXPECT_FALSE(model.is_training() || is_grad_enabled());
        dist::Totals seen;
        for (int64_t row : batch["row"].to_vector<int64_t>()) ++seen[std::to_string(row)];
        return seen;
      });
      EXPECT_EQ(totals.size(), 10u);
      for (const auto& [row, count] : totals) EXPECT_EQ(count, 1) << row;
      EXPECT_TRUE(model.fc1.is_training() && !model.drop.is_training());
    }
  });
}

TEST(Trainer, EpochsHaveNewOrdersAndMasksFollowTheSampleNotTheRank) {
  on_ranks({1, 2, 3}, [](Group group) {
    Net model(0.5);
    nn::SGD optimizer(model.parameters());
    nn::DataLoader loader(as_dataset(net_rows(7)), {.batch_size = 7});
    const Tensor orders = zeros({3, 7}, DType::i64), masks = zeros({3, 7, 32});
    int64_t epoch = 0;
    dist::Trainer trainer(
        model, optimizer, loader, group,
        [&](const nn::Batch& batch) {
          const int64_t first = batch.first_row, end = first + batch.rows;
          orders[epoch].slice(0, first, end).copy_(batch["row"]);
          masks[epoch].slice(0, first, end).copy_(model.drop(ones({batch.rows, 32})));
          return model.loss(batch);
        },
        {.micro_batch = group.world_size()});
    for (; epoch < 3; ++epoch) trainer.train(epoch + 1);

    group.all_reduce(orders);
    group.all_reduce(masks);
    EXPECT_FALSE(same_bits(orders[0], orders[1]) || same_bits(orders[1], orders[2]));
    EXPECT_FALSE(same_bits(masks[0], masks[1]) || same_bits(masks[0][0], masks[0][4]));
    EXPECT_TRUE(same_as_in_first_job(
        group, "draws", serialize_safetensors({{"orders", orders}, {"masks", masks}})));
  });
}

// Row 4 alone takes a branch. One layer is used twice, and one never.
struct BranchingNet : Net {
  nn::Linear& twice = add<nn::Linear>("twice", 6, 6);
  nn::Linear& rare = add<nn::Linear>("rare", 6, 3);
  nn::Linear& never = add<nn::Linear>("never", 2, 2);

  dist::Loss loss(const nn::Batch& batch) {
    Tensor logits = (*this)(twice(tanh(twice(batch["x"]))));
    const Tensor takes_branch = eq(batch["row"], 4).to(DType::f32).unsqueeze(1);
    if (sum(takes_branch).item() > 0) logits = logits + takes_branch * rare(batch["x"]);
    return {cross_entropy(logits, batch["y"]), static_cast<double>(batch.rows)};
  }
};

TEST(Trainer, BranchesUnusedParametersAndTiedWeightsNeedNoFlag) {
  on_ranks({1, 3},
           [](Group group) {
             for (const dist::TrainerOptions& options : every_mode()) {
               BranchingNet model;
               BranchingNet reference;
               const Tensor untouched = model.never.weight.detach().clone();
               const nn::SGDOptions rule{.lr = 0.2, .momentum = 0.9, .weight_decay = 0.1};
               nn::SGD optimizer(model.parameters(), rule), plain(reference.parameters(), rule);
               const nn::Batch rows = net_rows(12);
               Session session(
                   model, optimizer, rows, 6, group,
                   [&](const nn::Batch& batch) { return model.loss(batch); }, options);
               session.trainer.train(4);
               for (int64_t first : {0, 6, 0, 6}) {
                 plain.zero_grad();
                 reference.loss(rows_of(rows, first, first + 6)).mean.backward();
                 plain.step();
               }
               EXPECT_TRUE(same_weights(model, reference));
               EXPECT_TRUE(same_bits(model.never.weight.detach(), untouched));
             }
           },
           {{"LOCKSTEP_BUCKET_MB", "0.0001"}});
}

TEST(Trainer, ASkipCountsWithWeightZero) {
  on_ranks({2}, [](Group group) {
    for (const dist::TrainerOptions& options : every_mode()) {
      Net model, reference;
      const nn::SGDOptions rule{.lr = 0.5, .weight_decay = 0.1};
      nn::SGD optimizer(model.parameters(), rule), plain(reference.parameters(), rule);
      const nn::Batch rows = net_rows(16);
      // Rank 1 skips its share of the first batch, and both skip the second.
      Session session(
          model, optimizer, rows, 8, group,
          [&](const nn::Batch& batch) {
            return batch["row"][0].item<int>() < 4 ? model.loss(batch) : dist::Loss{};
          },
          options);
      session.trainer.train(2);
      reference.loss(rows_of(rows, 0, 4)).mean.backward();
      plain.step();
      EXPECT_TRUE(same_weights(model, reference));
      EXPECT_EQ(session.reports[0].weight, 4);
      EXPECT_FALSE(session.reports[1].updated);
    }
  });
}

TEST(Trainer, AllDropANonFiniteStepNameTheRankAndGiveUpAfterMany) {
  on_ranks({3}, [](Group group) {
    std::string notices;
    set_log_sink([&](std::string_view message) { notices += message; });
    for (dist::TrainerOptions options : every_mode()) {
      Net model;
      nn::AdamW optimizer(model.parameters());
      enum { kNothing, kLoss, kGradient } spoil = kNothing;
      options.max_non_finite = 3;
      Session session(
          model, optimizer, net_rows(12), 12, group,
          [&](const nn::Batch& batch) {
            dist::Loss loss = model.loss(batch);
            if (spoil == kLoss && group.rank() == 1) loss.mean = loss.mean + NAN;
            if (spoil == kGradient && group.rank() == 2)
              loss.mean = loss.mean + sum(sqrt(model.fc1.bias * 0));
            return loss;
          },
          options);
      const auto state = [&] {
        return serialize_safetensors(model.state_dict()) +
               serialize_safetensors(optimizer.state_dict());
      };

      session.trainer.train(1);
      const std::string before = state();
      notices.clear();
      spoil = kLoss;
      session.trainer.train(2);
      spoil = kGradient;
      session.trainer.train(3);
      EXPECT_TRUE(state() == before);
      EXPECT_FALSE(session.reports[1].updated || session.reports[2].updated);
      if (group.rank() == 0) {
        EXPECT_TRUE(contains(notices, {"step 2 was dropped", "on rank 1step 3", "on rank 2"}));
      }

      spoil = kNothing;
      session.trainer.train(4);
      EXPECT_FALSE(state() == before);
      spoil = kLoss;
      EXPECT_TRUE(
          throws([&] { session.trainer.train(20); }, {"3 steps in a row", "step 7", "rank 1"}));
    }
    set_log_sink({});
  });
}

TEST(Trainer, ThePeriodicCheckNamesAFlippedBit) {
  on_ranks({2, 3}, [](Group group) {
    Net model;
    nn::SGD optimizer(model.parameters(), {.lr = 0});
    Session session(model, optimizer, net_rows(6), 6, group, loss_of(model), {.check_every = 4});
    session.trainer.train(5);
    if (group.rank() == 1) *static_cast<uint8_t*>(model.fc2.weight.raw_data()) ^= 1;
    EXPECT_TRUE(throws([&] { session.trainer.train(20); },
                       {group.world_size() == 3 ? "'fc2.weight' differs on rank 1"
                                                : "'fc2.weight' differs between ranks 0-1"}));
    EXPECT_EQ(session.trainer.steps(), 8);
  });
}

// docs/training.md quotes this loss.
TEST(Trainer, TermsOfALossMayEachHaveTheirOwnGlobalCount) {
  on_ranks({1, 3}, [](Group group) {
    for (dist::TrainerOptions options : every_mode()) {
      Net model, reference;
      nn::SGD optimizer(model.parameters(), {.lr = 1}), plain(reference.parameters(), {.lr = 1});
      const nn::Batch rows = net_rows(9);
      rows["y"].slice(0, 1, 6).fill_(-100);

      const Tensor tokens = zeros({});
      options.before_step = [&](std::span<const nn::Batch> share) {
        tokens.zero_();
        for (const nn::Batch& batch : share) tokens.add_(sum(ne(batch["y"], -100)).to(DType::f32));
        group.all_reduce(tokens);
      };
      const auto loss = [&](const nn::Batch& batch) {
        const Tensor logits = model(batch["x"]);
        const Tensor token_sum = cross_entropy(logits, batch["y"], {.reduction = Reduction::sum});
        const double share_of_batch = double(batch.rows) / double(batch.global_rows);
        const Tensor row_mean = mean(logits * logits);
        return dist::Loss{token_sum / (tokens.item() * share_of_batch) + row_mean, batch.rows};
      };
      Session session(model, optimizer, rows, 9, group, loss, options);
      session.trainer.train(1);

      const Tensor logits = reference(rows["x"]);
      const Tensor expected = cross_entropy(logits, rows["y"]) + mean(logits * logits);
      EXPECT_NEAR(session.reports[0].loss, expected.item(), 1e-5);
      expected.backward();
      plain.step();
      EXPECT_TRUE(same_weights(model, reference));
    }
  });
}

// docs/training.md quotes this run.
TEST(Trainer, TheManualsExampleLearns) {
  on_ranks({2}, [](Group group) {
    const auto dataset = as_dataset(net_rows(16));
    const std::filesystem::path path = shared_folder() / "checkpoint.safetensors";
    Net model;
    nn::AdamW optimizer(model.parameters(), {.lr = 0.1});
    nn::DataLoader loader(dataset, {.batch_size = 8});
    const auto loss = [&](const nn::Batch& batch) {
      return dist::Loss{cross_entropy(model(batch["x"]), batch["y"]), batch.rows};
    };
    dist::Trainer trainer(model, optimizer, loader, group, loss,
                          {.exact = true, .clip = 1, .checkpoint = path});
    trainer.resume();
    trainer.train(50 * loader.batches_per_epoch());
    trainer.save();

    nn::DataLoader in_order(dataset, {.batch_size = 8, .shuffle = false});
    dist::Totals totals = trainer.evaluate(in_order, [&](const nn::Batch& batch) {
      const Tensor hits = eq(argmax(model(batch["x"]), 1), batch["y"]);
      return dist::Totals{{"correct", sum(hits).item()}, {"rows", batch.rows}};
    });
    EXPECT_EQ(totals["correct"], 16);
    EXPECT_EQ(totals["rows"], 16);
  });
}

TEST(Trainer, MemoryStaysFlatOver100000Steps) {
  on_ranks({1}, [](Group group) {
    Net model(0.1);
    nn::SGD optimizer(model.parameters());
    nn::DataLoader loader(as_dataset(net_rows(10)), {.batch_size = 4});
    dist::Trainer trainer(model, optimizer, loader, group, loss_of(model));
    trainer.train(1000);
    const MemoryStats before = memory_stats(Device::cpu);
    const size_t heap_before = heap_bytes_in_use();
    trainer.train(101'000);
    EXPECT_EQ(memory_stats(Device::cpu).tensor_bytes, before.tensor_bytes);
    EXPECT_EQ(memory_stats(Device::cpu).system_allocations, before.system_allocations);
    EXPECT_LT(heap_bytes_in_use(), heap_before + 50'000);  // Under a byte a step.
  });
}

TEST(Trainer, RefusesWhatWouldSilentlyGoWrong) {
  on_ranks({2}, [](Group group) {
    Net model, other;
    nn::SGD optimizer(model.parameters()), foreign(other.parameters());
    const auto start = [&](nn::Optimizer& chosen, int64_t batch, uint64_t data,
                           const dist::TrainerOptions& options) {
      return [=, &chosen, &model] {
        Session(model, chosen, net_rows(8, data), batch, group, loss_of(model), options);
      };
    };
    EXPECT_TRUE(throws(start(foreign, 4, 1, {}), {"not the model's"}));
    EXPECT_TRUE(throws(start(optimizer, 4, 1, {.clip = -1}), {"clip", "-1"}));
    EXPECT_TRUE(throws(start(optimizer, 4 + group.rank(), 1, {}), {"rank 1", "batch size: 5"}));
    EXPECT_TRUE(throws(start(optimizer, 4, group.rank(), {}), {"different runs", "dataset"}));
    EXPECT_TRUE(throws(start(optimizer, 4, 1, {.definition = {{"seed", "1"}}}), {"key 'seed'"}));
  });
  static_assert(!std::is_constructible_v<dist::Loss, Tensor>, "a loss needs its weight");
}

TEST(Trainer, NamesARankWhoseLoaderIsAhead) {
  on_ranks({2}, [](Group group) {
    for (int64_t steps_before : {0, 2}) {
      Net model;
      nn::SGD optimizer(model.parameters());
      Session session(model, optimizer, net_rows(8), 4, group, loss_of(model), {.check_every = 5});
      if (steps_before > 0) session.trainer.train(steps_before);
      if (group.rank() == 1) session.loader.next();  // To print a sample, say.
      EXPECT_TRUE(throws([&] { session.trainer.train(9); }, {"different places", "rank 1"}));
    }
  });
}

TEST(Trainer, ALossFunctionCannotSpoilEarlierMicroBatches) {
  on_ranks({1, 2}, [](Group group) {
    const auto train = [&](Net& model, bool exact,
                           const std::function<void(const nn::Batch&)>& meddle) {
      nn::SGD optimizer(model.parameters(), {.lr = 0.1});
      const auto loss = [&](const nn::Batch& batch) {
        meddle(batch);
        return model.loss(batch);
      };
      Session(model, optimizer, net_rows(8), 8, group, loss, {.micro_batch = 2, .exact = exact})
          .trainer.train(2);
    };
    Net model, reference;
    const auto clear = [&](const nn::Batch&) { model.zero_grad(); };
    const auto go_back = [&](const nn::Batch& batch) { model.loss(batch).mean.backward(); };
    EXPECT_TRUE(throws([&] { train(model, false, clear); }, {"must not call zero_grad"}));
    EXPECT_TRUE(throws([&] { train(model, false, go_back); }, {"must not call backward"}));
    train(model, true, go_back);
    train(reference, true, [](const nn::Batch&) {});
    EXPECT_TRUE(same_weights(model, reference));
  });
}

TEST(Trainer, SaysOnceThatABufferDiffersBetweenRanks) {
  on_ranks({2}, [](Group group) {
    Net model;
    const Tensor seen = model.add_buffer("seen", zeros({6}));
    nn::SGD optimizer(model.parameters());
    const auto loss = [&](const nn::Batch& batch) {
      seen.add_(sum(batch["x"]));
      return model.loss(batch);
    };
    std::vector<std::string> notices;
    set_log_sink([&](std::string_view message) { notices.emplace_back(message); });
    Session(model, optimizer, net_rows(8), 4, group, loss, {.check_every = 1}).trainer.train(3);
    set_log_sink({});
    ASSERT_EQ(notices.size(), group.rank() == 0 ? 1u : 0u);
    for (const std::string& notice : notices) EXPECT_TRUE(contains(notice, {"'seen' differs"}));
  });
}

TEST(Trainer, Bf16StaysNearF32WithoutBeingIt) {
  on_ranks({2}, [](Group group) {
    std::vector<double> losses;
    for (DType precision : {DType::f32, DType::bf16}) {
      Net model;
      nn::SGD optimizer(model.parameters(), {.lr = 0.1});
      Session session(model, optimizer, net_rows(8), 8, group, loss_of(model),
                      {.precision = precision});
      session.trainer.train(3);
      losses.push_back(session.reports.back().loss);
    }
    EXPECT_NE(losses[0], losses[1]);
    EXPECT_NEAR(losses[0], losses[1], 0.02);
  });
}

}  // namespace
}  // namespace lockstep::test
