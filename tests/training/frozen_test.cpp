#include "tests/training/harness.h"

namespace lockstep::test {
namespace {

// Its first layer starts frozen, at `scale` times the usual weights.
struct FrozenRun {
  FrozenRun(Group group, const std::string& name, bool save_frozen, double scale = 1)
      : path(shared_folder() / name) {
    model.fc1.weight.detach().mul_(scale);
    for (const Tensor& parameter : model.fc1.parameters()) parameter.requires_grad_(false);
    session.emplace(model, optimizer, net_rows(24), 6, group, std::bind_front(&Net::loss, &model),
                    dist::TrainerOptions{.checkpoint = path, .save_frozen = save_frozen});
  }
  dist::Trainer* operator->() { return &session->trainer; }
  std::string weights() const { return serialize_safetensors(model.state_dict()); }
  bool saves(const char* name) {
    session->trainer.save();
    return load_safetensors(path).tensors.contains(name);
  }

  std::filesystem::path path;
  Net model;
  nn::AdamW optimizer{model.parameters(), {.lr = 0.03}};
  std::optional<Session> session;
};

TEST(FrozenWeights, StayOutOfTheCheckpointUntilTheyChange) {
  on_ranks({2}, [](Group group) {
    FrozenRun first(group, "run", false);
    first->train(3);
    EXPECT_FALSE(first.saves("model.fc1.weight"));
    EXPECT_FALSE(first.saves("optimizer.fc1.weight.exp_avg"));
    EXPECT_TRUE(first.saves("model.fc2.weight"));

    FrozenRun other(group, "run", false, /*scale=*/2), unaware(group, "run", true);
    EXPECT_TRUE(throws([&] { other->resume(); }, {"other frozen weights", "2 tensors"}));
    EXPECT_TRUE(throws([&] { unaware->resume(); }, {"other frozen weights"}));

    FrozenRun second(group, "run", false), third(group, "run", false);
    ASSERT_TRUE(second->resume());
    for (FrozenRun* run : {&first, &second}) {
      run->model.fc1.weight.requires_grad_();
      (*run)->train(6);
    }
    EXPECT_TRUE(second.weights() == first.weights());
    EXPECT_TRUE(second.saves("model.fc1.weight"));
    EXPECT_FALSE(second.saves("model.fc1.bias"));
    ASSERT_TRUE(third->resume());
    EXPECT_TRUE(third.weights() == first.weights());
  });
}

TEST(FrozenWeights, AreSavedByDefaultAndReachRanksThatHaveOthers) {
  on_ranks({2}, [](Group group) {
    FrozenRun first(group, "run", true, /*scale=*/1 + group.rank());
    EXPECT_TRUE(same_bits(first.model.fc1.weight, Net().fc1.weight));
    first->train(3);
    EXPECT_TRUE(first.saves("model.fc1.weight"));
    for (const bool save_frozen : {true, false}) {
      FrozenRun second(group, "run", save_frozen, /*scale=*/3);
      ASSERT_TRUE(second->resume());
      EXPECT_TRUE(second.weights() == first.weights());
    }
  });
}

}  // namespace
}  // namespace lockstep::test
