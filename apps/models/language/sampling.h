#pragma once

#include <span>
#include <vector>

#include "apps/models/language/model.h"

namespace lockstep::apps {

// Reads a text a few tokens at a time. When the model's context is full, it starts again from the
// last three quarters of it: kept keys depend on their positions, so the cache cannot slide.
class TextReader {
 public:
  explicit TextReader(LanguageModel& model)
      : model_(model), device_(model.parameters().front().device()), cache_(model.config.context) {}
  // The logits of the token after all that has been read.
  std::vector<float> read(std::span<const int32_t> tokens);

 private:
  LanguageModel& model_;
  Device device_;
  KeyValueCache cache_;
  std::vector<int32_t> seen_;
};

// Draws from softmax(logits / temperature) over the `top_k` largest logits, or over all if it is 0.
// A temperature of 0 takes the largest.
int32_t draw_token(std::span<const float> logits, double temperature, int64_t top_k,
                   Generator& random);

}  // namespace lockstep::apps
