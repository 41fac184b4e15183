#pragma once

#include <vector>

#include "apps/models/gpt/key_value_cache.h"
#include "lockstep/autograd/autograd.h"
#include "lockstep/nn/dropout.h"
#include "lockstep/nn/layers.h"
#include "lockstep/nn/recompute.h"
#include "lockstep/tensor/random.h"

// GPT-2, a decoder-only transformer. Its parameters have Hugging Face's names.
namespace lockstep::apps {

struct GptConfig {
  int64_t vocabulary = 256;
  int64_t context = 128;  // The most tokens that the model can see at once.
  int64_t width = 256;
  int64_t heads = 4;
  int64_t layers = 4;
  double dropout = 0;
  double norm_epsilon = 1e-5;
  bool recompute = false;  // Keeps only each block's input for the backward pass.
};

// The running sum that each half of a block reads, normalized, and then adds to. An addition waits
// for the next read, which does both in one pass over memory.
struct ResidualStream {
  Tensor sum, pending;

  Tensor read(nn::LayerNorm& norm) {
    if (!pending.defined()) return norm(sum);
    const auto [total, normalized] = norm(pending, sum);
    *this = {.sum = total};
    return normalized;
  }
};

// Attention mixes the positions, and then a two-layer network works on each one alone.
struct GptBlock : nn::Module {
  explicit GptBlock(const GptConfig& sizes) : config(sizes) {}

  const GptConfig config;
  const int64_t width = config.width;
  nn::LayerNorm& ln_1 = add<nn::LayerNorm>("ln_1", width, config.norm_epsilon);
  nn::Linear& to_qkv = add<nn::Linear>("attn.c_attn", width, 3 * width);
  nn::Linear& from_heads = add<nn::Linear>("attn.c_proj", width, width);
  nn::LayerNorm& ln_2 = add<nn::LayerNorm>("ln_2", width, config.norm_epsilon);
  nn::Linear& up = add<nn::Linear>("mlp.c_fc", width, 4 * width);
  nn::Linear& down = add<nn::Linear>("mlp.c_proj", 4 * width, width);
  nn::Dropout& drop = add<nn::Dropout>("drop", config.dropout);

  ResidualStream operator()(ResidualStream stream, KeyValueCache* cache) {
    const Tensor qkv = to_qkv(stream.read(ln_1));
    const Tensor mixed = cache ? cache->attend(this, qkv, config.heads)
                               : self_attention(qkv, config.heads, {.causal = true});
    stream.pending = drop(from_heads(mixed));
    stream.pending = drop(down(up(stream.read(ln_2), Activation::gelu_tanh)));
    return stream;
  }
};

struct Gpt : nn::Module {
  explicit Gpt(const GptConfig& sizes) : config(sizes) {
    for (int64_t layer = 0; layer < config.layers; ++layer) {
      blocks.push_back(&add<GptBlock>("h." + std::to_string(layer), config));
    }
    ln_f = &add<nn::LayerNorm>("ln_f", config.width, config.norm_epsilon);
  }

  const GptConfig config;
  nn::Embedding& wte = add<nn::Embedding>("wte", config.vocabulary, config.width);
  nn::Embedding& wpe = add<nn::Embedding>("wpe", config.context, config.width);
  nn::Dropout& drop = add<nn::Dropout>("drop", config.dropout);
  std::vector<GptBlock*> blocks;
  nn::LayerNorm* ln_f = nullptr;  // Added last, since gradients are sent in the reverse order.

  // GPT-2's starting weights, for training from scratch.
  void initialize() {
    const NoGrad no_grad;
    for (const auto& [name, parameter] : named_parameters()) {
      if (parameter.dim() == 2) parameter.copy_(randn(parameter.shape()).mul_(0.02));
      if (name.ends_with("bias")) parameter.zero_();
    }
  }

  // From tokens [batch, length] to the logits of each one's successor, [batch, length, vocabulary].
  Tensor operator()(const Tensor& tokens) { return logits(features(tokens)); }

  // [batch, length, width]. With a cache, the tokens follow those that it has seen.
  Tensor features(const Tensor& tokens, KeyValueCache* cache = nullptr) {
    const int64_t length = tokens.size(1);
    const int64_t first = cache ? cache->advance(length) : 0;
    ResidualStream stream{.sum = drop(wte(tokens) + wpe.weight.slice(0, first, first + length))};
    for (GptBlock* block : blocks)
      stream = config.recompute ? nn::recompute(*block, stream, cache) : (*block)(stream, cache);
    return stream.read(*ln_f);
  }

  // The output layer is tied to the embedding: one tensor, used twice.
  Tensor logits(const Tensor& features) { return linear(features, wte.weight); }
};

}  // namespace lockstep::apps
