// Losses that draw noise, couple rows or lay them out in another way: each gives one process's
// result, or says that it cannot.
#include <algorithm>

#include "tests/support/notices.h"
#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

// Only rank 0 speaks.
void expect_notice(Notices& notices, Group group, Phrases phrases) {
  const std::string text = notices.take();
  if (group.rank() == 0) {
    EXPECT_TRUE(contains(text, phrases));
    EXPECT_EQ(std::count(text.begin(), text.end(), '\n'), 1) << text;
  } else {
    EXPECT_EQ(text, "");
  }
}

TEST(Noise, HasTheSameBytesAtAnyWorldSizeAndAcrossAResume) {
  on_ranks({1, 3, 2}, [](Group group) {
    Notices notices;
    Net model;
    nn::SGD optimizer(model.parameters(), {.lr = 0.1});
    const auto loss = [&](const nn::Batch& batch) {
      const Tensor mixed = batch["x"] * shared_rand({}) + randn_like(batch["x"]);
      return dist::Loss{cross_entropy(model(mixed), randint_like(batch["y"], 3)), batch.rows};
    };
    Session session(model, optimizer, net_rows(30), 12, group, loss,
                    {.exact = true, .checkpoint = shared_folder() / "saved"});
    if (group.world_size() == 2) {
      ASSERT_TRUE(session.trainer.resume());
    }
    session.trainer.train(4);
    if (group.world_size() == 3) session.trainer.save();
    session.trainer.train(8);
    EXPECT_TRUE(same_as_in_first_job(group, "weights", serialize_safetensors(model.state_dict())));
    nn::DataLoader held_out(as_dataset(net_rows(20)), {.batch_size = 12});
    const dist::Totals totals = session.trainer.evaluate(held_out, [&](const nn::Batch& batch) {
      return dist::Totals{{"loss", loss(batch).mean.item()}};
    });
    EXPECT_TRUE(same_as_in_first_job(group, "evaluation", std::to_string(totals.at("loss"))));
    EXPECT_EQ(notices.take(), "");
  });
}

TEST(Noise, FromTheDefaultGeneratorGetsOneNotice) {
  on_ranks({2}, [](Group group) {
    Notices notices;
    Net model;
    nn::SGD optimizer(model.parameters());
    Session(model, optimizer, net_rows(8), 4, group, [&](const nn::Batch& batch) {
      return dist::Loss{mean(model(batch["x"] + randn(batch["x"].shape()))), batch.rows};
    }).trainer.train(3);
    expect_notice(notices, group, {"default generator", "randn_like"});
  });
}

struct Langevin : nn::CustomOptimizer {
  explicit Langevin(const std::vector<Tensor>& parameters) { add_group({parameters, 0.1}); }
  void update(const Tensor& parameter, const Tensor& gradient, const State& state) override {
    shared = shared_randn({});
    parameter.sub_(state.lr * gradient + 0.01 * (shared + randn_like(parameter)));
  }
  Tensor shared;
};

TEST(Noise, InAnUpdateOrBeforeAStepHasTheSameBytesAtAnyWorldSizeAndAcrossAResume) {
  on_ranks({1, 3, 2}, [](Group group) {
    Notices notices;
    Net model;
    Langevin optimizer({model.fc1.weight, model.fc2.weight});
    Tensor early, within = zeros({});
    const auto shake = [&](std::span<const nn::Batch>) {
      const NoGrad no_grad;
      early = shared_randn({});
      model.fc1.bias.add_(0.01 * (early + randn_like(model.fc1.bias)));
    };
    const auto loss = [&](const nn::Batch& batch) {
      within = shared_randn({});
      return model.loss(batch);
    };
    Session session(model, optimizer, net_rows(30), 12, group, loss,
                    {.exact = true, .checkpoint = shared_folder() / "saved", .before_step = shake});
    if (group.world_size() == 2) {
      ASSERT_TRUE(session.trainer.resume());
    }
    session.trainer.train(4);
    if (group.world_size() == 3) session.trainer.save();
    session.trainer.train(8);
    EXPECT_TRUE(same_as_in_first_job(group, "weights", serialize_safetensors(model.state_dict())));
    EXPECT_FALSE(same_bits(early, within) || same_bits(early, optimizer.shared) ||
                 same_bits(within, optimizer.shared));
    EXPECT_EQ(notices.take(), "");
  });
}

