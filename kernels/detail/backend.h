#pragma once

#include <string_view>

#include "lockstep/kernels/detail/table.h"
#include "lockstep/kernels/device.h"

namespace lockstep::kernels {

// A device's memory and its compute stream. Copies are ordered with the kernels.
class Runtime {
 public:
  virtual ~Runtime() = default;

  // Aligned to 256 bytes; null when memory has run out. Only the caching allocator calls these.
  virtual void* allocate(size_t bytes) = 0;
  virtual void release(void* memory) noexcept = 0;
  virtual size_t free_bytes() = 0;

  // The host's memory may be reused on return.
  virtual void upload(void* device, const void* host, size_t bytes) = 0;
  // Returns when the bytes have arrived. Like synchronize, it throws a pending IndexFault.
  virtual void download(void* host, const void* device, size_t bytes) = 0;
  virtual void synchronize() = 0;
};

struct Backend {
  const Table& table;
  Runtime& runtime;
  Context context;
};

// Each starts its device on first use, or throws the reason why it cannot.
const Backend& cpu_backend();
const Backend& cuda_backend();

// Switches to the vector code of that name, as ranks on unequal machines must. No kernel may be
// running meanwhile.
void use_cpu_variant(std::string_view name);

inline const Backend& backend(Device device) {
  return device == Device::cpu ? cpu_backend() : cuda_backend();
}

// run(device, &Table::softmax, rows, false, x, y)
template <class... Parameters>
void run(Device device, void (*Table::*kernel)(const Context&, Parameters...),
         std::type_identity_t<Parameters>... arguments) {
  const Backend& target = backend(device);
  (target.table.*kernel)(target.context, arguments...);
}

// If a kernel noted a fault in host-readable `fault`, clears it and throws.
void raise_fault(IndexFault& fault);

// While one lives, this thread may not touch the GPU, and its CPU kernels use no other thread.
// Loader workers run inside one.
class HostOnlyScope {
 public:
  HostOnlyScope();
  ~HostOnlyScope();
  HostOnlyScope(const HostOnlyScope&) = delete;
  HostOnlyScope& operator=(const HostOnlyScope&) = delete;
  static bool active();

 private:
  bool outer_;
};

}  // namespace lockstep::kernels
