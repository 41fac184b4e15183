#include "lockstep/kernels/cuda/fast/kernels.h"
#include "lockstep/kernels/detail/backend.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::kernels {

#ifndef LOCKSTEP_HAS_CUDNN
void cuda::add_fast_conv(FastTable& table) {
  table.has_conv = [](const Context&, const ConvPass&) -> bool {
    fail("this build has no cuDNN, as cudnn.h was not found");
  };
}
#endif

const FastTable& fast_table() {
  static const FastTable table = [] {
    using namespace cuda;
    cuda_backend();
    FastTable filled{};
    for (const auto add :
         {add_fast_product, add_fast_activation, add_fast_layer_norm, add_fast_cross_entropy,
          add_fast_attention, add_fast_conv, add_conv_epilogue, add_half_dropout}) {
      add(filled);
    }
    return filled;
  }();
  return table;
}

}  // namespace lockstep::kernels
