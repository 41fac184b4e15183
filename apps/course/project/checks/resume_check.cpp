// 10. One run, stopped and resumed by a new job in each case: from step `option` to step `size`.
// It must have the bits of one process that never stopped.

#include "checks/check.h"

namespace course {
namespace {

constexpr int64_t kBatchRows = 10, kModelWidth = 6;

std::filesystem::path disk_of(const Case& task, int rank) {
  return task.folder / text("machine", rank);
}

Training fresh_training() { return {noise({kModelWidth}, 1), zeros({kModelWidth})}; }

// Least squares with momentum. Each row's gradient has a row of its own in what the ranks sum, and
// adding zeros rounds nothing, so the step is exact at any rank count.
void take_step(Training& training, Share rows, Ranks* ranks) {
  const Tensor gradients = zeros({kBatchRows, kModelWidth});
  for (int64_t row = rows.begin; row < std::min(rows.end, rows.begin + kBatchRows); ++row) {
    const Tensor x = noise({kModelWidth}, 100 + row);
    gradients[row % kBatchRows].copy_((sum(x * training.weights) - 1) * x);
  }
  if (ranks != nullptr) ranks->all_reduce(gradients);
  training.velocity = 0.9 * training.velocity + mean(gradients, 0);
  training.weights = training.weights - 0.05 * training.velocity;
  ++training.step;
}

Training uninterrupted(int64_t steps) {
  Training training = fresh_training();
  for (int64_t step = 0; step < steps; ++step) {
    take_step(training, {step * kBatchRows, (step + 1) * kBatchRows}, nullptr);
  }
  return training;
}

void require_resumed(const Training& found, const Training& saved, int rank) {
  const auto fail_for = [&](const std::string& what, const char* cause) {
    fail("After resume, " + what + ".",
         rank == 0 ? cause
                   : "rank 0 has it, so it is not broadcast. The other machines have no file.");
  };
  if (const auto problem = difference(found.weights, saved.weights, 0); !problem.empty()) {
    fail_for("in the weights " + problem, "they are not read back from the file.");
  }
  if (const auto problem = difference(found.velocity, saved.velocity, 0); !problem.empty()) {
    fail_for("in the velocity " + problem,
             "only the weights are kept. The optimizer's momentum is a part of the state too.");
  }
  if (found.step != saved.step) {
    fail_for(text("the step is ", found.step, ", and should be ", saved.step),
             "the step is not kept, so the run would see its first rows again.");
  }
}

NamedTensors train_and_save(Ranks& ranks, const Case& task) {
  std::filesystem::create_directory(disk_of(task, ranks.rank()));
  const auto file = disk_of(task, ranks.rank()) / "checkpoint.safetensors";
  Training training = fresh_training();
  if (task.option > 0) {
    resume(ranks, training, file);
    // Rank 0 is judged first, since the others can have only what it has.
    if (ranks.rank() == 0) require_resumed(training, uninterrupted(task.option), 0);
    ranks.all_reduce(zeros({0}));
    require_resumed(training, uninterrupted(task.option), ranks.rank());
  }
  NamedTensors results;
  while (training.step < task.size) {
    const Share rows = rows_of_step(training.step, kBatchRows, ranks.rank(), ranks.size());
    results.set(text("rows", training.step), tensor<int64_t>({rows.begin, rows.end}));
    take_step(training, rows, &ranks);
  }
  results.set("weights", training.weights.clone());
  save(ranks, training, file);
  return results;
}

void judge_resume(const Case& task, const Outcome& outcome) {
  for (int64_t step = task.option; step < task.size; ++step) {
    const std::vector<Share> shares = shares_in(outcome, text("rows", step));
    const Share batch{step * kBatchRows, (step + 1) * kBatchRows};
    if (shares[0].begin != batch.begin) {
      fail(text("At step ", step, ", rank 0 begins at row ", shares[0].begin,
                ", but the batch at row ", batch.begin, "."),
           shares[0].begin == 0 ? "`step` is not used. Step s begins at row s * batch."
                                : "the place in the data is counted in this rank's rows, which "
                                  "change with the number "
                                  "of ranks. Count whole batches.");
    }
    require_shares(shares, batch);
  }
  for (int rank = 0; rank < task.ranks; ++rank) {
    const auto problem =
        difference(outcome.results[rank]["weights"], uninterrupted(task.size).weights, 0);
    if (!problem.empty()) {
      fail(text("Rank ", rank, " ends with other weights than a run that never stopped: ", problem,
                "."),
           "resume leaves the ranks' state different, or shares memory between its tensors.");
    }
    const bool has_written = !std::filesystem::is_empty(disk_of(task, rank));
    if (has_written == (rank == 0)) continue;
    fail(text("Rank ", rank, has_written ? " has written a file." : " has written no file."),
         "rank 0 alone must write `file`. All ranks hold the same state, and on a shared disk "
         "they would overwrite each other.");
  }
}

}  // namespace

Check resume_check() {
  return {.name = "resume",
          .title = "Resuming at another rank count",
          .cases = {{3, 3, 0}, {2, 5, 3}, {7, 8, 5}, {1, 9, 8}, {11, 11, 9}},
          .describe =
              [](const Case& task) {
                return text("With ", counted(task.ranks, "rank"), ", ",
                            task.option == 0 ? "starting" : "resuming", " at step ", task.option,
                            " and saving at step ", task.size);
              },
          .on_rank = train_and_save,
          .judge = judge_resume,
          .cause_of_errors =
              "only rank 0's machine has the file, so rank 0 must read it and broadcast what it "
              "holds. And resume can read only the names that save wrote."};
}

}  // namespace course
