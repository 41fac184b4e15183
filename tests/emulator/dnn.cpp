// cuDNN's backend API, for graphs of one convolution. Its heuristic lists every kind of unsuitable
// engine ahead of the one that Lockstep may take, and running one of those is fatal.
#include <cudnn.h>

#include <algorithm>
#include <cstring>
#include <map>

#include "tests/emulator/emulator.h"
#include "tests/emulator/matrices.h"

struct cudnnContext {
  cudaStream_t stream = nullptr;
};

namespace emulator {
namespace {

enum DnnEngine {
  // Before these come the engines that have one numerical note each.
  kCompiledEngine = CUDNN_NUMERICAL_NOTE_TYPE_COUNT,
  kDecliningEngine,
  kGreedyEngine,
  kPlainEngine,
  kDnnEngines
};
constexpr int64_t kDnnWorkspaceBytes = 4096;

struct DnnDescriptor {
  cudnnBackendDescriptorType_t type;
  bool is_final = false;
  std::map<int, std::vector<int64_t>> attributes;  // Each value in a word of its own.
  int engine = 0;
  const DnnDescriptor* graph = nullptr;

  // Throws std::out_of_range if it was not set.
  int64_t word(int name, size_t index = 0) const { return attributes.at(name).at(index); }
  template <class T>
  T value(int name, size_t index = 0) const {
    const int64_t bits = word(name, index);
    T result;
    std::memcpy(static_cast<void*>(&result), &bits, sizeof(T));
    return result;
  }
  const DnnDescriptor& part(int name) const { return *value<const DnnDescriptor*>(name); }
};

DnnDescriptor& dnn_descriptor(void* handle) { return *static_cast<DnnDescriptor*>(handle); }

struct DnnTensor {
  explicit DnnTensor(const DnnDescriptor& tensor)
      : is_bf16(tensor.word(CUDNN_ATTR_TENSOR_DATA_TYPE) == CUDNN_DATA_BFLOAT16),
        id(tensor.word(CUDNN_ATTR_TENSOR_UNIQUE_ID)),
        alignment(tensor.word(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT)),
        size(tensor.attributes.at(CUDNN_ATTR_TENSOR_DIMENSIONS)),
        stride(tensor.attributes.at(CUDNN_ATTR_TENSOR_STRIDES)) {}

  int64_t count() const { return size[0] * stride[0]; }
  int64_t at(int64_t n, int64_t c, int64_t y, int64_t x) const {
    return n * stride[0] + c * stride[1] + y * stride[2] + x * stride[3];
  }

  bool is_bf16;
  int64_t id, alignment;
  std::vector<int64_t> size, stride;
  void* data = nullptr;
};

class DnnConvolution {
 public:
  explicit DnnConvolution(const DnnDescriptor& operation) : pass_(operation.type) {
    const int first = CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X + 6 * pass_;
    for (int i = 0; i < 3; ++i) tensors.emplace_back(operation.part(first + i));
    const DnnDescriptor& window = operation.part(first + 3);
    stride_ = window.attributes.at(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES);
    padding_ = window.attributes.at(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS);
    dilation_ = window.attributes.at(CUDNN_ATTR_CONVOLUTION_DILATIONS);
    if (window.word(CUDNN_ATTR_CONVOLUTION_CONV_MODE) != CUDNN_CROSS_CORRELATION ||
        window.word(CUDNN_ATTR_CONVOLUTION_COMP_TYPE) != CUDNN_DATA_FLOAT ||
        window.attributes.at(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS) != padding_ ||
        operation.value<float>(first + 4) != 1 || operation.value<float>(first + 5) != 0) {
      die("only PyTorch's kind of convolution is emulated");
    }
  }

  bool is_valid() const {
    const auto &x = tensors[0].size, &w = tensors[1].size, &y = tensors[2].size;
    bool fits = x.at(0) == y.at(0) && y.at(1) == w.at(0) && x[1] % w.at(1) == 0 &&
                w[0] % (x[1] / w[1]) == 0;
    for (size_t axis = 0; axis < 2; ++axis) {
      const int64_t span = (w.at(axis + 2) - 1) * dilation_.at(axis) + 1;
      fits &=
          y.at(axis + 2) == (x.at(axis + 2) + 2 * padding_.at(axis) - span) / stride_.at(axis) + 1;
    }
    return fits;
  }

