#pragma once

#include "lockstep/nn/module.h"
#include "lockstep/nn/noise.h"

namespace lockstep::nn {

// Zeroes elements at random while training, and scales up the rest. For a row's mask to be the same
// at any rank count, the input's first dimension must run over the batch's rows, or over equal
// parts of them, such as each row's tokens. See RandomScope.
class Dropout : public Layer {
 public:
  explicit Dropout(double probability = 0.5);
  Tensor operator()(const Tensor& x) override;

 private:
  double probability_;
};

namespace detail {
// Rank setup passes the rank.
void set_dropout_stream(uint64_t stream);
}  // namespace detail

}  // namespace lockstep::nn
