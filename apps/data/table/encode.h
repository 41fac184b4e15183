#pragma once

#include "apps/data/table/options.h"
#include "apps/data/table/schema.h"
#include "apps/data/table/table.h"
#include "lockstep/nn/data/dataset.h"

// From a table's cells to datasets.
namespace lockstep::apps::table {

struct TrainingData {
  Schema schema;
  std::shared_ptr<const nn::Dataset> train, test;  // `test` is null if no row is held out.
};

// Types the columns, holds rows out, and learns statistics and categories from the rest.
TrainingData learn_table(const Table& table, std::string_view target, const Options& options,
                         uint64_t seed, Notices& notices);

// Holds rows out, but keeps an earlier run's schema, which its weights depend on.
TrainingData follow_schema(const Table& table, const Schema& schema, const Options& options,
                           uint64_t seed, Notices& notices);

// Reads a table for a trained model as the training table was read, unless `encoding` names
// another.
Table open_like_training(const std::filesystem::path& path, const Schema& schema, bool with_targets,
                         const std::string& encoding, Notices& notices);

// Another table with the schema's columns. With targets, its rows without one are left out.
// Without, every row is there, and samples have only "x".
std::shared_ptr<const nn::Dataset> encode_table(const Table& table, const Schema& schema,
                                                bool with_targets, std::string_view decimal,
                                                Notices& notices);

}  // namespace lockstep::apps::table
