#pragma once

#include <cstddef>
#include <functional>
#include <vector>

#include "lockstep/kernels/device.h"

namespace lockstep::detail {

// Memory on loan from a device's cache. On a GPU it may be reused as soon as it is returned, since
// all work is ordered on the compute stream; whoever uses it on another stream holds the tensor
// until the compute stream has waited for that use.
class Block {
 public:
  Block() = default;
  ~Block();
  Block(const Block&) = delete;
  Block& operator=(const Block&) = delete;

  // Once per block. Throws with the sizes asked for, in use and free if memory has run out.
  void acquire(Device device, size_t bytes);
  std::byte* data() const { return data_; }

 private:
  std::byte* data_ = nullptr;
  int size_class_ = 0;
  Device device_ = Device::cpu;
};

// A recorded CUDA graph keeps using the addresses of tensors that are long gone. While this lives,
// no new tensor gets a GPU block that was taken or returned during `record`.
class Reservation {
 public:
  explicit Reservation(const std::function<void()>& record);
  ~Reservation();
  Reservation(const Reservation&) = delete;
  Reservation& operator=(const Reservation&) = delete;

 private:
  std::vector<std::byte*> blocks_;
};

}  // namespace lockstep::detail