TEST(Noise, OnRowsBeforeAStepOrOutsideAScopeGetsOneNotice) {
  on_ranks({2}, [](Group group) {
    Notices notices;
    Net model;
    nn::SGD optimizer(model.parameters());
    Session(model, optimizer, net_rows(8), 4, group, std::bind_front(&Net::loss, &model),
            {.before_step = [](std::span<const nn::Batch> share) { randn_like(share[0]["x"]); }})
        .trainer.train(2);
    EXPECT_TRUE(contains(notices.take(), {"randn_like", "[2, 6] in before_step"}));

    randn_like(ones({2}));
    const std::string text = notices.take();
    EXPECT_EQ(text.find("outside an nn::RandomScope") != text.npos, group.rank() == 1) << text;
    rand_like(ones({2}));
    EXPECT_EQ(notices.take(), "");
  });
}

TEST(Notices, TellLossesThatDependOnTheRanksFromOnesThatLookLikeThem) {
  on_ranks({2}, [](Group group) {
    Notices notices;
    Net model(0.1);
    nn::SGD optimizer(model.parameters());
    // In passes of 4 rows. With no phrases there must be no notice.
    const auto expect = [&](Phrases phrases, const dist::LossFunction& loss) {
      Session(model, optimizer, net_rows(16), 8, group, loss).trainer.train(2);
      if (phrases.size() > 0) return expect_notice(notices, group, phrases);
      EXPECT_EQ(notices.take(), "");
    };
    const auto mean_of = [](const std::function<Tensor(const Tensor&)>& function) {
      return [=](const nn::Batch& batch) {
        return dist::Loss{mean(function(batch["x"])), batch.rows};
      };
    };
    const auto scores = [](const Tensor& z) { return matmul(z, z.transpose(0, 1)); };
    const auto each_row = [](const Tensor& x, const auto& function) {
      std::vector<Tensor> results;
      for (int64_t row = 0; row < x.size(0); ++row) results.push_back(function(x[row]));
      return stack(results);
    };
    const auto wide = [&](const Tensor& x) { return model.fc1(x).slice(1, 0, 8); };

    nn::Linear critic(3, 4);
    for (const Tensor& parameter : critic.parameters()) parameter.requires_grad_(false);
    expect({}, mean_of([&](const Tensor& x) { return critic(model(x)); }));
    expect({"[8, 8] product"},
           mean_of([&](const Tensor& x) { return scores(model(cat({x, x}))); }));
    expect({}, mean_of([&](const Tensor& x) { return each_row(wide(x).unsqueeze(2), scores); }));

    expect({},
           mean_of([&](const Tensor& x) { return model.drop(tanh(wide(x).reshape({8, 4, 1}))); }));
    {
      const nn::RandomScope scope(0, 0, 0, 4);
      const Tensor time_major = wide(ones({4, 6})).unsqueeze(2).transpose(0, 1);
      model.drop(time_major);
      EXPECT_TRUE(contains(notices.take(), {"[8, 4, 1]", "If the second"}));
      nn::Dropout()(time_major);
      EXPECT_EQ(notices.take(), "");
    }

    expect({"shared noise", "randn_like"},
           mean_of([&](const Tensor& x) { return model(x + shared_randn(x.shape())); }));
    expect({}, mean_of([&](const Tensor& x) { return model(x + shared_randn({6})); }));
    expect({"shared noise", "multinomial"}, mean_of([&](const Tensor& x) {
             return each_row(model(x),
                             [](const Tensor& z) { return z.gather(0, exp(z).multinomial(1)); });
           }));

    const Tensor classes = tensor<float>({3, 10, 0.1f});
    const auto weighted = [&](const nn::Batch& batch) {
      return cross_entropy(model(batch["x"]), batch["y"], {.weight = classes});
    };
    expect({"class weights", "weight is 4"},
           [&](const nn::Batch& batch) { return dist::Loss{weighted(batch), batch.rows}; });
    expect({}, [&](const nn::Batch& batch) {
      return dist::Loss{weighted(batch), sum(index_rows(classes, batch["y"])).item()};
    });
  });
}

