#pragma once

#include <cstdint>
#include <filesystem>
#include <string_view>

#include "lockstep/kernels/os.h"

namespace lockstep::apps {

// Writes scalars to a new events.out.tfevents.* file, for `tensorboard --logdir FOLDER`.
class TensorBoardWriter {
 public:
  // TensorBoard drops what the folder's older files say of `first_step` and later: the steps that a
  // killed run took after its last checkpoint.
  TensorBoardWriter(const std::filesystem::path& folder, int64_t first_step);

  std::filesystem::path name() const { return path_.filename(); }
  void add_scalar(std::string_view tag, int64_t step, double value);
  // Throws if anything could not be written.
  void flush();

  static void remove_files(const std::filesystem::path& folder);

 private:
  void write_event(int64_t step, std::string_view content);

  std::filesystem::path path_;
  os::Stream file_;
};

}  // namespace lockstep::apps
