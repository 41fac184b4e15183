#pragma once

#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "apps/data/pictures/config.h"
#include "apps/data/reading.h"
#include "apps/data/table/options.h"
#include "lockstep/nn/data/dataset.h"

// What --data and --test-data may name, for the models that map "x" to "y".
namespace lockstep::apps {

// What a model must take and give to fit some data.
struct Problem {
  Shape input;  // Of one sample.
  int64_t outputs = 0;
  bool classifies = false;
};

struct SourceOptions {
  std::string data;  // A path, or "synthetic".
  std::string test_data, target;
  uint64_t seed = 0;
  Problem synthetic;   // What "synthetic" makes.
  bool quiet = false;  // Rank 0 alone says what it found.
  table::Options table;
  std::filesystem::path init;  // If it is a run's folder, a table keeps that run's schema.
  Reading reading;
  bool needs_test = false;  // Arrays without test data then have rows held out, as a table has.
  // The side of a picture, unless `image_size` or the `init` folder says; 0 to refuse pictures.
  int64_t usual_image_size = 0;
  std::optional<int64_t> image_size;
  std::string augment = "none";  // Or flip, or crop.
};

// In both datasets "x" is f32 [input...], and "y" is an i64 class or f32 [outputs].
struct Source : Problem {
  std::shared_ptr<const nn::Dataset> train, test;  // `test` may be null.
  std::string schema;       // For a table: what was learned about its columns, as JSON.
  double target_scale = 1;  // One unit of a number in "y", in the user's own units.
  std::optional<pictures::Config> pictures;  // Its architecture is for the caller to fill in.

  // Writes schema.json or config.json for `predict`, and removes what an earlier run left.
  void save(const std::filesystem::path& folder) const;
};

// Every rank gets the same result. Labels are checked here, and bad input throws InputError.
Source load_source(const SourceOptions& options);

// What load_source calls for a folder with a subfolder for each class.
bool holds_pictures(const std::filesystem::path& path);
Source read_picture_source(const SourceOptions& options, std::vector<std::string>& notices);

}  // namespace lockstep::apps
