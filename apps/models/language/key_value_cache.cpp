#include "apps/models/language/key_value_cache.h"

#include <algorithm>

#include "apps/cli/refuse.h"
#include "lockstep/autograd/ops.h"

namespace lockstep::apps {

int64_t KeyValueCache::advance(int64_t count) {
  if (count > capacity_ - length_) {
    refuse<Error>("{} more tokens do not fit a context of {} that holds {}", count, capacity_,
                  length_);
  }
  length_ += count;
  return length_ - count;
}

Tensor KeyValueCache::attend(const nn::Module* layer, const Tensor& q, const Tensor& k,
                             const Tensor& v) {
  const int64_t batch = k.size(0), heads = k.size(1), count = k.size(2), depth = k.size(3);
  const int64_t first = length_ - count;

  // Room grows with the text, since a context may be far longer than memory allows.
  Tensor& kept = layers_[layer];
  if (!kept.defined() || kept.size(3) < length_) {
    const Tensor larger =
        empty({2, batch, heads, std::min(capacity_, 2 * length_), depth}, DType::f32, k.device());
    if (first > 0) larger.slice(3, 0, first).copy_(kept.slice(3, 0, first));
    kept = larger;
  }
  kept[0].slice(2, first, length_).copy_(k);
  kept[1].slice(2, first, length_).copy_(v);
  if (first == 0) return scaled_dot_product_attention(q, k, v, {.causal = true});

  const Tensor seen = kept.slice(3, 0, length_);
  if (count == 1) {  // It sees all. Heads that share keys go as positions, so no key is copied.
    return scaled_dot_product_attention(q.reshape({batch, heads, -1, depth}), seen[0], seen[1])
        .reshape(q.shape());
  }
  const Tensor positions = arange(length_, DType::i64, k.device());
  const Tensor visible =
      le(positions.unsqueeze(0), positions.slice(0, first, length_).unsqueeze(1));
  return scaled_dot_product_attention(q, seen[0], seen[1], {.mask = visible});
}

Tensor KeyValueCache::attend(const nn::Module* layer, const Tensor& qkv, int64_t heads) {
  const Tensor parts =
      qkv.reshape({qkv.size(0), qkv.size(1), 3, heads, -1}).permute({2, 0, 3, 1, 4});
  return attend(layer, parts[0], parts[1], parts[2]).transpose(1, 2).flatten(2);
}

}  // namespace lockstep::apps
