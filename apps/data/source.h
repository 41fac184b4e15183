#pragma once

#include <filesystem>
#include <memory>
#include <string>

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
};

// In both datasets "x" is f32 [input...], and "y" is an i64 class or f32 [outputs].
struct Source : Problem {
  std::shared_ptr<const nn::Dataset> train, test;  // `test` may be null.
  std::string schema;       // For a table: what was learned about its columns, as JSON.
  double target_scale = 1;  // One unit of a number in "y", in the user's own units.

  // Writes schema.json for `predict`, or removes one that an earlier run left.
  void save(const std::filesystem::path& folder) const;
};

// Every rank gets the same result. Labels are checked here, and bad input throws InputError.
Source load_source(const SourceOptions& options);

}  // namespace lockstep::apps
