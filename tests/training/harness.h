#pragma once

#include <lockstep/lockstep.h>

#include "tests/support/expect.h"
#include "tests/support/process.h"

namespace lockstep::test {

using Group = const dist::ProcessGroup&;

// Runs the current test again as the ranks of a job, at each world size in turn and with no
// launcher. There it calls `body`, whose expectations count. At most once in a test.
void on_ranks(const std::vector<int>& world_sizes, const std::function<void(Group)>& body,
              const Env& env = {});
// Within on_ranks: a folder that all of the test's jobs see.
std::filesystem::path shared_folder();
// Within on_ranks: whether these are the bytes that rank 0 of the first job gave for this name.
testing::AssertionResult same_as_in_first_job(Group group, const std::string& name,
                                              const std::string& bytes);

// 6 inputs, 3 classes; the same starting weights every time.
struct Net : nn::Module {
  explicit Net(double dropout = 0);
  Tensor operator()(const Tensor& x) { return fc2(drop(tanh(fc1(x)))); }
  dist::Loss loss(const nn::Batch& batch);

  nn::Linear& fc1;
  nn::Linear& fc2;
  nn::Dropout& drop;
};

// "x" and "y" for Net, and "row", which counts from 0. As one batch, and as a dataset.
nn::Batch net_rows(int64_t count, uint64_t seed = 1);
std::shared_ptr<const nn::Dataset> as_dataset(const nn::Batch& rows);
nn::Batch rows_of(const nn::Batch& all, int64_t begin, int64_t end);
nn::Batch share_of(const nn::Batch& all, Group group);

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

  std::vector<dist::StepReport> reports;
  nn::DataLoader loader;
  dist::Trainer trainer;
};

// Each holds if every parameter is close to the reference's, or has a gradient close to it.
testing::AssertionResult same_weights(const nn::Module& model, const nn::Module& reference);
testing::AssertionResult same_gradients(const nn::Module& model, const nn::Module& reference);

// `lockstep train`, with these words, split at spaces, and then `more`.
Args train_command(const std::string& words, const std::filesystem::path& out,
                   const Args& more = {});
// The number after "key": in some JSON.
double json_value(const std::string& json, const std::string& key);

}  // namespace lockstep::test
