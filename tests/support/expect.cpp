#include "tests/support/expect.h"

#include <cmath>
#include <cstring>

#include "lockstep/kernels/error.h"

namespace lockstep::test {
namespace {

using testing::AssertionFailure;
using testing::AssertionResult;
using testing::AssertionSuccess;

AssertionResult same_shape(const Tensor& actual, const Tensor& expected) {
  if (!actual.defined()) return AssertionFailure() << "the tensor is undefined";
  if (actual.shape() == expected.shape()) return AssertionSuccess();
  return AssertionFailure() << "shape " << to_string(actual.shape()) << ", expected "
                            << to_string(expected.shape());
}

Tensor on_host(const Tensor& tensor) { return tensor.detach().to(Device::cpu).contiguous(); }

}  // namespace

AssertionResult contains(std::string_view text, Phrases phrases) {
  for (std::string_view phrase : phrases) {
    if (text.find(phrase) == std::string_view::npos) {
      return AssertionFailure() << "\"" << phrase << "\" is not in:\n" << text;
    }
  }
  return AssertionSuccess();
}

AssertionResult throws(const std::function<void()>& call, Phrases phrases) {
  try {
    call();
  } catch (const Error& error) {
    return contains(error.what(), phrases);
  }
  return AssertionFailure() << "nothing was thrown";
}

AssertionResult close(const Tensor& actual, const Tensor& expected, double tolerance) {
  if (auto result = same_shape(actual, expected); !result) return result;
  const auto got = on_host(actual).to(DType::f32).to_vector<float>();
  const auto want = on_host(expected).to(DType::f32).to_vector<float>();
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == want[i] || (std::isnan(got[i]) && std::isnan(want[i]))) continue;
    if (std::isinf(want[i]) ||
        !(std::abs(got[i] - want[i]) <= tolerance * (1 + std::abs(want[i])))) {
      return AssertionFailure() << "element " << i << " is " << got[i] << ", expected " << want[i];
    }
  }
  return AssertionSuccess();
}

AssertionResult same_bits(const Tensor& actual, const Tensor& expected) {
  if (auto result = same_shape(actual, expected); !result) return result;
  if (actual.dtype() != expected.dtype()) return AssertionFailure() << "the dtypes differ";
  const Tensor got = on_host(actual), want = on_host(expected);
  if (got.numel() == 0 || std::memcmp(got.raw_data(), want.raw_data(), got.nbytes()) == 0) {
    return AssertionSuccess();
  }
  return AssertionFailure() << "the bits differ. " << close(got, want, 0).message();
}

}  // namespace lockstep::test
