#pragma once

#include <memory>

#include "lockstep/tensor/tensor.h"

// Random numbers for use within a loss. Unlike randn's, they belong to a step and a row, and so are
// the same at any rank count and after a resume.
namespace lockstep {
namespace nn {
namespace detail {
struct Draws;

Tensor uniform_like(const Tensor& model);
Tensor normal_like(const Tensor& model);
Tensor integers_like(const Tensor& model, int64_t low, int64_t high);
}  // namespace detail

// Makes dropout and noise on this thread independent of the rank count, for one forward pass.
// Trainer opens one around the loss. A value then depends on the seed, the step, the row's position
// in the global batch, and how many such draws came before it in this scope. Dropout counts its
// calls by the module's path. Outside a scope, each rank draws from a stream of its own.
class RandomScope {
 public:
  // The pass covers `rows` rows of the global batch, from `first_row`.
  RandomScope(uint64_t seed, int64_t step, int64_t first_row, int64_t rows);
  // With key(seed, step) already on the device, where a recorded step can see it change.
  RandomScope(Tensor key, int64_t first_row, int64_t rows);
  ~RandomScope();
  RandomScope(const RandomScope&) = delete;
  RandomScope& operator=(const RandomScope&) = delete;

  // One i64, on the CPU.
  static Tensor key(uint64_t seed, int64_t step);

 private:
  std::unique_ptr<detail::Draws> outer_;
};

}  // namespace nn

// Noise with the shape, device and dtype of `model`, whose first dimension runs over the batch's
// rows, as Dropout's input does. The first two give f32 for an integer model. They are templates
// only so that a program's own function of the same name takes precedence.
template <class = void>
Tensor rand_like(const Tensor& model) {
  return nn::detail::uniform_like(model);
}
template <class = void>
Tensor randn_like(const Tensor& model) {
  return nn::detail::normal_like(model);
}
// Whole numbers in [low, high), or from 0.
template <class = void>
Tensor randint_like(const Tensor& model, int64_t low, int64_t high) {
  return nn::detail::integers_like(model, low, high);
}
template <class = void>
Tensor randint_like(const Tensor& model, int64_t high) {
  return nn::detail::integers_like(model, 0, high);
}

// Noise that belongs to no row, such as mixup's proportion or noise on a weight. Within a step,
// every rank and micro-batch draws the same values. Outside a scope they come from the default
// generator.
Tensor shared_rand(const Shape& shape, Device device = Device::cpu);
Tensor shared_randn(const Shape& shape, Device device = Device::cpu);
// i64 values in [low, high).
Tensor shared_randint(int64_t low, int64_t high, const Shape& shape, Device device = Device::cpu);

}  // namespace lockstep
