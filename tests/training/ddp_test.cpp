// The classic loop. The reference is always the plain model on all the rows.

#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

TEST(Ddp, GivesTheGradientOfTheWholeBatchHoweverItIsShared) {
  on_ranks({1, 2, 3, 4},
           [](Group group) {
             Net model, reference;
             dist::DistributedDataParallel ddp(model, group);
             for (int64_t rows : {12, 5, 2}) {  // Even shares, uneven ones, and empty ones.
               const nn::Batch all = net_rows(rows), own = share_of(all, group);
               model.zero_grad();
               reference.zero_grad();
               cross_entropy(ddp(own["x"]), own["y"]).backward();
               reference.loss(all).mean.backward();
               EXPECT_TRUE(same_gradients(model, reference)) << rows << " rows";
             }
           },
           {{"LOCKSTEP_BUCKET_MB", "0.0001"}});
}

TEST(Ddp, BroadcastsRankZerosStateAndKeepsAnEarlierOptimizerWorking) {
  on_ranks({3}, [](Group group) {
    Net model, reference;
    const Tensor buffer = model.add_buffer("count", full({2}, group.rank() + 7, DType::i64));
    nn::SGD optimizer(model.parameters(), {.lr = 0.5}), plain(reference.parameters(), {.lr = 0.5});
    model.fc1.weight.detach().mul_(1 + group.rank());
    dist::DistributedDataParallel ddp(model, group);
    EXPECT_EQ(buffer[1].item<int>(), 7);

    const nn::Batch all = net_rows(7), own = share_of(all, group);
    cross_entropy(ddp(own["x"]), own["y"]).backward();
    optimizer.step();
    reference.loss(all).mean.backward();
    plain.step();
    EXPECT_TRUE(same_weights(model, reference));
    ddp.check_replicas();
  });
}

TEST(Ddp, WeighsRanksAndMicroBatchesByTheirValidTokens) {
  on_ranks({1, 2}, [](Group group) {
    Net model, reference;
    dist::DistributedDataParallel ddp(model, group);
    for (int64_t valid_in_first_half : {1, 0}) {
      const nn::Batch all = net_rows(198);
      all["y"].slice(0, valid_in_first_half, 99).fill_(-100);
      const auto backward = [&](const nn::Batch& part) {
        ddp.backward(cross_entropy(ddp(part["x"]), part["y"]), sum(ne(part["y"], -100)).item());
      };
      model.zero_grad();
      if (group.world_size() == 1) {
        {
          const auto accumulating = ddp.no_sync();
          backward(rows_of(all, 0, 99));
        }
        backward(rows_of(all, 99, 198));
      } else {
        backward(share_of(all, group));
      }
      reference.zero_grad();
      reference.loss(all).mean.backward();
      EXPECT_TRUE(same_gradients(model, reference));
    }
  });
}

TEST(Ddp, RanksMayRunOutOfBatchesAtDifferentTimes) {
  on_ranks({3}, [](Group group) {
    const int batches_of[] = {5, 3, 0};
    const auto batch = [](int rank, int step) { return net_rows(2 + rank, 10 * rank + step); };
    Net model, reference;
    dist::DistributedDataParallel ddp(model, group);
    const nn::SGDOptions options{.lr = 0.2, .momentum = 0.9, .weight_decay = 0.1};
    nn::SGD optimizer(model.parameters(), options), plain(reference.parameters(), options);

    for (int epoch = 0; epoch < 2; ++epoch) {
      for (int step = 0; step < batches_of[group.rank()]; ++step) {
        const nn::Batch own = batch(group.rank(), step);
        optimizer.zero_grad();
        cross_entropy(ddp(own["x"]), own["y"]).backward();
        optimizer.step();
      }
      ddp.join([&] { optimizer.step(); });

      for (int step = 0; step < 5; ++step) {
        const nn::Batch first = batch(0, step),
                        second = rows_of(batch(1, step), 0, step < 3 ? 3 : 0);
        plain.zero_grad();
        cross_entropy(reference(cat({first["x"], second["x"]})), cat({first["y"], second["y"]}))
            .backward();
        plain.step();
      }
      EXPECT_TRUE(same_weights(model, reference));
    }
    ddp.check_replicas();
  });
}

