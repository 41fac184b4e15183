#pragma once

#include <string>

#include "apps/models/trained.h"

namespace lockstep::apps {

struct RowOptions : ReadOptions {
  std::string data;
  bool probabilities = false;

  bool operator==(const RowOptions&) const = default;
};

// Prints a header and one line of CSV for each row of the data, in the data's order.
void predict_rows(TrainedModel& model, const RowOptions& options);

}  // namespace lockstep::apps
