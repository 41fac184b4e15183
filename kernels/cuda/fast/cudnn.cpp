// Convolution in cuDNN's backend API. The engine is the first suitable one that the heuristic
// lists, never the winner of a timing, so on one card and library version the bits follow from the
// shape.
#include <cudnn.h>

#include <algorithm>
#include <array>
#include <map>
#include <memory>
#include <vector>

#include "lockstep/kernels/cuda/fast/kernels.h"
#include "lockstep/kernels/cuda/gate.h"
#include "lockstep/kernels/cuda/kernels.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os/shared_library.h"

namespace lockstep::kernels::cuda {
namespace dnn {
namespace {

struct Api {
  SharedLibrary library{"cuDNN", fmt::format("libcudnn.so.{}", CUDNN_MAJOR)};
  LOCKSTEP_IMPORT(cudnnGetErrorString);
  LOCKSTEP_IMPORT(cudnnCreate);
  LOCKSTEP_IMPORT(cudnnSetStream);
  LOCKSTEP_IMPORT(cudnnBackendCreateDescriptor);
  LOCKSTEP_IMPORT(cudnnBackendDestroyDescriptor);
  LOCKSTEP_IMPORT(cudnnBackendSetAttribute);
  LOCKSTEP_IMPORT(cudnnBackendGetAttribute);
  LOCKSTEP_IMPORT(cudnnBackendFinalize);
  LOCKSTEP_IMPORT(cudnnBackendExecute);
};

const Api& api() {
  static const Api loaded;
  return loaded;
}

struct Refusal : Error {
  using Error::Error;
};

void check_status(cudnnStatus_t status, const char* call) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  // From CUDNN_STATUS_BAD_PARAM up to the failures to allocate: these follow from the shape alone,
  // so all ranks meet them alike. Passing over any other would let one rank take another engine.
  const bool is_refusal = static_cast<int>(status) >= 2000 && static_cast<int>(status) < 4003;
  const std::string message = fmt::format("{} failed: {}", call, api().cudnnGetErrorString(status));
  is_refusal ? throw Refusal(message) : throw Error(message);
}

#define LOCKSTEP_CUDNN(function, ...) check_status(api().function(__VA_ARGS__), #function)

cudnnHandle_t handle_for(const Context& context) {
  static cudnnHandle_t handle = [&] {
    cudnnHandle_t made = nullptr;
    LOCKSTEP_CUDNN(cudnnCreate, &made);
    LOCKSTEP_CUDNN(cudnnSetStream, made, static_cast<cudaStream_t>(context.stream));
    return made;
  }();
  return handle;
}

// ---- Descriptors: everything in this API is one, with attributes that are typed arrays.

using Descriptor = std::shared_ptr<void>;
using Name = cudnnBackendAttributeName_t;
constexpr cudnnBackendAttributeType_t kDescriptor = CUDNN_TYPE_BACKEND_DESCRIPTOR;

struct Attribute {
  Name name;
  cudnnBackendAttributeType_t type;
  const void* values;
  int64_t count = 1;
};

Descriptor make_empty(cudnnBackendDescriptorType_t type) {
  cudnnBackendDescriptor_t descriptor = nullptr;
  LOCKSTEP_CUDNN(cudnnBackendCreateDescriptor, type, &descriptor);
  return {descriptor, api().cudnnBackendDestroyDescriptor};
}

Descriptor make(cudnnBackendDescriptorType_t type, std::initializer_list<Attribute> attributes) {
  Descriptor descriptor = make_empty(type);
  for (const Attribute& a : attributes)
    LOCKSTEP_CUDNN(cudnnBackendSetAttribute, descriptor.get(), a.name, a.type, a.count, a.values);
  LOCKSTEP_CUDNN(cudnnBackendFinalize, descriptor.get());
  return descriptor;
}

// Returns how many values there are.
int64_t get(const Descriptor& from, Name name, cudnnBackendAttributeType_t type, int64_t most,
            void* values) {
  int64_t count = 0;
  LOCKSTEP_CUDNN(cudnnBackendGetAttribute, from.get(), name, type, most, &count, values);
  return count;
}

// cuDNN fills descriptors that the caller has made.
std::vector<Descriptor> get_descriptors(const Descriptor& from, Name name,
                                        cudnnBackendDescriptorType_t type, int64_t most) {
  std::vector<Descriptor> descriptors(most);
  std::vector<void*> raw(most);
  for (int64_t i = 0; i < most; ++i) raw[i] = (descriptors[i] = make_empty(type)).get();
  if (most > 0) descriptors.resize(std::min(most, get(from, name, kDescriptor, most, raw.data())));
  return descriptors;
}

// ---- A graph of one convolution

constexpr int64_t kTensorIds[] = {1, 2, 3};  // The input, the weight and the output.

Descriptor make_tensor(const std::array<int64_t, 4>& size, DType dtype, int64_t id) {
  const cudnnDataType_t type = dtype == DType::bf16 ? CUDNN_DATA_BFLOAT16 : CUDNN_DATA_FLOAT;
  const int64_t alignment = 16;
  const int64_t strides[] = {size[1] * size[2] * size[3], size[2] * size[3], size[3], 1};
  return make(CUDNN_BACKEND_TENSOR_DESCRIPTOR,
              {{CUDNN_ATTR_TENSOR_DATA_TYPE, CUDNN_TYPE_DATA_TYPE, &type},
               {CUDNN_ATTR_TENSOR_DIMENSIONS, CUDNN_TYPE_INT64, size.data(), 4},
               {CUDNN_ATTR_TENSOR_STRIDES, CUDNN_TYPE_INT64, strides, 4},
               {CUDNN_ATTR_TENSOR_UNIQUE_ID, CUDNN_TYPE_INT64, &id},
               {CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, CUDNN_TYPE_INT64, &alignment}});
}

// Groups are not named: they follow from the channels of the input and the weight.
Descriptor make_window(const Axis& y, const Axis& x) {
  const cudnnDataType_t sums = CUDNN_DATA_FLOAT;
  const cudnnConvolutionMode_t mode = CUDNN_CROSS_CORRELATION;
  const int64_t axes = 2, strides[] = {y.stride, x.stride}, paddings[] = {y.padding, x.padding};
  const int64_t dilations[] = {y.dilation, x.dilation};
  return make(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR,
              {{CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_TYPE_DATA_TYPE, &sums},
               {CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_TYPE_CONVOLUTION_MODE, &mode},
               {CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, CUDNN_TYPE_INT64, &axes},
               {CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, CUDNN_TYPE_INT64, strides, axes},
               {CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, CUDNN_TYPE_INT64, paddings, axes},
               {CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, CUDNN_TYPE_INT64, paddings, axes},
               {CUDNN_ATTR_CONVOLUTION_DILATIONS, CUDNN_TYPE_INT64, dilations, axes}});
}

struct PassNames {
  cudnnBackendDescriptorType_t operation;
  Name input, weight, output, window, alpha, beta;
};

#define LOCKSTEP_PASS_NAMES(operation, prefix, input, weight, output) \
  {CUDNN_BACKEND_OPERATION_CONVOLUTION_##operation##_DESCRIPTOR,      \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##prefix##_##input,               \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##prefix##_##weight,              \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##prefix##_##output,              \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##prefix##_CONV_DESC,             \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##prefix##_ALPHA,                 \
   CUDNN_ATTR_OPERATION_CONVOLUTION_##prefix##_BETA}

// In the order of ConvPass::Kind.
constexpr PassNames kPassNames[] = {LOCKSTEP_PASS_NAMES(FORWARD, FORWARD, X, W, Y),
                                    LOCKSTEP_PASS_NAMES(BACKWARD_DATA, BWD_DATA, DX, W, DY),
                                    LOCKSTEP_PASS_NAMES(BACKWARD_FILTER, BWD_FILTER, X, DW, DY)};

// A descriptor, last, after all that it refers to.
using Chain = std::vector<Descriptor>;

Chain make_graph(const ConvPass& pass, cudnnHandle_t handle) {
  const Conv& c = pass.conv;
  Chain parts;
  const auto keep = [&](Descriptor part) { return parts.emplace_back(std::move(part)).get(); };
  const void* input =
      keep(make_tensor({c.batch, c.in_channels, c.y.in, c.x.in}, pass.dtype, kTensorIds[0]));
  const void* weight =
      keep(make_tensor({c.out_channels, c.in_channels / c.groups, c.y.kernel, c.x.kernel},
                       pass.dtype, kTensorIds[1]));
  const void* output =
      keep(make_tensor({c.batch, c.out_channels, c.y.out, c.x.out}, pass.dtype, kTensorIds[2]));
  const void* window = keep(make_window(c.y, c.x));
  const PassNames& names = kPassNames[pass.kind];
  const float one = 1, zero = 0;
  const void* operation = keep(make(names.operation, {{names.input, kDescriptor, &input},
                                                      {names.weight, kDescriptor, &weight},
                                                      {names.output, kDescriptor, &output},
                                                      {names.window, kDescriptor, &window},
                                                      {names.alpha, CUDNN_TYPE_FLOAT, &one},
                                                      {names.beta, CUDNN_TYPE_FLOAT, &zero}}));
  keep(make(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR,
            {{CUDNN_ATTR_OPERATIONGRAPH_OPS, kDescriptor, &operation},
             {CUDNN_ATTR_OPERATIONGRAPH_HANDLE, CUDNN_TYPE_HANDLE, &handle}}));
  return parts;
}

// ---- Choosing an engine

std::vector<Descriptor> list_configurations(const void* graph, cudnnBackendHeurMode_t mode) try {
  const Descriptor heuristic = make(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR,
                                    {{CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, kDescriptor, &graph},
                                     {CUDNN_ATTR_ENGINEHEUR_MODE, CUDNN_TYPE_HEUR_MODE, &mode}});
  const int64_t count = get(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS, kDescriptor, 0, nullptr);
  return get_descriptors(heuristic, CUDNN_ATTR_ENGINEHEUR_RESULTS,
                         CUDNN_BACKEND_ENGINECFG_DESCRIPTOR, count);
} catch (const Refusal&) {
  return {};
}

bool suits(const Descriptor& configuration, bool allows_tensor_cores) {
  const Descriptor engine = get_descriptors(configuration, CUDNN_ATTR_ENGINECFG_ENGINE,
                                            CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1)
                                .at(0);
  std::vector<cudnnBackendNumericalNote_t> notes(CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  std::vector<cudnnBackendBehaviorNote_t> habits(CUDNN_BEHAVIOR_NOTE_TYPE_COUNT);
  notes.resize(get(engine, CUDNN_ATTR_ENGINE_NUMERICAL_NOTE, CUDNN_TYPE_NUMERICAL_NOTE,
                   std::ssize(notes), notes.data()));
  habits.resize(get(engine, CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE, CUDNN_TYPE_BEHAVIOR_NOTE,
                    std::ssize(habits), habits.data()));
  const auto has = [&](auto note) { return std::count(notes.begin(), notes.end(), note) > 0; };
  // TF32 has no switch of its own: it is what tensor cores do with f32. Transforms spread one NaN
  // or huge pixel beyond its windows. Compiling at run time would need NVRTC as well.
  return !has(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC) &&
         !has(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) &&
         !has(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION) &&
         (allows_tensor_cores || !has(CUDNN_NUMERICAL_NOTE_TENSOR_CORE)) &&
         !has(CUDNN_NUMERICAL_NOTE_FFT) && !has(CUDNN_NUMERICAL_NOTE_WINOGRAD) &&
         std::count(habits.begin(), habits.end(), CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION) == 0;
}

// Null if the engine does not suit, declines after all, or needs too much memory. The
// workspace's size is fixed, since it rules engines out, and so sways the bits.
Descriptor try_plan(const Context& context, const Descriptor& candidate, bool allows_tensor_cores,
                    cudnnHandle_t handle) try {
  if (!suits(candidate, allows_tensor_cores)) return nullptr;
  const void* configuration = candidate.get();
  Descriptor plan = make(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR,
                         {{CUDNN_ATTR_EXECUTION_PLAN_HANDLE, CUDNN_TYPE_HANDLE, &handle},
                          {CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, kDescriptor, &configuration}});
  int64_t bytes = 0;
  get(plan, CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE, CUDNN_TYPE_INT64, 1, &bytes);
  return static_cast<size_t>(bytes) <= context.workspace_bytes ? plan : nullptr;
} catch (const Refusal&) {
  return nullptr;
}

// Empty if cuDNN does not take the shape, or no engine suits.
Chain find_plan(const Context& context, const ConvPass& pass, bool allows_tensor_cores,
                cudnnHandle_t handle) try {
  Chain chain = make_graph(pass, handle);
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    for (const Descriptor& configuration : list_configurations(chain.back().get(), mode)) {
      if (const Descriptor plan = try_plan(context, configuration, allows_tensor_cores, handle)) {
        chain.insert(chain.end(), {configuration, plan});
        return chain;
      }
    }
  }
  return {};
} catch (const Refusal&) {
  return {};
}

// Under the workspace's lock.
const Chain& plan_for(const Context& context, const ConvPass& pass) {
  constexpr size_t kMostPlans = 4096;  // Shapes may change for ever.
  static auto& plans = *new std::map<std::vector<int64_t>, Chain>;
  enter();
  const Conv& c = pass.conv;
  const bool allows_tensor_cores = pass.dtype == DType::bf16 || tf32_allowed();
  std::vector<int64_t> key{c.batch,
                           c.in_channels,
                           c.out_channels,
                           c.groups,
                           pass.kind,
                           allows_tensor_cores,
                           static_cast<int64_t>(pass.dtype)};
  for (const Axis& axis : {c.y, c.x})
    key.insert(key.end(), {axis.in, axis.kernel, axis.stride, axis.padding, axis.dilation});
  if (const auto found = plans.find(key); found != plans.end()) return found->second;
  if (plans.size() == kMostPlans) plans.clear();
  return plans.emplace(key, find_plan(context, pass, allows_tensor_cores, handle_for(context)))
      .first->second;
}

bool has_plan(const Context& context, const ConvPass& pass) {
  const auto lock = lock_workspace();
  return !plan_for(context, pass).empty();
}

void execute(const Context& context, const ConvPass& pass, void* x, void* weight, void* y) {
  const auto lock = lock_workspace();
  const Chain& plan = plan_for(context, pass);
  LOCKSTEP_REQUIRE(!plan.empty(), "conv2d: TF32 was switched between forward and backward");
  void* const pointers[] = {x, weight, y};
  const Descriptor pack =
      make(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR,
           {{CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, CUDNN_TYPE_INT64, kTensorIds, 3},
            {CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, CUDNN_TYPE_VOID_PTR, pointers, 3},
            {CUDNN_ATTR_VARIANT_PACK_WORKSPACE, CUDNN_TYPE_VOID_PTR, &context.workspace}});
  LOCKSTEP_CUDNN(cudnnBackendExecute, handle_for(context), plan.back().get(), pack.get());
}

}  // namespace
}  // namespace dnn

void add_fast_conv(FastTable& table) {
  table.has_conv = dnn::has_plan;
  table.conv = dnn::execute;
}

}  // namespace lockstep::kernels::cuda