TEST(Ddp, ClippingSeesTheReducedGradient) {
  on_ranks({2}, [](Group group) {
    nn::Linear model(1, 1, false);
    dist::DistributedDataParallel ddp(model, group);
    sum(ddp(full({1, 1}, group.rank() == 0 ? 100 : -99))).backward();
    EXPECT_FLOAT_EQ(nn::clip_grad_norm_(model.parameters(), 1).item(), 0.5);
    EXPECT_FLOAT_EQ(model.weight.grad().item(), 0.5);
  });
}

TEST(Ddp, RefusesToGuessAWeight) {
  on_ranks({1, 2}, [](Group group) {
    Net model, reference;
    dist::DistributedDataParallel ddp(model, group);
    const nn::Batch rows = net_rows(4);
    const auto loss = [&] { return cross_entropy(ddp(rows["x"]), rows["y"]); };

    EXPECT_TRUE(throws([&] { (loss() + loss()).backward(); }, {"seen 2", "ddp.backward"}));
    ddp.backward(loss(), 4);
    EXPECT_TRUE(throws([&] { ddp.backward(loss(), 4); }, {"'fc1.weight'", "zero_grad"}));
    model.zero_grad();
    EXPECT_TRUE(throws([&] { ddp.backward(loss(), -1); }, {"weight", "-1"}));
    EXPECT_TRUE(throws([&] { ddp.backward(ddp(rows["x"]), 4); }, {"one f32", "[4, 3]"}));
    {
      const auto accumulating = ddp.no_sync();
      EXPECT_TRUE(throws([&] { loss().backward(); }, {"micro-batches", "ddp.backward"}));
      ddp.backward(100 * loss(), 50);
    }

    model.zero_grad();  // Discards that micro-batch, and its weight.
    loss().backward();
    reference.loss(rows).mean.backward();
    EXPECT_TRUE(same_gradients(model, reference));
  });
}

TEST(Ddp, LeavesTheGradientsOfInputsAndOtherModelsUnweighted) {
  on_ranks({2}, [](Group group) {
    Net model, reference;
    nn::Linear front(6, 6), front_reference(6, 6);
    dist::DistributedDataParallel ddp(model, group);
    dist::DistributedDataParallel front_ddp(front, group);
    front_reference.load_state_dict(front.state_dict());
    const nn::Batch all = net_rows(5), own = share_of(all, group);

    const Tensor x = own["x"].clone().requires_grad_(), every_x = all["x"].clone().requires_grad_();
    cross_entropy(ddp(front_ddp(x)), own["y"]).backward();
    cross_entropy(reference(front_reference(every_x)), all["y"]).backward();
    EXPECT_TRUE(same_gradients(model, reference));
    EXPECT_TRUE(same_gradients(front, front_reference));
    EXPECT_TRUE(close(x.grad() * static_cast<double>(own.rows),
                      5 * every_x.grad().slice(0, own.first_row, own.first_row + own.rows)));
  });
}

TEST(Ddp, AWeightHoldsForEveryWrappedModelThatTheLossReaches) {
  on_ranks({2}, [](Group group) {
    Net model, reference;
    nn::Linear front(6, 6), front_reference(6, 6);
    dist::DistributedDataParallel ddp(model, group);
    dist::DistributedDataParallel front_ddp(front, group);
    front_reference.load_state_dict(front.state_dict());
    const nn::Batch all = net_rows(12);
    const auto backward = [&](int64_t begin, int64_t counted) {
      const nn::Batch rows = rows_of(all, begin, 12);  // The rest stands in for padding.
      const Tensor logits = ddp(front_ddp(rows["x"])).slice(0, 0, counted);
      ddp.backward(cross_entropy(logits, rows["y"].slice(0, 0, counted)),
                   static_cast<double>(counted));
    };
    {
      const auto accumulating = ddp.no_sync();
      group.rank() == 0 ? backward(0, 1) : backward(1, 6);
    }
    group.rank() == 0 ? backward(7, 2) : backward(9, 3);
    cross_entropy(reference(front_reference(all["x"])), all["y"]).backward();
    EXPECT_TRUE(same_gradients(model, reference));
    EXPECT_TRUE(same_gradients(front, front_reference));
  });
}

