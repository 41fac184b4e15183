#pragma once

#include <vector>

#include "apps/models/language/model.h"
#include "lockstep/nn/recompute.h"

// Llama, and SmolLM2 and Qwen2, which differ from it only in their settings.
namespace lockstep::apps {

// For each pair of a head's features, the angle by which it turns from one position to the next.
std::vector<float> rotary_frequencies(const RotaryConfig& rotary, int64_t depth);

// Attention mixes the positions, and then a gated network works on each one alone.
struct LlamaBlock : nn::Module {
  explicit LlamaBlock(const LanguageConfig& sizes) : config(sizes) {}

  const LanguageConfig config;
  const int64_t width = config.width, hidden = config.hidden;
  const int64_t q_width = config.heads * config.depth, kv_width = config.kv_heads * config.depth;
  nn::RMSNorm& norm_1 = add<nn::RMSNorm>("input_layernorm", width, config.norm_epsilon);
  Projection& to_q = add<Projection>("self_attn.q_proj", width, q_width, config.qkv_bias);
  Projection& to_k = add<Projection>("self_attn.k_proj", width, kv_width, config.qkv_bias);
  Projection& to_v = add<Projection>("self_attn.v_proj", width, kv_width, config.qkv_bias);
  Projection& from_heads = add<Projection>("self_attn.o_proj", q_width, width, config.output_bias);
  nn::RMSNorm& norm_2 = add<nn::RMSNorm>("post_attention_layernorm", width, config.norm_epsilon);
  Projection& gate = add<Projection>("mlp.gate_proj", width, hidden, config.mlp_bias);
  Projection& up = add<Projection>("mlp.up_proj", width, hidden, config.mlp_bias);
  Projection& down = add<Projection>("mlp.down_proj", hidden, width, config.mlp_bias);
  nn::Dropout& drop = add<nn::Dropout>("drop", config.dropout);

  Tensor operator()(Tensor x, const Tensor& cos, const Tensor& sin, KeyValueCache* cache) {
    x = x + drop(attend(norm_1(x), cos, sin, cache));
    const Tensor normalized = norm_2(x), gates = gate(normalized);
    return x + drop(down(nn::functional::swiglu(gates, up(normalized))));
  }

  Tensor attend(const Tensor& x, const Tensor& cos, const Tensor& sin, KeyValueCache* cache) {
    const Shape by_head{x.size(0), x.size(1), -1, config.depth};
    const Tensor q = nn::functional::rotary(to_q(x).reshape(by_head), cos, sin).transpose(1, 2);
    const Tensor k = nn::functional::rotary(to_k(x).reshape(by_head), cos, sin).transpose(1, 2);
    const Tensor v = to_v(x).reshape(by_head).transpose(1, 2);
    const Tensor mixed = cache ? cache->attend(this, q, k, v)
                               : scaled_dot_product_attention(q, k, v, {.causal = true});
    return from_heads(mixed.transpose(1, 2).flatten(2));
  }
};

struct Llama : LanguageModel {
  explicit Llama(const LanguageConfig& sizes) : LanguageModel(sizes) {
    for (int64_t layer = 0; layer < config.layers; ++layer) {
      blocks.push_back(&add<LlamaBlock>("layers." + std::to_string(layer), config));
    }
    norm = &add<nn::RMSNorm>("norm", config.width, config.norm_epsilon);
    if (!config.tied) head = &add<Projection>("lm_head", config.width, config.vocabulary, false);
  }

  nn::Embedding& embed = add<nn::Embedding>("embed_tokens", config.vocabulary, config.width);
  nn::Dropout& drop = add<nn::Dropout>("drop", config.dropout);
  const Tensor frequencies = tensor(rotary_frequencies(config.rotary, config.depth));
  std::vector<LlamaBlock*> blocks;
  nn::RMSNorm* norm = nullptr;  // Added last, since gradients are sent in the reverse order.
  Projection* head = nullptr;

  // [count, depth / 2]. No matrix product makes them, as Autocast would round the positions.
  Tensor angles(int64_t first, int64_t count, Device device) const {
    const Tensor positions = arange(count, DType::f32, device) + static_cast<double>(first);
    return positions.unsqueeze(1) * frequencies.to(device);
  }

  Tensor features(const Tensor& tokens, KeyValueCache* cache) override {
    const int64_t length = tokens.size(1);
    const Tensor turns = angles(cache ? cache->advance(length) : 0, length, tokens.device());
    const Tensor cosines = cos(turns), sines = sin(turns);
    Tensor x = drop(embed(tokens));
    for (LlamaBlock* block : blocks) {
      x = config.recompute ? nn::recompute(*block, x, cosines, sines, cache)
                           : (*block)(x, cosines, sines, cache);
    }
    return (*norm)(x);
  }

  Tensor logits(const Tensor& features) override {
    return head ? (*head)(features) : linear(features, embed.weight);
  }
};

}  // namespace lockstep::apps
