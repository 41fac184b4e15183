#pragma once

#include <unordered_map>

#include "lockstep/nn/module.h"

namespace lockstep::apps {

// Keeps each attention layer's keys and values while text is generated, so that a new token costs
// one position's work and not the whole context's. For use under NoGrad.
class KeyValueCache {
 public:
  explicit KeyValueCache(int64_t capacity) : capacity_(capacity) {}

  int64_t length() const { return length_; }
  void clear() { length_ = 0; }
  // Starts a forward pass over `count` new positions, and returns the first of them.
  int64_t advance(int64_t count);
  // Causal scaled_dot_product_attention of the new positions over all that `layer` has seen.
  Tensor attend(const nn::Module* layer, const Tensor& q, const Tensor& k, const Tensor& v);
  // The same as self_attention takes and gives it.
  Tensor attend(const nn::Module* layer, const Tensor& qkv, int64_t heads);

 private:
  int64_t capacity_, length_ = 0;
  std::unordered_map<const nn::Module*, Tensor> layers_;  // [2, batch, heads, room, depth]
};

}  // namespace lockstep::apps