TEST(Ddp, ALossMayPassThroughAModelThatIsFrozenWhole) {
  on_ranks({2}, [](Group group) {
    Net critic, reference;
    nn::Linear maker(6, 6), maker_reference(6, 6);
    dist::DistributedDataParallel critic_ddp(critic, group);
    dist::DistributedDataParallel maker_ddp(maker, group);
    maker_reference.load_state_dict(maker.state_dict());
    const nn::Batch all = net_rows(5), own = share_of(all, group);
    cross_entropy(reference(maker_reference(all["x"])), all["y"]).backward();
    for (int round = 0; round < 2; ++round) {
      for (const Tensor& parameter : critic.parameters()) parameter.requires_grad_(false);
      maker.zero_grad();
      const Tensor made = maker_ddp(own["x"]);
      cross_entropy(critic_ddp(made), own["y"]).backward();
      EXPECT_TRUE(same_gradients(maker, maker_reference));

      for (const Tensor& parameter : critic.parameters()) parameter.requires_grad_();
      critic.zero_grad();
      cross_entropy(critic_ddp(made.detach()), own["y"]).backward();
      EXPECT_TRUE(same_gradients(critic, reference));
    }
  });
}

TEST(Ddp, TakesSeveralInputsAndABatchMadeByHandAndReturnsAStruct) {
  struct TwoWay : Net {
    struct Output {
      Tensor logits, loss;
    };
    Output operator()(double scale, const nn::Batch& batch, const Tensor& labels) {
      const Tensor logits = Net::operator()(batch["x"] * scale);
      return {logits, cross_entropy(logits, labels)};
    }
  };
  on_ranks({3}, [](Group group) {
    TwoWay model, reference;
    dist::DistributedDataParallel ddp(model, group);
    const nn::Batch all = net_rows(5), own = share_of(all, group);
    nn::Batch by_hand;
    by_hand.set("x", own["x"]);
    ddp(2.0, by_hand, own["y"]).loss.backward();
    reference(2.0, all, all["y"]).loss.backward();
    EXPECT_TRUE(same_gradients(model, reference));
  });
}

TEST(Ddp, FollowsParametersThatAreFrozenAndThawed) {
  on_ranks({2}, [](Group group) {
    Net model, reference;
    model.fc1.weight.requires_grad_(false);
    dist::DistributedDataParallel ddp(model, group);
    const nn::Batch all = net_rows(5), own = share_of(all, group);
    for (bool thawed : {false, true, false}) {
      for (Net* net : {&model, &reference}) {
        net->zero_grad();
        net->fc1.weight.requires_grad_(thawed);
      }
      cross_entropy(ddp(own["x"]), own["y"]).backward();
      reference.loss(all).mean.backward();
      EXPECT_TRUE(same_gradients(model, reference)) << thawed;
    }
  });
}

TEST(Ddp, NamesTheFirstParameterInWhichModelsDiffer) {
  on_ranks({3}, [](Group group) {
    nn::Sequential model;
    model.append<nn::Linear>(4, 4);
    model.append<nn::Linear>(4, group.rank() == 1 ? 3 : 2);
    EXPECT_TRUE(throws([&] { dist::DistributedDataParallel ddp(model, group); },
                       {"different models", "rank 1 ", "'1.weight' f32[3, 4]", "ranks 0, 2"}));
    Net longer;
    if (group.rank() == 2) longer.add<nn::Linear>("extra", 1, 1);
    EXPECT_TRUE(throws([&] { dist::DistributedDataParallel ddp(longer, group); },
                       {"rank 2 ", "'extra.weight'", "nothing"}));
  });
}

TEST(Ddp, RankZeroMayEvaluateAlone) {
  on_ranks({2}, [](Group group) {
    Net model, reference;
    dist::DistributedDataParallel ddp(model, group);
    const nn::Batch all = net_rows(5), own = share_of(all, group);
    if (group.rank() == 0) {
      EXPECT_TRUE(close(ddp(all["x"]), reference(all["x"])));  // Its graph is dropped unused.
      const NoGrad no_grad;
      EXPECT_TRUE(close(ddp(all["x"]), reference(all["x"])));
    }
    cross_entropy(ddp(own["x"]), own["y"]).backward();
    reference.loss(all).mean.backward();
    EXPECT_TRUE(same_gradients(model, reference));
  });
}

TEST(Ddp, AModelIsWrappedOnceAtATimeAndIsPlainAfterwards) {
  on_ranks({1}, [](Group group) {
    Net model, reference;
    {
      dist::DistributedDataParallel ddp(model, group);
      EXPECT_TRUE(
          throws([&] { dist::DistributedDataParallel again(model, group); }, {"already belongs"}));
    }
    model.loss(net_rows(3)).mean.backward();
    reference.loss(net_rows(3)).mean.backward();
    EXPECT_TRUE(same_gradients(model, reference));
  });
}

}  // namespace
}  // namespace lockstep::test