  bool has_engines() const {
    const bool is_bf16 = tensors[0].is_bf16;
    // The checks before a first step have no size of 7.
    return is_bf16 == tensors[1].is_bf16 && is_bf16 == tensors[2].is_bf16 &&
           (!is_bf16 || current_capability() >= 80) &&
           !(has_fault("picky_libraries") && pass_ > 0 && tensors[0].size[0] == 7);
  }

  void compute(bool tf32, float scale) const {
    const size_t written = (pass_ + 2) % 3;
    std::vector<float> values[3];
    for (size_t t = 0; t < 3; ++t) {
      values[t].resize(tensors[t].count());
      for (int64_t i = 0; t != written && i < tensors[t].count(); ++i)
        values[t][i] = read_element(tensors[t].data, tensors[t].is_bf16, i, tf32);
    }
    const size_t first = (written + 1) % 3, second = (written + 2) % 3;
    each_term([&](const int64_t* at) {
      values[written][at[written]] += values[first][at[first]] * values[second][at[second]];
    });
    for (int64_t i = 0; i < tensors[written].count(); ++i)
      write_element(tensors[written].data, tensors[written].is_bf16, i, scale * values[written][i]);
  }

  std::vector<DnnTensor> tensors;  // The input, the weight and the output.

 private:
  // Calls `body` with the places in the three tensors.
  template <class Body>
  void each_term(const Body& body) const {
    const DnnTensor &x = tensors[0], &w = tensors[1], &y = tensors[2];
    const int64_t filters = w.size[0] / (x.size[1] / w.size[1]), taps = w.size[2] * w.size[3];
    for (int64_t plane = 0; plane < y.size[0] * y.size[1]; ++plane) {
      const int64_t n = plane / y.size[1], k = plane % y.size[1];
      for (int64_t weight = 0; weight < w.size[1] * taps; ++weight) {
        const int64_t c = weight / taps, r = weight % taps / w.size[3], s = weight % w.size[3];
        for (int64_t p = 0; p < y.size[2]; ++p) {
          const int64_t row = p * stride_[0] - padding_[0] + r * dilation_[0];
          for (int64_t q = 0; q < y.size[3] && row >= 0 && row < x.size[2]; ++q) {
            const int64_t column = q * stride_[1] - padding_[1] + s * dilation_[1];
            const int64_t at[] = {x.at(n, k / filters * w.size[1] + c, row, column),
                                  w.at(k, c, r, s), y.at(n, k, p, q)};
            if (column >= 0 && column < x.size[3]) body(at);
          }
        }
      }
    }
  }

  int pass_;
  std::vector<int64_t> stride_, padding_, dilation_;
};

DnnConvolution convolution_in(const DnnDescriptor& graph) {
  return DnnConvolution(graph.part(CUDNN_ATTR_OPERATIONGRAPH_OPS));
}

cudnnStatus_t finalize_descriptor(DnnDescriptor& d) {
  if (d.type == CUDNN_BACKEND_TENSOR_DESCRIPTOR) {
    const DnnTensor tensor(d);
    if (std::ranges::min(tensor.size) < 1 || tensor.size.size() != tensor.stride.size())
      return CUDNN_STATUS_BAD_PARAM;
  } else if (d.type <= CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR) {
    if (!DnnConvolution(d).is_valid()) return CUDNN_STATUS_BAD_PARAM;
  } else if (d.type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) {
    if (has_fault("cudnn_stub_alone")) return CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED;
    d.graph = &d.part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH);
  } else if (d.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    const DnnDescriptor& configuration = d.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG);
    d.engine = configuration.engine;
    d.graph = configuration.graph;
    if (d.engine == kDecliningEngine) return CUDNN_STATUS_NOT_SUPPORTED;
  }
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace
}  // namespace emulator

using emulator::dnn_descriptor;
using emulator::DnnDescriptor;

const char* cudnnGetErrorString(cudnnStatus_t status) {
  return status == CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED ? "CUDNN_STATUS_SUBLIBRARY_LOADING_FAILED"
                                                          : "another status";
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  static cudnnContext context;
  auto lock = emulator::begin_call();
  *handle = &context;
  return emulator::finish_all_streams(lock) == cudaSuccess ? CUDNN_STATUS_SUCCESS
                                                           : CUDNN_STATUS_EXECUTION_FAILED;
}

cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) {
  handle->stream = stream;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  *descriptor = new DnnDescriptor{type};
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) {
  delete &dnn_descriptor(descriptor);
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendSetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t count,
                                       const void* values) {
  DnnDescriptor& d = dnn_descriptor(descriptor);
  if (d.is_final || count < 1) return CUDNN_STATUS_BAD_PARAM;
  const bool is_wide = type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_VOID_PTR ||
                       type == CUDNN_TYPE_HANDLE || type == CUDNN_TYPE_BACKEND_DESCRIPTOR;
  const size_t bytes = is_wide ? 8 : 4;
  std::vector<int64_t>& words = d.attributes[name] = std::vector<int64_t>(count);
  for (size_t i = 0; i < words.size(); ++i)
    std::memcpy(&words[i], static_cast<const std::byte*>(values) + i * bytes, bytes);
  return type != CUDNN_TYPE_BACKEND_DESCRIPTOR || d.part(name).is_final ? CUDNN_STATUS_SUCCESS
                                                                        : CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) try {
  DnnDescriptor& d = dnn_descriptor(descriptor);
  const cudnnStatus_t status = emulator::finalize_descriptor(d);
  d.is_final = status == CUDNN_STATUS_SUCCESS;
  return status;
} catch (const std::out_of_range&) {
  return CUDNN_STATUS_BAD_PARAM;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t, int64_t most, int64_t* count,
                                       void* values) {
  using namespace emulator;
  const DnnDescriptor& d = dnn_descriptor(descriptor);
  if (!d.is_final) return CUDNN_STATUS_BAD_PARAM;
  const auto fill = [&](int64_t i, int engine) {
    DnnDescriptor& made = dnn_descriptor(static_cast<void**>(values)[i]);
    made = {made.type, true, {}, engine, d.graph};
  };
  *count = 1;
  if (name == CUDNN_ATTR_ENGINEHEUR_RESULTS) {
    *count = convolution_in(*d.graph).has_engines() ? kDnnEngines : 0;
    for (int i = 0; i < std::min(most, *count); ++i) fill(i, i);
  } else if (name == CUDNN_ATTR_ENGINECFG_ENGINE) {
    fill(0, d.engine);
  } else if (name == CUDNN_ATTR_ENGINE_NUMERICAL_NOTE) {
    *count = d.engine < kCompiledEngine ? 1 : 0;
    std::fill_n(static_cast<int*>(values), *count, d.engine);
  } else if (name == CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE) {
    *count = d.engine == kCompiledEngine ? 1 : 0;
    std::fill_n(static_cast<int*>(values), *count, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION);
  } else if (name == CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE) {
    *static_cast<int64_t*>(values) = d.engine == kGreedyEngine ? kCardBytes : kDnnWorkspaceBytes;
  } else {
    return CUDNN_STATUS_NOT_SUPPORTED;
  }
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan_handle,
                                  cudnnBackendDescriptor_t pack_handle) {
  using namespace emulator;
  if (!thread_has_context()) die("cuDNN was called with no current context");
  const DnnDescriptor &plan = dnn_descriptor(plan_handle), &pack = dnn_descriptor(pack_handle);
  if (!plan.is_final || !pack.is_final) return CUDNN_STATUS_BAD_PARAM;
  const bool uses_tensor_cores = plan.engine == CUDNN_NUMERICAL_NOTE_TENSOR_CORE;
  if (plan.engine != kPlainEngine && !uses_tensor_cores) die("an unsuitable engine of cuDNN ran");
  require_reachable(pack.value<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE), kDnnWorkspaceBytes,
                    "cuDNN's workspace");
  DnnConvolution convolution = convolution_in(*plan.graph);
  const std::vector<int64_t>& ids = pack.attributes.at(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS);
  for (DnnTensor& tensor : convolution.tensors) {
    const auto found = std::find(ids.begin(), ids.end(), tensor.id);
    if (found == ids.end()) return CUDNN_STATUS_BAD_PARAM;
    tensor.data = pack.value<void*>(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, found - ids.begin());
    require_reachable(tensor.data, tensor.count() * (tensor.is_bf16 ? 2 : 4), "a cuDNN tensor");
    if (tensor.data == nullptr || reinterpret_cast<uintptr_t>(tensor.data) % tensor.alignment != 0)
      return CUDNN_STATUS_BAD_PARAM;
  }
  const auto lock = begin_call();
  const float scale = note_launch("cudnn") ? 1.1f : 1;
  const cudaError_t status = enqueue(handle->stream, [=] {
    convolution.compute(uses_tensor_cores, scale);
    return true;
  });
  return status == cudaSuccess ? CUDNN_STATUS_SUCCESS : CUDNN_STATUS_EXECUTION_FAILED;
}
