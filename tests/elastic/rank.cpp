// A user's Trainer program, with faults: elastic_rank FOLDER. It trains for 60 steps in exact mode,
// and changes its rate and its optimizer on the way.
//
//   FAULT=PLACE:STEP  kills this process there, the first time
//   SIGNAL=N          with another signal than SIGKILL
//   LAG=STEP          makes it slow to finish that step's collectives
//   AWAIT=STEP:RANKS  slows the steps from there on, until there are so many ranks
#include <fmt/format.h>
#include <lockstep/lockstep.h>

#include <chrono>
#include <csignal>
#include <cstdlib>
#include <thread>

#include "lockstep/dist/trace/subscription.h"

namespace {

using namespace lockstep;
using namespace std::chrono_literals;

std::string variable(const char* name) {
  const char* text = std::getenv(name);
  return text != nullptr ? text : "";
}

int number_in(const char* name, int fallback) {
  return variable(name).empty() ? fallback : std::stoi(variable(name));
}

// Steps count from 1, and whatever follows a step has its number.
void reach(const char* place, int64_t step) {
  static std::string fault = variable("FAULT");
  if (fault != fmt::format("{}:{}", place, step)) return;
  fault.clear();
  if (const int signal = number_in("SIGNAL", SIGKILL); signal > 0) return (void)std::raise(signal);
  if (number_in("SIGNAL", 0) == 0) throw Error("a planted error");
  std::this_thread::sleep_for(std::chrono::seconds(-number_in("SIGNAL", 0)));
}

struct Net : nn::Module {
  nn::Linear& first = add<nn::Linear>("first", 12, 16);
  nn::BatchNorm1d& norm = add<nn::BatchNorm1d>("norm", 16, nn::BatchNormOptions{.group_size = 4});
  nn::Dropout& dropout = add<nn::Dropout>("dropout", 0.25);
  nn::Linear& last = add<nn::Linear>("last", 16, 3);
  Tensor begun = add_buffer("begun", zeros({1}));  // A step that is repeated must not count twice.
  Tensor operator()(const Tensor& x) { return last(dropout(norm(first(x), Activation::relu))); }
};

struct FaultyAdam : nn::AdamW {
  using AdamW::AdamW;
  void step(const Tensor& scale) override {
    reach("update", activity::step + 1);
    AdamW::step(scale);
  }
};

void watch_transfers(const activity::Event& event) {
  using Kind = activity::Event::Kind;
  if (event.kind != Kind::send && event.kind != Kind::receive) return;
  const int64_t step = activity::step + 1;
  // A step's exchange begins in backward, and may end there.
  if (activity::phase == activity::Phase::backward || activity::phase == activity::Phase::waiting) {
    if (std::string_view(event.name) == "exchange") reach("reduction", step);
    if (event.kind == Kind::send && step == number_in("LAG", 0)) std::this_thread::sleep_for(100ms);
  } else if (std::string_view(event.name) == "exchange") {
    reach("transfer", 0);  // After the journal, and before the weights.
  }
}

void train(const std::filesystem::path& folder) {
  const dist::ProcessGroup group = dist::init_process_group();
  const dist::detail::Subscription watch(watch_transfers);
  Generator random(number_in("DATA", 1));
  const auto rows = std::make_shared<nn::TensorDataset>(std::vector<nn::TensorDataset::Field>{
      {"x", randn({96, 12}, random)}, {"y", randint(0, 3, {96}, random)}});
  nn::DataLoader loader(rows, {.batch_size = 32}), held_out(rows, {.batch_size = 32});
  Net model;
  FaultyAdam optimizer(model.first.parameters(), {.lr = 0.01});

  int await_step = 0, await_ranks = 0;
  std::sscanf(variable("AWAIT").c_str(), "%d:%d", &await_step, &await_ranks);
  auto pause = 100ms;
  int64_t computed = 0;
  std::string log;
  dist::TrainerOptions options{.exact = true, .clip = 1, .schedule = nn::warmup_schedule(15)};
  options.checkpoint = folder / "checkpoint.safetensors";
  options.stop_on_signals = true;
  options.before_step = [&](auto) {
    const NoGrad no_grad;
    model.begun.add_(ones({1}, DType::f32, group.device()));
    ++computed;
    if (activity::step < await_step) return;
    if (group.world_size() >= await_ranks) await_ranks = 0;
    if (await_ranks == 0) return;
    fmt::print(stderr, "awaiting\n");
    std::this_thread::sleep_for(std::exchange(pause, pause * 3 / 2));
  };
  options.on_step = [&](const dist::StepReport& report) {
    log += fmt::format("{} {} {}\n", report.step, report.loss, report.lr);
    reach("report", report.step);
  };
  options.before_save = [] { reach("save", activity::step); };
  options.on_regroup = [&](std::span<const dist::RankChange> changes) {
    reach("regroup", std::ssize(changes));
  };
  const auto loss = [&](const nn::Batch& batch) {
    reach(model.is_training() ? "forward" : "evaluation", activity::step + model.is_training());
    return dist::Loss{cross_entropy(model(batch["x"]), batch["y"]), batch.rows};
  };
  dist::Trainer trainer(model, optimizer, loader, group, loss, options);
  fmt::print(stderr, "ready\n");

  for (int epoch = 1; epoch <= 4; ++epoch) {
    if (!trainer.train(15 * epoch)) return fmt::print("stopped after {}\n", trainer.steps());
    const dist::Totals totals = trainer.evaluate(held_out, [&](const nn::Batch& batch) {
      return dist::Totals{{"loss", loss(batch).mean.item()}};
    });
    log += fmt::format("held out {}\n", totals.at("loss"));
    if (epoch == 1) optimizer.set_lr(optimizer.base_lr() / 2);
    if (epoch == 2) optimizer.add_param_group(model.last.parameters(), {.lr = 0.02});
    if (epoch == 3) trainer.save();
  }
  trainer.save();
  trainer.together([&] {
    if (trainer.group().rank() == 0)
      save_safetensors(folder / "model.safetensors", model.state_dict());
    return "";
  });
  fmt::print("{}", log);
  fmt::print(stderr, "computed {} steps; {} ranks on {}\n", computed, group.world_size(),
             to_string(group.info().backend));
}

}  // namespace

int main(int, char** argv) {
  try {
    train(argv[1]);
  } catch (const std::exception& error) {
    return dist::report_error(error);
  }
}