// Two towers that score each row against all rows. Rows whose "y" is 0 are only negatives.
struct Towers : nn::Module {
  Towers() {
    manual_seed(2);
    for (const char* name : {"a", "b"}) {
      towers.push_back(&add<nn::Sequential>(name));
      towers.back()->append<nn::Linear>(6, 5);
      towers.back()->append<nn::Linear>(5, 4);
    }
  }
  dist::Loss operator()(const nn::Batch& batch, const dist::ProcessGroup* group) {
    const auto gathered = [&](const Tensor& x) {
      return group != nullptr ? dist::all_gather_rows(x, *group) : x;
    };
    const Tensor a = (*towers[0])(batch["x"]), b = (*towers[1])(sin(batch["x"]));
    const Tensor labels = where(ne(batch["y"], 0), arange(batch.rows) + batch.first_row, -100);
    const auto term = [&](const Tensor& own, const Tensor& other) {
      return cross_entropy(scale * matmul(own, gathered(other).transpose(0, 1)), labels);
    };
    const Tensor forth = term(a, b), back = term(b, a);
    return {forth + back, sum(ne(labels, -100)).item<int64_t>()};
  }

  const Tensor scale = add_parameter("scale", full({}, 2));
  std::vector<nn::Sequential*> towers;
};

// In batches of 6. With three ranks, one has rows but no weight in the first, and none in the last.
nn::Batch coupled_rows() {
  nn::Batch rows = net_rows(14);
  rows.set("y", tensor<int64_t>({1, 1, 0, 0, 1, 0, 1, 1, 1, 1, 1, 1, 1, 1}));
  return rows;
}

nn::Batch coupled_batch(int64_t step) {
  nn::Batch batch = rows_of(coupled_rows(), 6 * step, std::min<int64_t>(6 * step + 6, 14));
  batch.first_row = 0;
  return batch;
}

const Env kBucketPerParameter{{"LOCKSTEP_BUCKET_MB", "0.00001"}};

TEST(CoupledRows, GiveOneProcessesResultUnderTrainer) {
  const auto body = [](Group group) {
    Notices notices;
    Towers model, alone;
    nn::SGD optimizer(model.parameters(), {.lr = 0.5}), lone(alone.parameters(), {.lr = 0.5});
    Session session(model, optimizer, coupled_rows(), 6, group,
                    [&](const nn::Batch& batch) { return model(batch, &group); },
                    {.couples_rows = true});
    session.trainer.train(3);
    for (int64_t step = 0; step < 3; ++step) {
      lone.zero_grad();
      const Tensor loss = alone(coupled_batch(step), nullptr).mean;
      EXPECT_NEAR(session.reports.at(step).loss, loss.item(), 1e-5);
      loss.backward();
      lone.step();
    }
    EXPECT_TRUE(same_weights(model, alone));

    nn::DataLoader held_out(as_dataset(coupled_rows()), {.batch_size = 6, .shuffle = false});
    const dist::Totals totals = session.trainer.evaluate(held_out, [&](const nn::Batch& batch) {
      return dist::Totals{{"pairs", batch.rows * dist::all_gather_rows(batch["y"], group).numel()}};
    });
    EXPECT_EQ(totals.at("pairs"), 36 + 36 + 4);
    EXPECT_EQ(notices.take(), "");
  };
  on_ranks({1, 2, 3}, body, kBucketPerParameter);
}

