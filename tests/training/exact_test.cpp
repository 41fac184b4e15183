#include <cmath>

#include "lockstep/dist/trainer/sum_tree.h"
#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

TEST(ExactMode, GivesTheSameBitsAtEveryWorldSize) {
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

TEST(ExactMode, KeepsABufferPerDoublingOfTheMicroBatches) {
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

}  // namespace
}  // namespace lockstep::test
