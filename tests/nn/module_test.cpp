#include "lockstep/nn/dropout.h"
#include "lockstep/nn/layers.h"
#include "lockstep/nn/optim.h"
#include "lockstep/tensor/memory.h"
#include "lockstep/tensor/random.h"
#include "tests/support/expect.h"
#include "tests/support/notices.h"

namespace lockstep::test {
namespace {

struct TiedModel : nn::Module {
  nn::Embedding& tokens = add<nn::Embedding>("tokens", 5, 4);
  nn::Sequential& body = add<nn::Sequential>("body");
  nn::Module& head = add<nn::Module>("head");
  Tensor count = add_buffer("count", zeros({}, DType::i64));

  TiedModel() {
    body.append<nn::Linear>(4, 4);
    body.append<nn::Tanh>();
    body.append<nn::LayerNorm>(4);
    head.add_parameter("weight", tokens.weight);
  }
  Tensor operator()(const Tensor& x) { return linear(body(tokens(x)), tokens.weight); }
};

std::string names_of(const NamedTensors& tensors) {
  std::string names;
  for (const auto& entry : tensors) names += entry.first + " ";
  return names;
}

TEST(Module, NamesTensorsAsPyTorchDoesAndTiedOnesOnce) {
  TiedModel model;
  EXPECT_EQ(names_of(model.state_dict()),
            "count tokens.weight body.0.weight body.0.bias body.2.weight body.2.bias ");
  EXPECT_EQ(model.parameters().size(), 5U);
  const auto& dropout = model.body.append<nn::Dropout>();
  EXPECT_EQ(dropout.path(), "body.3");
  model.eval();
  EXPECT_FALSE(dropout.is_training());
  EXPECT_TRUE(throws([&] { model.add<nn::ReLU>("count"); }, {"\"count\" is taken"}));
}

TEST(Module, RefusesDottedNamesThatWouldHideAParameter) {
  nn::Module model;
  model.add<nn::Linear>("fc", 2, 2);
  model.add_parameter("fc.bias", zeros({2}));
  EXPECT_TRUE(throws([&] { model.parameters(); }, {"two", "\"fc.bias\""}));
}

// The module would go on saving and training the tensor that was registered.
static_assert(!std::is_assignable_v<decltype(nn::Linear::weight)&, Tensor>);

TEST(Module, LoadsWrappedNamesAndEitherNameOfATiedTensor) {
  TiedModel source, target;
  NamedTensors state;
  for (const auto& [name, value] : source.state_dict())
    state.set("module." + (name == "tokens.weight" ? "head.weight" : name), value);
  target.load_state_dict(state);
  EXPECT_TRUE(same_bits(target(arange(5)), source(arange(5))));
}

TEST(Module, ListsAllThatDoesNotFitAndChangesNothing) {
  nn::Sequential model;
  const auto& first = model.append<nn::Linear>(2, 3);
  model.append<nn::Linear>(3, 1, false);
  const Tensor before = first.bias.clone();
  const NamedTensors state{{"0.bias", ones({3})}, {"0.weight", ones({2, 3})}, {"other", ones({})}};
  EXPECT_TRUE(throws(
      [&] { model.load_state_dict(state); },
      {"missing: 1.weight", "not in the model: other", "0.weight is f32[2, 3], not f32[3, 2]"}));
  EXPECT_TRUE(same_bits(first.bias, before));
}

TEST(Module, SaysWhatALoadThatIsNotStrictLeftOut) {
  using Names = std::vector<std::string>;
  nn::Module pretrained, renamed, new_head;
  const auto& body = pretrained.add<nn::Linear>("body", 4, 4, false);
  pretrained.add<nn::Linear>("head", 4, 1000, false);
  renamed.add<nn::Linear>("fc", 4, 4, false);
  const auto& own_body = new_head.add<nn::Linear>("body", 4, 4);
  const auto& head = new_head.add<nn::Linear>("head", 4, 10, false);
  Notices notices;

  nn::LoadResult left_out = renamed.load_state_dict(pretrained.state_dict(), false);
  EXPECT_EQ(left_out.missing_keys, Names{"fc.weight"});
  EXPECT_EQ(left_out.unexpected_keys, (Names{"body.weight", "head.weight"}));
  EXPECT_TRUE(contains(notices.take(), {"none of the 2 tensors", "fc.weight", "body.weight"}));

  const Tensor before = head.weight.detach().clone();
  left_out = new_head.load_state_dict(pretrained.state_dict(), false);
  EXPECT_EQ(left_out.missing_keys, Names{"body.bias"});
  EXPECT_EQ(left_out.misshapen_keys, Names{"head.weight"});
  EXPECT_TRUE(same_bits(own_body.weight, body.weight) && same_bits(head.weight, before));
  EXPECT_TRUE(contains(notices.take(), {"head.weight is f32[1000, 4], not f32[10, 4]"}));

  new_head.load_state_dict({{"body.weight", body.weight}}, false);
  EXPECT_EQ(notices.take(), "");
}

TEST(Module, RefusesByNameAParameterThatIsAViewOfAnother) {
  const std::vector<std::function<Tensor(const Tensor&)>> views{
      [](const Tensor& w) { return w.transpose(0, 1); }, [](const Tensor& w) { return w[1]; },
      [](const Tensor& w) { return w.detach(); },
      [](const Tensor& w) { return w.detach().transpose(0, 1); }};
  for (const auto& view : views) {
    nn::Module model;
    const auto& encoder = model.add<nn::Linear>("encoder", 3, 2);
    model.add<nn::Module>("decoder").add_parameter("weight", view(encoder.weight));
    EXPECT_TRUE(throws([&] { model.parameters(); },
                       {"\"decoder.weight\" is a view of the parameter \"encoder.weight\""}));
  }
}

TEST(Module, TakesCopiesDisjointSlicesAndViewsOfOtherModels) {
  const nn::Linear other(3, 2);
  const Tensor flat = randn({4, 4}), columns = randn({4, 4});
  nn::Module model;
  const Tensor first = model.add_parameter("a", flat[0]);
  model.add_parameter("b", flat[1]);
  model.add_parameter("c", columns.slice(1, 0, 2));
  model.add_parameter("d", columns.slice(1, 2, 4));
  model.add_parameter("e", first.clone());
  model.add_parameter("f", other.weight.transpose(0, 1));
  EXPECT_EQ(model.parameters().size(), 6U);
}

TEST(Module, CountsARevisionForWhatIsAddedAnywhereWithin) {
  TiedModel model;
  const uint64_t built = model.revision();
  model.eval();
  EXPECT_EQ(model.revision(), built);
  model.body.append<nn::Linear>(4, 4);
  EXPECT_EQ(model.revision(), built + 1);
  model.head.add_buffer("seen", zeros({}));
  EXPECT_EQ(model.revision(), built + 2);
}

TEST(Layers, StartWithinPyTorchsBounds) {
  const nn::Linear dense(100, 50);
  const nn::Conv2d conv(8, 40, 5, {.groups = 2});
  for (const Tensor& weight : {dense.weight, conv.weight}) {
    EXPECT_NEAR(max(weight).item(), 0.0995, 0.0005);
    EXPECT_NEAR(min(weight).item(), -0.0995, 0.0005);
  }
  EXPECT_TRUE(
      throws([] { nn::Conv2d(3, 4, 1, {.groups = 2}); }, {"in_channels (3)", "groups (2)"}));
}

TEST(Training, LearnsWithoutAskingTheSystemForMemory) {
  manual_seed(0);
  TiedModel model;
  nn::Adam optimizer(model.parameters(), {.lr = 0.05});
  const Tensor x = arange(5), y = tensor<int64_t>({1, 2, 3, 4, 0});
  int64_t allocations = 0;
  for (int step = 0; step < 100; ++step) {
    if (step == 2) allocations = memory_stats(Device::cpu).system_allocations;
    optimizer.zero_grad();
    cross_entropy(model(x), y).backward();
    optimizer.step();
  }
  EXPECT_EQ(memory_stats(Device::cpu).system_allocations, allocations);
  EXPECT_TRUE(same_bits(argmax(model(x), 1), y));
}

TEST(Optimizer, RefusesBadSettingsAndForeignState) {
  nn::Linear layer(2, 2);
  EXPECT_TRUE(throws([&] { nn::SGD(layer.parameters(), {.lr = -1}); }, {"lr", "-1"}));
  EXPECT_TRUE(throws([&] { nn::SGD(layer.parameters(), {.nesterov = true}); }, {"nesterov"}));
  EXPECT_TRUE(throws([&] { nn::Adam(layer.parameters(), {.betas = {1, 0.5}}); }, {"betas"}));
  EXPECT_TRUE(throws([&] { nn::SGD({layer.bias, layer.bias}); }, {"twice"}));
  EXPECT_TRUE(throws([&] { nn::SGD({layer.bias * 2}); }, {"no parameter"}));
  nn::SGD sgd(layer.parameters());
  nn::Adam adam(layer.parameters());
  EXPECT_TRUE(throws([&] { adam.load_state_dict(sgd.state_dict()); }, {"0.exp_avg", "missing"}));
  EXPECT_TRUE(throws([&] { sgd.load_state_dict(adam.state_dict()); }, {"0.exp_avg", "no place"}));
}

TEST(Optimizer, SetsTheRateOfEveryGroupUnlessOneIsNamed) {
  nn::Linear layer(2, 2);
  nn::SGD sgd({layer.weight});
  sgd.add_param_group({layer.bias}, {});
  sgd.set_lr(0.5);
  sgd.set_lr(0.25, 0);
  EXPECT_EQ(sgd.lr(0), 0.25);
  EXPECT_EQ(sgd.lr(1), 0.5);
}

TEST(Schedules, WarmUpAndThenFall) {
  const nn::Schedule cosine = nn::cosine_schedule(14, 4, 0.1);
  EXPECT_DOUBLE_EQ(cosine(0), 0.25);
  EXPECT_DOUBLE_EQ(cosine(4), 1);
  EXPECT_DOUBLE_EQ(cosine(9), 0.55);
  EXPECT_DOUBLE_EQ(cosine(99), 0.1);
  EXPECT_DOUBLE_EQ(nn::warmup_schedule(0)(0), 1);
}

}  // namespace
}  // namespace lockstep::test