TEST(CoupledRows, GiveOneResultWhenOnlyTheKeysAreGathered) {
  on_ranks({1, 3}, [](Group group) {
    struct : nn::Module {
      Net &image = add<Net>("image"), &text = add<Net>("text");
    } model;
    nn::SGD optimizer(model.parameters(), {.lr = 0.5});
    const nn::Batch pairs{{{"image", net_rows(9, 1)["x"]}, {"text", net_rows(9, 2)["x"]}}, 9};
    nn::DataLoader loader(as_dataset(pairs), {.batch_size = 4});
    const auto loss = [&](const nn::Batch& batch) {
      const Tensor keys = dist::all_gather_rows(model.text(batch["text"]), group);
      const Tensor scores = matmul(model.image(batch["image"]), keys.transpose(0, 1));
      const Tensor places = arange(batch.rows, DType::i64, group.device()) + batch.first_row;
      return dist::Loss{cross_entropy(scores, places), batch.rows};
    };
    dist::Trainer trainer(model, optimizer, loader, group, loss, {.couples_rows = true});
    trainer.train(5);
    if (group.world_size() == 1) save_safetensors(shared_folder() / "alone", model.state_dict());
    const Safetensors alone = load_safetensors(shared_folder() / "alone");
    for (const auto& [name, value] : model.state_dict())
      EXPECT_TRUE(close(value, alone.tensors[name])) << name;
  });
}

// An input that requires a gradient makes a pass apply its weight late.
TEST(CoupledRows, GiveOneProcessesGradientInTheClassicLoop) {
  const auto body = [](Group group) {
    Towers model, alone;
    dist::DistributedDataParallel ddp(model, group);
    for (const bool reaches_input : {false, true}) {
      for (int64_t step = 0; step < 3; ++step) {
        model.zero_grad(), alone.zero_grad();
        const nn::Batch share = share_of(coupled_batch(step), group);
        share["x"].requires_grad_(reaches_input && group.rank() != 1);
        const dist::Loss loss = ddp(share, &group);
        step == 1 ? loss.mean.backward() : ddp.backward(loss.mean, loss.weight);
        alone(coupled_batch(step), nullptr).mean.backward();
        EXPECT_TRUE(same_gradients(model, alone)) << "step " << step;
      }
    }
  };
  on_ranks({3, 4}, body, kBucketPerParameter);
}

TEST(CoupledRows, ReachTheirOwnersFromARankWhoseOwnNeedNoGradient) {
  on_ranks({2}, [](Group group) {
    const Tensor x = full({group.rank() + 1, 2}, 1).requires_grad_(group.rank() == 0);
    const Tensor all = dist::all_gather_rows(x, group);
    EXPECT_EQ(all.shape(), (Shape{3, 2}));
    sum(all * (group.rank() + 1)).backward();
    EXPECT_TRUE(group.rank() == 0 ? same_bits(x.grad(), full({1, 2}, 3)) : !x.grad().defined());
    EXPECT_TRUE(throws([&] { dist::all_gather_rows(ones({1, group.rank() + 2}), group); },
                       {"only the first dimension", "f32[2]", "f32[3]"}));
  });
}

TEST(CoupledRows, GetANoticeWithoutAGatherAndAnErrorWithoutTheOption) {
  on_ranks({2}, [](Group group) {
    Notices notices;
    Towers model;
    nn::SGD optimizer(model.parameters());
    const auto train = [&](const dist::LossFunction& loss, const dist::TrainerOptions& options) {
      Session(model, optimizer, net_rows(16), 8, group, loss, options).trainer.train(2);
    };
    const auto scores = [&](const nn::Batch& batch) {
      return dist::Loss{
          mean(matmul((*model.towers[0])(batch["x"]), batch["x"].slice(1, 0, 4).transpose(0, 1))),
          batch.rows};
    };
    train(scores, {});
    expect_notice(notices, group, {"[4, 4] product", "all_gather_rows"});

    // As many features as rows, in products with weights.
    const Tensor weight = model.named_parameters()["b.1.weight"];
    train(
        [&](const nn::Batch& batch) {
          const Tensor features = (*model.towers[0])(batch["x"]);
          return dist::Loss{mean(matmul(features, tanh(weight).slice(1, 0, 4))), batch.rows};
        },
        {});
    EXPECT_EQ(notices.take(), "");

    const auto gathers = [&](const nn::Batch& batch) { return model(batch, &group); };
    EXPECT_TRUE(throws([&] { train(gathers, {}); }, {"Set couples_rows"}));
    EXPECT_TRUE(throws([&] { train(gathers, {.exact = true, .couples_rows = true}); }, {"exact"}));
    EXPECT_TRUE(
        throws([&] { train(gathers, {.micro_batch = 2, .couples_rows = true}); }, {"micro_batch"}));
  });
}

