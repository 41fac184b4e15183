#include "apps/data/synthetic.h"

#include <cmath>

namespace lockstep::apps {
namespace {

// Many batch sizes divide these, and as bytes they are small beside any model.
constexpr int64_t kSyntheticTrainRows = 3840, kSyntheticTestRows = 640;
constexpr uint64_t kSyntheticStream = 0x73796E7468;

Shape rows_of(int64_t rows, Shape shape) {
  shape.insert(0, rows);
  return shape;
}

// A quarter pattern and three quarters noise.
std::shared_ptr<const nn::Dataset> noisy_patterns(const Problem& problem, const Tensor& patterns,
                                                  int64_t rows, Generator& random) {
  const int64_t width = problem.input.numel();
  const Tensor x = empty(rows_of(rows, problem.input), DType::u8);
  const Tensor y = randint(0, problem.outputs, {rows}, random);
  uint8_t* pixel = x.data<uint8_t>();
  for (int64_t label : y.to_vector<int64_t>()) {
    const int64_t* pattern = patterns.data<int64_t>() + label * width;
    uint64_t noise = 0;
    for (int64_t i = 0; i < width; ++i, noise >>= 8) {
      if (i % 8 == 0) noise = random.next();
      *pixel++ = static_cast<uint8_t>((255 * pattern[i] + 3 * (noise & 0xFF)) / 4);
    }
  }
  return std::make_shared<nn::TensorDataset>(
      nn::TensorDataset({{"x", x, DType::f32, 255}, {"y", y}}));
}

// Large images are made when they are asked for, each as a set of one row.
class ImagesOnDemand final : public nn::Dataset {
 public:
  ImagesOnDemand(const Problem& problem, const Tensor& patterns, int64_t rows, Generator& random)
      : problem_(problem), patterns_(patterns), rows_(rows), seed_(random.next()) {}

  int64_t size() const override { return rows_; }
  nn::Sample get(int64_t index, Generator&) const override {
    Generator own(seed_, index);
    return noisy_patterns(problem_, patterns_, 1, own)->get(0, own);
  }
  uint64_t fingerprint() const override { return seed_; }

 private:
  const Problem problem_;
  const Tensor patterns_;
  const int64_t rows_;
  const uint64_t seed_;
};

std::shared_ptr<const nn::Dataset> noisy_images(const Problem& problem, const Tensor& patterns,
                                                int64_t rows, Generator& random) {
  constexpr int64_t kMostStoredPixels = 1024;
  if (problem.input.numel() <= kMostStoredPixels)
    return noisy_patterns(problem, patterns, rows, random);
  return std::make_shared<ImagesOnDemand>(problem, patterns, rows, random);
}

// A plain loop, so that the data has the same bits under every CPU variant.
std::shared_ptr<const nn::Dataset> linear_function(const Problem& problem, const Tensor& weights,
                                                   int64_t rows, Generator& random) {
  const int64_t width = problem.input.numel();
  const Tensor x = randn(rows_of(rows, problem.input), random);
  const Tensor y = empty({rows, problem.outputs});
  for (int64_t i = 0; i < y.numel(); ++i) {
    const float* input = x.data<float>() + i / problem.outputs * width;
    const float* weight = weights.data<float>() + i % problem.outputs * width;
    float sum = 0;
    for (int64_t k = 0; k < width; ++k) sum += input[k] * weight[k];
    y.data<float>()[i] = sum / std::sqrt(static_cast<float>(width));
  }
  return std::make_shared<nn::TensorDataset>(nn::TensorDataset({{"x", x}, {"y", y}}));
}

}  // namespace

Source make_synthetic(const Problem& problem, uint64_t seed) {
  Generator random(seed, kSyntheticStream);
  const Shape shape = {problem.outputs, problem.input.numel()};
  const Tensor rule = problem.classifies ? randint(0, 2, shape, random) : randn(shape, random);
  const auto make = problem.classifies ? noisy_images : linear_function;
  Source source{problem};
  source.train = make(problem, rule, kSyntheticTrainRows, random);
  source.test = make(problem, rule, kSyntheticTestRows, random);
  return source;
}

}  // namespace lockstep::apps
