// Recording the graph, and gathering gradients on its nodes.
#include <atomic>
#include <utility>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep {
namespace {

using detail::grad_enabled;

std::atomic<uint64_t> ops_recorded{0};

std::shared_ptr<detail::Node> node_for(const Tensor& tensor) {
  auto node = std::make_shared<detail::Node>();
  node->shape = tensor.shape();
  node->device = tensor.device();
  node->dtype = tensor.dtype();
  return node;
}

// A leaf's gradient goes straight to its final place, unless a hook must see it first.
bool gathers_in_grad(const detail::Node& node) { return node.is_leaf() && node.hooks.empty(); }

bool is_writable(const Tensor& tensor) {
  return tensor.is_contiguous() && raw::is_sole_owner(tensor);
}

[[gnu::noinline]] void make_f32(Tensor& gradient) { gradient = raw::to(gradient, DType::f32); }

Tensor& widen(Tensor& gradient) {
  if (gradient.defined() && gradient.dtype() != DType::f32) make_f32(gradient);
  return gradient;
}

}  // namespace

NoGrad::NoGrad() : outer_(std::exchange(grad_enabled, false)) {}
NoGrad::~NoGrad() { grad_enabled = outer_; }
bool is_grad_enabled() { return grad_enabled; }

// Left to the shared pointers, a long chain would be freed by recursion, and overflow the stack.
detail::Node::~Node() {
  std::vector<std::shared_ptr<Node>> dying = std::move(inputs);
  backward = nullptr;
  while (!dying.empty()) {
    const std::shared_ptr<Node> node = std::move(dying.back());
    dying.pop_back();
    if (node.use_count() != 1) continue;
    for (auto& input : node->inputs) dying.push_back(std::move(input));
    node->inputs.clear();
  }
}

void detail::add_to_grad(Node& leaf, const Tensor& gradient) {
  if (leaf.has_grad) {
    raw::binary_in_place<kernels::op::Add>(leaf.grad, gradient);
  } else if (leaf.grad.defined()) {
    raw::copy(leaf.grad, gradient);
  } else {
    leaf.grad = is_writable(gradient) ? gradient : raw::clone(gradient);
  }
  leaf.has_grad = true;
}

bool Tensor::requires_grad() const { return state().node != nullptr && !state().node->frozen; }

Tensor Tensor::requires_grad_(bool wanted) const {
  std::shared_ptr<detail::Node>& node = state().node;
  if (node == nullptr) {
    if (!wanted) return *this;
    raw::require_dtype("requires_grad_", "tensor", *this, DType::f32);
    node = node_for(*this);
  }
  LOCKSTEP_REQUIRE(node->is_leaf() || wanted,
                   "requires_grad_: this tensor is the result of {}. Use detach to leave the graph",
                   node->op);
  node->frozen = !wanted;
  if (!wanted) node->has_grad = false;
  return *this;
}

Tensor Tensor::grad() const {
  const detail::Node* node = state().node.get();
  return node != nullptr && node->has_grad ? node->grad : Tensor();
}

void Tensor::zero_grad() const {
  if (state().node != nullptr) state().node->has_grad = false;
}

Tensor Tensor::detach() const { return raw::alias(*this); }

void Tensor::register_hook(std::function<Tensor(const Tensor&)> hook) const {
  LOCKSTEP_REQUIRE(requires_grad(),
                   "register_hook: {} requires no gradient, so the hook would never run",
                   raw::describe(*this));
  state().node->hooks.push_back(std::move(hook));
}

namespace autograd {

// An alias, so that an op which saves its own output does not keep itself alive.
Saved::Saved(const Tensor& tensor) {
  if (!tensor.defined() || !grad_enabled) return;
  tensor_ = raw::alias(tensor);
  version_ = raw::version(tensor);
}

const Tensor& Saved::operator*() const {
  LOCKSTEP_REQUIRE(
      !tensor_.defined() || raw::version(tensor_) == version_,
      "a tensor that the backward pass needs ({}) was written in place after the forward "
      "pass, perhaps by an optimizer step. Run backward first, or write to a clone",
      raw::describe(tensor_));
  return tensor_;
}

bool Gradients::wanted(int input) const {
  LOCKSTEP_REQUIRE(input >= 0 && static_cast<size_t>(input) < node_.inputs.size(),
                   "there is no input {}: the op was recorded with {}", input, node_.inputs.size());
  return node_.inputs[input] != nullptr;
}

void Gradients::add(int input, Tensor gradient) {
  if (!wanted(input)) return;
  detail::Node& node = *node_.inputs[input];
  LOCKSTEP_REQUIRE(
      is_floating(gradient.dtype()) && gradient.device() == node.device &&
          raw::broadcast_shape("gradient", gradient.shape(), node.shape) == gradient.shape(),
      "input {} is {}{} on {}, but its gradient is {} on {}", input, to_string(node.dtype),
      to_string(node.shape), to_string(node.device), raw::describe(gradient),
      to_string(gradient.device()));
  gradient = raw::sum_to(gradient, node.shape);
  if (gathers_in_grad(node)) return add_to_grad(node, widen(gradient));
  Tensor& sum = node.incoming;
  // Only a bf16 tensor's one gradient stays bf16: sums and hooks get f32.
  if (node.dtype == DType::f32 || sum.defined() || !node.hooks.empty()) {
    for (Tensor* term : {&sum, &gradient}) widen(*term);
  }
  if (!sum.defined() || !is_writable(sum)) std::swap(sum, gradient);
  if (!gradient.defined()) return;
  if (is_writable(sum)) return raw::binary_in_place<kernels::op::Add>(sum, gradient);
  sum = raw::binary<kernels::op::Add>(sum, gradient);
}

Gradients::Target Gradients::target(int input) {
  if (!wanted(input)) return {};
  detail::Node& node = *node_.inputs[input];
  const bool is_final = gathers_in_grad(node);
  Tensor& sum = is_final ? node.grad : node.incoming;
  const bool accumulate = is_final ? std::exchange(node.has_grad, true) : sum.defined();
  if (!widen(sum).defined()) {
    sum = empty(node.shape, DType::f32, node.device);
  } else if (!is_final && !is_writable(sum)) {
    sum = raw::clone(sum);
  }
  raw::mark_written(sum);
  // A kernel that gets one tensor as two inputs may write their gradients in either order.
  const bool is_repeated =
      std::count(node_.inputs.begin(), node_.inputs.end(), node_.inputs[input]) > 1;
  if (is_repeated && !accumulate) raw::fill(sum, 0);
  return {sum.data<float>(), accumulate || is_repeated};
}

bool is_recorded(std::span<const Tensor> inputs) {
  return grad_enabled && std::any_of(inputs.begin(), inputs.end(), detail::node_of);
}

Tensor record(const char* name, Tensor output, std::span<const Tensor> inputs, Backward backward) {
  if (!is_recorded(inputs)) return output;
  if (output.dtype() != DType::bf16) raw::require_dtype(name, "output", output, DType::f32);
  auto node = node_for(output);
  node->op = name;
  node->order = ops_recorded.fetch_add(1, std::memory_order_relaxed);
  node->backward = std::move(backward);
  node->inputs.reserve(inputs.size());
  for (const Tensor& input : inputs) {
    node->inputs.push_back(detail::node_of(input) != nullptr ? input.state().node : nullptr);
  }
  if (detail::record_hook != nullptr) (*detail::record_hook)(node, inputs);
  // Another handle may be an input's, or one that the closure holds.
  if (output.handle_count() > 1) output = raw::alias(output);
  output.state().node = std::move(node);
  return output;
}

}  // namespace autograd
}  // namespace lockstep