TEST(PlainCollectives, SayThatNoGradientFlowsBack) {
  on_ranks({2}, [](Group group) {
    Notices notices;
    const Tensor x = ones({2}).requires_grad_(), loss = sum(x * x);
    loss.backward();
    group.broadcast(x);
    group.all_reduce(loss);
    group.all_reduce(x.grad());
    EXPECT_EQ(notices.take(), "");
    for (int repeat = 0; repeat < 2; ++repeat) group.all_gather(empty({4}), x * 2);
    expect_notice(notices, group, {"all_gather was given f32[2]", "no gradient flows back"});
  });
}

TEST(TimeMajorRows, GetANoticeOrWithTheirWeightOneProcessesGradient) {
  on_ranks({3}, [](Group group) {
    Notices notices;
    Net model, alone;
    dist::DistributedDataParallel ddp(model, group);
    const auto [first, rows] = nn::Shard{group.rank(), 3}.share_of(4);
    const Tensor all = randn({5, 4, 6}), own = all.slice(1, first, first + rows);
    mean(pow(alone(all), 2)).backward();
    ddp.backward(mean(pow(ddp(own), 2)), static_cast<double>(rows));
    EXPECT_TRUE(same_gradients(model, alone));
    model.zero_grad();
    mean(pow(ddp(own.transpose(0, 1)), 2)).backward();
    EXPECT_TRUE(same_gradients(model, alone));
    EXPECT_EQ(notices.take(), "");

    for (int step = 0; step < 2; ++step) {
      model.zero_grad();
      mean(pow(ddp(own), 2)).backward();
    }
    expect_notice(notices, group, {"first dimension", "ddp.backward(mean_loss, weight)"});
  });
}

// Rows of class 0 go to one expert and the rest to another. With three ranks, some get none.
TEST(RoutedRows, GiveOneProcessesResultOrANoticeAtDropout) {
  on_ranks({1, 3}, [](Group group) {
    for (const bool drops_routed_rows : {false, true}) {
      Notices notices;
      nn::Module model;
      Net* const experts[] = {&model.add<Net>("few", 0.5), &model.add<Net>("many", 0.5)};
      nn::Batch rows = net_rows(9);
      rows.set("y", tensor<int64_t>({0, 1, 0, 1, 2, 1, 2, 2, 0}));
      const auto loss = [&](const nn::Batch& batch) {
        const std::vector<int64_t> classes = batch["y"].to_vector<int64_t>();
        Tensor total = zeros({});
        for (const int expert : {0, 1}) {
          std::vector<int64_t> picked;
          for (int64_t row = 0; row < batch.rows; ++row) {
            if ((classes[row] > 0) == (expert > 0)) picked.push_back(row);
          }
          Net& net = *experts[expert];
          const Tensor chosen = tensor(picked), hidden = net.fc1(index_rows(batch["x"], chosen));
          const Tensor kept = drops_routed_rows
                                  ? net.drop(hidden)
                                  : hidden * index_rows(net.drop(ones({batch.rows, 9})), chosen);
          total = total + sum(pow(net.fc2(kept), 2));
        }
        return dist::Loss{total / static_cast<double>(batch.rows), batch.rows};
      };
      nn::SGD optimizer(model.parameters(), {.lr = 0.1});
      Session(model, optimizer, rows, 9, group, loss, {.micro_batch = 3, .exact = true})
          .trainer.train(3);
      if (drops_routed_rows) {
        EXPECT_TRUE(contains(notices.take(), {"few.drop", "routed"}));
        continue;
      }
      EXPECT_EQ(notices.take(), "");
      EXPECT_TRUE(same_as_in_first_job(group, "routed", serialize_safetensors(model.state_dict())));
    }
  });
}

