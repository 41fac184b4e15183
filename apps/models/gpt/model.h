#pragma once

#include <vector>

#include "apps/models/language/model.h"
#include "lockstep/nn/recompute.h"

// GPT-2.
namespace lockstep::apps {

// The running sum that each half of a block reads, normalized, and then adds to. An addition waits
// for the next read, which does both in one pass over memory.
struct ResidualStream {
  Tensor sum, pending = {};

  Tensor read(nn::LayerNorm& norm) {
    if (!pending.defined()) return norm(sum);
    const auto [total, normalized] = norm(pending, sum);
    *this = {.sum = total};
    return normalized;
  }
};

// Attention mixes the positions, and then a two-layer network works on each one alone.
struct GptBlock : nn::Module {
  explicit GptBlock(const LanguageConfig& sizes) : config(sizes) {}

  const LanguageConfig config;
  const int64_t width = config.width;
  nn::LayerNorm& ln_1 = add<nn::LayerNorm>("ln_1", width, config.norm_epsilon);
  Projection& to_qkv = add<Projection>("attn.c_attn", width, 3 * width);
  Projection& from_heads = add<Projection>("attn.c_proj", width, width);
  nn::LayerNorm& ln_2 = add<nn::LayerNorm>("ln_2", width, config.norm_epsilon);
  Projection& up = add<Projection>("mlp.c_fc", width, 4 * width);
  Projection& down = add<Projection>("mlp.c_proj", 4 * width, width);
  nn::Dropout& drop = add<nn::Dropout>("drop", config.dropout);

  ResidualStream operator()(ResidualStream stream, KeyValueCache* cache) {
    const Tensor qkv = to_qkv(stream.read(ln_1));
    const Tensor mixed = cache ? cache->attend(this, qkv, config.heads)
                               : self_attention(qkv, config.heads, {.causal = true});
    stream.pending = drop(from_heads(mixed));
    stream.pending = drop(down(up.with_gelu(stream.read(ln_2))));
    return stream;
  }
};

struct Gpt : LanguageModel {
  explicit Gpt(const LanguageConfig& sizes) : LanguageModel(sizes) {
    for (int64_t layer = 0; layer < config.layers; ++layer) {
      blocks.push_back(&add<GptBlock>("h." + std::to_string(layer), config));
    }
    ln_f = &add<nn::LayerNorm>("ln_f", config.width, config.norm_epsilon);
  }

  nn::Embedding& wte = add<nn::Embedding>("wte", config.vocabulary, config.width);
  nn::Embedding& wpe = add<nn::Embedding>("wpe", config.context, config.width);
  nn::Dropout& drop = add<nn::Dropout>("drop", config.dropout);
  std::vector<GptBlock*> blocks;
  nn::LayerNorm* ln_f = nullptr;  // Added last, since gradients are sent in the reverse order.

  Tensor features(const Tensor& tokens, KeyValueCache* cache) override {
    const int64_t length = tokens.size(1);
    const int64_t first = cache ? cache->advance(length) : 0;
    ResidualStream stream{.sum = drop(wte(tokens) + wpe.weight.slice(0, first, first + length))};
    for (GptBlock* block : blocks)
      stream = config.recompute ? nn::recompute(*block, stream, cache) : (*block)(stream, cache);
    return stream.read(*ln_f);
  }

  // The output layer is tied to the embedding: one tensor, used twice.
  Tensor logits(const Tensor& features) override { return linear(features, wte.weight); }
};

}  // namespace lockstep::apps
