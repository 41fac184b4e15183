#include <ostream>

#include "lockstep/tensor/detail/raw.h"

namespace lockstep {
namespace {

constexpr int64_t kPrintedInFull = 1000;  // Elements.
constexpr int64_t kPrintedAtEachEnd = 3;

void print_from(const Tensor& tensor, int dim, int64_t offset, std::string& text) {
  if (dim == tensor.dim()) {
    const Tensor element = raw::view(tensor, {}, {}, offset);
    text += is_floating(tensor.dtype()) ? fmt::format("{:.5g}", element.item<float>())
                                        : std::to_string(element.item<int64_t>());
    return;
  }
  const int64_t size = tensor.shape()[dim];
  const bool abridged = tensor.numel() > kPrintedInFull && size > 2 * kPrintedAtEachEnd;
  const std::string separator = dim + 1 == tensor.dim() ? ", " : ",\n" + std::string(dim + 1, ' ');
  text += '[';
  for (int64_t i = 0; i < size; ++i) {
    if (i > 0) text += separator;
    if (abridged && i == kPrintedAtEachEnd) {
      text += "..." + separator;
      i = size - kPrintedAtEachEnd;
    }
    print_from(tensor, dim + 1, offset + i * tensor.strides()[dim], text);
  }
  text += ']';
}

}  // namespace

std::string to_string(const Tensor& tensor) {
  if (!tensor.defined()) return "undefined";
  std::string text;
  if (tensor.numel() == 0) {
    text = "[]";
  } else {
    print_from(raw::to(tensor, Device::cpu), 0, 0, text);
  }
  return fmt::format("{} {}{}", text, raw::describe(tensor),
                     tensor.device() == Device::cuda ? " on cuda" : "");
}

std::ostream& operator<<(std::ostream& stream, const Tensor& tensor) {
  return stream << to_string(tensor);
}

}  // namespace lockstep
