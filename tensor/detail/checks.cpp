#include "lockstep/tensor/detail/raw.h"

namespace lockstep::raw {

std::string describe(const Tensor& tensor) {
  return to_string(tensor.dtype()) + to_string(tensor.shape());
}

int checked_dim(const char* op, int dim, const Shape& shape) {
  LOCKSTEP_REQUIRE(dim >= -shape.size() && dim < shape.size(),
                   "{}: there is no dimension {} in the shape {}", op, dim, to_string(shape));
  return dim < 0 ? dim + shape.size() : dim;
}

void require_dtype(const char* op, const char* role, const Tensor& tensor, DType dtype) {
  LOCKSTEP_REQUIRE(tensor.dtype() == dtype,
                   "{}: the {} must be {}, but is {}. Convert it with to(DType::{})", op, role,
                   to_string(dtype), describe(tensor), to_string(dtype));
}

void require_same_device(const char* op, const Tensor& a, const Tensor& b) {
  LOCKSTEP_REQUIRE(a.device() == b.device(),
                   "{}: {} is on {} but {} is on {}. Move one with to(device)", op, describe(a),
                   to_string(a.device()), describe(b), to_string(b.device()));
}

Shape broadcast_shape(const char* op, const Shape& a, const Shape& b) {
  const Shape& shorter = a.size() < b.size() ? a : b;
  Shape result = a.size() < b.size() ? b : a;
  for (int dim = 0; dim < shorter.size(); ++dim) {
    int64_t& size = result[result.size() - shorter.size() + dim];
    LOCKSTEP_REQUIRE(
        size == shorter[dim] || size == 1 || shorter[dim] == 1,
        "{}: the shapes {} and {} do not broadcast: from the last dimension back, sizes "
        "must be equal or 1",
        op, to_string(a), to_string(b));
    if (size == 1) size = shorter[dim];
  }
  return result;
}

void check_indices(Device device) {
  if (device == Device::cpu) synchronize(device);
}

}  // namespace lockstep::raw