TEST(Gan, InTheTutorialsOrderIsShownTheOrderThatGivesOneProcessesResult) {
  on_ranks({3}, [](Group group) {
    struct Maker : nn::Linear {
      Maker() : nn::Linear((manual_seed(1), 6), 6) {}
    } g, lone_g;
    Net d, lone_d;
    dist::DistributedDataParallel G(g, group);
    dist::DistributedDataParallel D(d, group);
    nn::SGD g_optimizer(g.parameters(), {.lr = 1}), d_optimizer(d.parameters(), {.lr = 1});
    const auto loss = [](const Tensor& z, double label) {
      return binary_cross_entropy_with_logits(z, full(z.shape(), label));
    };
    const nn::Batch all_real = net_rows(7, 1), all_noise = net_rows(7, 2);
    const Tensor real = share_of(all_real, group)["x"], noise = share_of(all_noise, group)["x"];
    const Phrases order = {"D.backward(loss(D(real), 1) + loss(D(fake.detach()), 0), rows);",
                           "g.zero_grad(), d.zero_grad();", "G.backward(loss(D(fake), 1), rows);"};
    loss(D(real), 1).backward();
    EXPECT_TRUE(throws([&] { loss(D(noise), 0).backward(); }, order));
    EXPECT_TRUE(throws([&] { (loss(D(real), 1) + loss(D(noise), 0)).backward(); }, order));

    const auto rows = static_cast<double>(real.size(0));
    const Tensor fake = G(noise);
    d.zero_grad();
    D.backward(loss(D(real), 1) + loss(D(fake.detach()), 0), rows);
    d_optimizer.step();
    g.zero_grad(), d.zero_grad();
    G.backward(loss(D(fake), 1), rows);
    g_optimizer.step();

    const Tensor lone_fake = lone_g(all_noise["x"]);
    loss(lone_d(all_real["x"]), 1).backward();
    loss(lone_d(lone_fake.detach()), 0).backward();
    nn::SGD(lone_d.parameters(), {.lr = 1}).step();
    loss(lone_d(lone_fake), 1).backward();
    nn::SGD(lone_g.parameters(), {.lr = 1}).step();
    EXPECT_TRUE(same_weights(d, lone_d));
    EXPECT_TRUE(same_weights(g, lone_g));
  });
}

TEST(SecondGroup, LeavesTheFirstOnesThreadsAndRandomStream) {
  const auto body = [](Group group) {
    Notices notices;
    nn::Dropout drop;
    const auto mask = [&] { return manual_seed(0), drop(ones({64})); };
    const Tensor before = mask();
    dist::Options alone{.device = "cpu"};
    alone.rank = 0;
    alone.world_size = 1;
    alone.threads = 1;
    const dist::ProcessGroup second = dist::init_process_group(alone);
    EXPECT_EQ(second.world_size(), 1);
    EXPECT_EQ(num_threads(), 3);
    EXPECT_TRUE(contains(notices.take(), {"asks for 1 threads", "keeps the 3"}));
    EXPECT_TRUE(same_bits(mask(), before));
    group.barrier();
  };
  on_ranks({2}, body, {{"LOCKSTEP_THREADS", "3"}});
}

// docs/training.md says so.
TEST(Hooks, SeeThisRanksGradientTimesTheLosssWeight) {
  on_ranks({2}, [](Group group) {
    Net model, alone;
    Tensor seen;
    model.fc2.bias.register_hook([&](const Tensor& gradient) { return seen = gradient.clone(); });
    nn::SGD optimizer(model.parameters());
    const nn::Batch own = share_of(net_rows(7), group);
    Session(model, optimizer, net_rows(7), 7, group, std::bind_front(&Net::loss, &model))
        .trainer.train(1);
    alone.loss(own).mean.backward();
    EXPECT_TRUE(close(seen, alone.fc2.bias.grad() * static_cast<double>(own.rows)));
  });
}

}  // namespace
}  // namespace lockstep::test
