#include "apps/models/gpt/key_value_cache.h"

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

Tensor KeyValueCache::attend(const nn::Module* layer, const Tensor& qkv, int64_t heads) {
  const int64_t batch = qkv.size(0), count = qkv.size(1), depth = qkv.size(2) / 3 / heads;
  const int64_t first = length_ - count;
  const Tensor parts = qkv.reshape({batch, count, 3, heads, depth}).permute({2, 0, 3, 1, 4});

  Tensor& kept = layers_[layer];
  if (!kept.defined()) kept = empty({2, batch, heads, capacity_, depth}, DType::f32, qkv.device());
  kept.slice(3, first, length_).copy_(parts.slice(0, 1, 3));
  const Tensor seen = kept.slice(3, 0, length_);

  const Tensor positions = arange(length_, DType::i64, qkv.device());
  const Tensor visible =
      le(positions.unsqueeze(0), positions.slice(0, first, length_).unsqueeze(1));
  return scaled_dot_product_attention(parts[0], seen[0], seen[1], {.mask = visible})
      .transpose(1, 2)
      .reshape({batch, count, heads * depth});
}

}  // namespace lockstep::apps
