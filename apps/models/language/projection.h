#pragma once

#include "lockstep/autograd/autograd.h"
#include "lockstep/nn/dropout.h"
#include "lockstep/nn/layers.h"

namespace lockstep::apps {

// A linear layer that can take a low-rank adapter (LoRA), and then adds scale B A x to its output.
class Projection : public nn::Linear {
 public:
  using Linear::Linear;

  // B starts at zero, so nothing changes yet.
  void adapt(int64_t rank, double scale, double dropout = 0) {
    drop_ = &add<nn::Dropout>("lora_dropout", dropout);
    a_ = &add<nn::Linear>("lora_A", weight.size(1), rank, false);
    b_ = &add<nn::Linear>("lora_B", rank, weight.size(0), false);
    b_->weight.detach().zero_();
    scale_ = scale;
  }
  bool is_adapted() const { return a_ != nullptr; }

  Tensor operator()(const Tensor& x) override {
    const Tensor y = Linear::operator()(x);
    return is_adapted() ? y + (*b_)((*a_)((*drop_)(x))*scale_) : y;
  }
  // gelu_tanh of the output, fused if there is no adapter to add first.
  Tensor with_gelu(const Tensor& x) {
    return is_adapted() ? gelu_tanh((*this)(x)) : Linear::operator()(x, Activation::gelu_tanh);
  }

  // The weight of a plain layer that does the same, in f32 on the CPU.
  Tensor merged_weight() const {
    const auto host = [](const Tensor& value) { return value.detach().to(Device::cpu); };
    if (!is_adapted()) return host(weight);
    return host(weight) + matmul(host(b_->weight), host(a_->weight)) * scale_;
  }

 private:
  nn::Dropout* drop_ = nullptr;
  nn::Linear *a_ = nullptr, *b_ = nullptr;
  double scale_ = 0;
};

}  // namespace lockstep::apps
