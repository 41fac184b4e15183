#include <cmath>

#include "lockstep/dist/training/sum_tree.h"
#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

using Reports = std::vector<dist::StepReport>;

// A Trainer that keeps its reports, on unshuffled rows.
struct Session {
  Session(nn::Module& model, nn::Optimizer& optimizer, const nn::Batch& rows, int64_t batch,
          Group group, dist::LossFunction loss, dist::TrainerOptions options = {})
      : loader(as_dataset(rows), {.batch_size = batch, .shuffle = false}),
        trainer(model, optimizer, loader, group, std::move(loss), reporting(std::move(options))) {}

  dist::TrainerOptions reporting(dist::TrainerOptions options) {
    options.on_step = [this](const dist::StepReport& report) { reports.push_back(report); };
    return options;
  }

  Reports reports;
  nn::DataLoader loader;
  dist::Trainer trainer;
};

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

TEST(Trainer, ExactModeGivesTheSameBitsAtEveryWorldSize) {
  on_ranks({1, 2, 3, 4, 5, 8}, [](Group group) {
    for (int64_t micro_batch : {1, 3, 10, 29}) {  // From many subtrees in a rank to idle ranks.
      Net model(0.3);
      nn::AdamW optimizer(model.parameters(), {.lr = 0.05});
      nn::DataLoader loader(as_dataset(net_rows(60)), {.batch_size = 29, .seed = 3});
      nn::DataLoader held_out(as_dataset(net_rows(41, 2)), {.batch_size = 29, .shuffle = false});
      std::string numbers;
      const auto note = [&](double value) {
        numbers.append(reinterpret_cast<char*>(&value), sizeof value);
      };
      dist::Trainer trainer(
          model, optimizer, loader, group,
          [&](const nn::Batch& batch) {
            return batch.first_row == 3 ? dist::Loss{} : model.loss(batch);
          },
          {.micro_batch = micro_batch,
           .exact = true,
           .clip = 0.3,
           .on_step = [&](const dist::StepReport& report) { note(report.loss); }});
      trainer.train(7);
      note(trainer.evaluate(held_out, [&](const nn::Batch& batch) {
        return dist::Totals{{"loss", model.loss(batch).mean.item() / 3.0}};
      })["loss"]);
      EXPECT_TRUE(same_as_in_first_job(group, "micro-batch " + std::to_string(micro_batch),
                                       serialize_safetensors(model.state_dict()) + numbers));
    }
  });
}

TEST(SumTree, AnySplitGivesOneOrderInLogarithmicallyFewPieces) {
  using dist::detail::SumTree;
  using Terms = std::vector<std::string>;
  const auto push = [](SumTree& tree, Terms& terms, SumTree::Subtree subtree, std::string term) {
    terms.push_back(std::move(term));
    tree.push(subtree, [&](size_t i) {
      terms[i] = "(" + terms[i] + " " + terms[i + 1] + ")";
      terms.pop_back();
    });
  };
  const auto order = [&](int64_t leaves, int ranks) {
    SumTree whole(leaves);
    Terms total;
    for (int rank = 0; rank < ranks; ++rank) {
      SumTree own(leaves);
      Terms terms;
      const int64_t begin = leaves * rank / ranks, end = leaves * (rank + 1) / ranks;
      for (int64_t leaf = begin; leaf < end; ++leaf) {
        push(own, terms, {leaf, leaf + 1}, std::to_string(leaf));
        EXPECT_LE(static_cast<double>(terms.size()), 2 * std::log2(end - begin + 1));
      }
      for (size_t i = 0; i < terms.size(); ++i) push(whole, total, own.subtrees()[i], terms[i]);
    }
    return total;
  };
  EXPECT_EQ(order(7, 1), Terms{"(((0 1) (2 3)) ((4 5) 6))"});
  for (int64_t leaves = 1; leaves <= 70; ++leaves) {
    for (int ranks = 2; ranks <= 9; ++ranks) ASSERT_EQ(order(leaves, ranks), order(leaves, 1));
  }
}

TEST(Trainer, ExactModeKeepsABufferPerDoublingOfTheMicroBatches) {
  on_ranks({1}, [](Group group) {
    for (int doublings : {0, 2, 4, 8}) {
      nn::Linear model(6, 4096);
      nn::SGD optimizer(model.parameters());
      const int64_t rows = int64_t{1} << doublings;
      Session session(
          model, optimizer, net_rows(rows), rows, group,
          [&](const nn::Batch& batch) { return dist::Loss{mean(model(batch["x"])), 1}; },
          {.micro_batch = 1, .exact = true});
      const size_t before = memory_stats(Device::cpu).tensor_bytes;
      session.trainer.train(1);
      const auto buffers =
          static_cast<double>(memory_stats(Device::cpu).tensor_bytes - before) / (7 * 4096 * 4);
      EXPECT_GE(buffers, doublings);
      EXPECT_LE(buffers, 1.3 * doublings + 0.1);  // The allocator rounds sizes up.
    }
  });
}

TEST(Trainer, EvaluationCountsEachRowOnce) {
  on_ranks({3}, [](Group group) {
    for (const dist::TrainerOptions& options : every_mode()) {
      Net model;
      nn::SGD optimizer(model.parameters());
      Session session(model, optimizer, net_rows(4), 4, group, loss_of(model), options);
      nn::DataLoader held_out(as_dataset(net_rows(10)), {.batch_size = 8});
      const dist::Totals totals = session.trainer.evaluate(held_out, [&](const nn::Batch& batch) {
        EXPECT_FALSE(model.is_training() || is_grad_enabled());
        dist::Totals seen;
        for (int64_t row : batch["row"].to_vector<int64_t>()) ++seen[std::to_string(row)];
        return seen;
      });
      EXPECT_EQ(totals.size(), 10u);
      for (const auto& [row, count] : totals) EXPECT_EQ(count, 1) << row;
      EXPECT_TRUE(model.is_training());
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
        return dist::Loss{token_sum / (tokens.item() * share_of_batch) + row_mean,
                          double(batch.rows)};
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
