// The layers of layers.h that wrap a function of this folder.
#include "lockstep/nn/layers.h"

#include "lockstep/nn/detail/starting_values.h"

namespace lockstep::nn {

using detail::divided, detail::positive, detail::starting_bias, detail::starting_weight;

Conv1d::Conv1d(int64_t in_channels, int64_t out_channels, int64_t kernel,
               const Conv1dOptions& options, bool with_bias)
    : weight(add_parameter(
          "weight",
          starting_weight({positive("Conv1d", "out_channels", out_channels),
                           divided("Conv1d", "in_channels", in_channels, "groups", options.groups),
                           positive("Conv1d", "the kernel", kernel)}))),
      bias(with_bias ? add_parameter("bias", starting_bias(weight, out_channels)) : Tensor()),
      options_(options) {
  divided("Conv1d", "out_channels", out_channels, "groups", options.groups);
}

ConvTranspose2d::ConvTranspose2d(int64_t in_channels, int64_t out_channels, Size2d kernel,
                                 const ConvTranspose2dOptions& options, bool with_bias)
    : weight(add_parameter(
          "weight", starting_weight({positive("ConvTranspose2d", "in_channels", in_channels),
                                     divided("ConvTranspose2d", "out_channels", out_channels,
                                             "groups", options.groups),
                                     positive("ConvTranspose2d", "the kernel", kernel.height),
                                     positive("ConvTranspose2d", "the kernel", kernel.width)}))),
      bias(with_bias ? add_parameter("bias", starting_bias(weight, out_channels)) : Tensor()),
      options_(options) {
  divided("ConvTranspose2d", "in_channels", in_channels, "groups", options.groups);
}

RMSNorm::RMSNorm(int64_t width, double eps)
    : weight(add_parameter("weight", ones({positive("RMSNorm", "width", width)}))), eps_(eps) {}

}  // namespace lockstep::nn
