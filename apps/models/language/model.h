#pragma once

#include "apps/models/language/config.h"
#include "apps/models/language/key_value_cache.h"
#include "apps/models/language/projection.h"
#include "lockstep/autograd/autograd.h"
#include "lockstep/tensor/random.h"

namespace lockstep::apps {

// A decoder-only transformer: Gpt or Llama. Its parameters have Hugging Face's names, without
// their "transformer." or "model.".
struct LanguageModel : nn::Module {
  explicit LanguageModel(const LanguageConfig& sizes) : config(sizes) {}

  // From tokens [batch, length] to the logits of each one's successor, [batch, length, vocabulary].
  Tensor operator()(const Tensor& tokens) { return logits(features(tokens, nullptr)); }
  // [batch, length, width]. With a cache, the tokens follow those that it has seen.
  virtual Tensor features(const Tensor& tokens, KeyValueCache* cache) = 0;
  virtual Tensor logits(const Tensor& features) = 0;

  // The starting weights, for training from scratch.
  void initialize() {
    const NoGrad no_grad;
    for (const auto& [name, parameter] : named_parameters()) {
      if (parameter.dim() == 2) parameter.copy_(randn(parameter.shape()).mul_(0.02));
      if (name.ends_with("bias")) parameter.zero_();
    }
  }

  const LanguageConfig config;
};

}  // namespace lockstep::apps
