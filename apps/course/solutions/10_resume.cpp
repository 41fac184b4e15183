// 10. Resuming at another rank count. The task is in 10_resume.md.

#include "checks/exercises.h"

namespace course {

// The rows of the dataset that `rank` trains on at `step`. Each step takes `batch` rows in all.
Share rows_of_step(int64_t step, int64_t batch, int rank, int size) {
  // BEGIN SOLUTION
  const auto [begin, end] = share_of(batch, rank, size);
  const int64_t before = step * batch;
  return {before + begin, before + end};
  // END SOLUTION
}

// All ranks call this, with the same state. `file` is on each rank's own disk.
void save(Ranks& ranks, const Training& training, const std::filesystem::path& file) {
  // BEGIN SOLUTION
  if (ranks.rank() != 0) return;
  save_safetensors(file, {{"weights", training.weights},
                          {"velocity", training.velocity},
                          {"step", tensor<int64_t>({training.step})}});
  // END SOLUTION
}

// All ranks of a new job call this, with a fresh state. Only rank 0's disk has the file.
void resume(Ranks& ranks, Training& training, const std::filesystem::path& file) {
  // BEGIN SOLUTION
  const Tensor step = tensor<int64_t>({0});
  if (ranks.rank() == 0) {
    const NamedTensors saved = load_safetensors(file).tensors;
    training.weights.copy_(saved["weights"]);
    training.velocity.copy_(saved["velocity"]);
    step.copy_(saved["step"]);
  }
  for (const Tensor& part : {training.weights, training.velocity, step}) ranks.broadcast(part, 0);
  training.step = step.item<int64_t>();
  // END SOLUTION
}

}  // namespace course
