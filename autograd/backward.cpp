// The backward pass. It first counts how often each node is used, and then runs the ops from the
// newest to the oldest, freeing each as it goes. A leaf is ready when its last use has run, which
// is what lets its all-reduce start while the rest of the pass goes on.
#include <utility>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/kernels/detail/activity.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep {
namespace {

using detail::Node;
using detail::PassListener;

// Takes the node's gradient from this pass, as its hooks leave it.
Tensor take_gradient(Node& node) {
  Tensor gradient = std::exchange(node.incoming, {});
  for (size_t i = 0; gradient.defined() && i < node.hooks.size(); ++i) {
    Tensor replacement = node.hooks[i](gradient);
    if (!replacement.defined()) continue;
    LOCKSTEP_REQUIRE(replacement.shape() == node.shape && replacement.dtype() == DType::f32,
                     "a hook was given the gradient {} but returned {}", raw::describe(gradient),
                     raw::describe(replacement));
    gradient = std::move(replacement);
  }
  return gradient;
}

class Pass {
 public:
  Pass() {
    nodes_.reserve(16);
    leaves_.reserve(16);
  }

  // Leaves the nodes fit for another pass if this one threw.
  ~Pass() {
    for (const auto& node : nodes_) {
      node->pending_uses = 0;
      node->incoming = {};
    }
    for (PassListener* listener : listeners_) listener->pass_abandoned();
  }

  void run(const Tensor& root, const Tensor& seed) {
    // The seed enters like any other gradient, through an op that uses the root.
    Node start;
    start.inputs = {root.state().node};
    discover(start);
    const float factor = announce();
    autograd::Gradients(start).add(0, scaled(seed, root, factor));
    release_inputs(start);
    for (const auto& node : nodes_) {
      if (node->is_leaf()) break;
      run_op(*node);
      for (PassListener* listener : listeners_) listener->between_ops();
    }
    while (!listeners_.empty()) {
      PassListener* listener = listeners_.front();
      listeners_.erase(listeners_.begin());
      listener->pass_ended();
    }
  }

 private:
  static Tensor scaled(const Tensor& seed, const Tensor& root, float factor) {
    if (!seed.defined()) return full(root.shape(), factor, DType::f32, root.device());
    return factor == 1 ? seed : raw::binary<kernels::op::Mul>(seed, raw::scalar_like(seed, factor));
  }

  // Finds every node, and sorts the ops first, newest to oldest.
  void discover(const Node& start) {
    count_uses(start);
    for (size_t i = 0; i < nodes_.size(); ++i) {
      Node& node = *nodes_[i];
      LOCKSTEP_REQUIRE(
          node.is_leaf() || node.backward != nullptr,
          "backward: an earlier pass has freed the graph at {}. Run the forward pass "
          "again, add the losses and call backward once, or detach what is carried over",
          node.op);
      if (node.is_leaf()) leaves_.push_back(&node);
      count_uses(node);
    }
    std::sort(nodes_.begin(), nodes_.end(), [](const auto& a, const auto& b) {
      return std::pair(!a->is_leaf(), a->order) > std::pair(!b->is_leaf(), b->order);
    });
  }

  void count_uses(const Node& user) {
    for (const auto& input : user.inputs) {
      if (input != nullptr && input->pending_uses++ == 0) nodes_.push_back(input);
    }
  }

  float announce() {
    float factor = 1;
    for (const Node* leaf : leaves_) {
      PassListener* listener = leaf->listener;
      if (listener == nullptr || std::count(listeners_.begin(), listeners_.end(), listener) > 0)
        continue;
      listeners_.push_back(listener);
      factor *= listener->pass_began(leaves_);
    }
    return factor;
  }

  static void run_op(Node& node) {
    const autograd::Backward backward = std::exchange(node.backward, nullptr);
    if (const Tensor gradient = take_gradient(node); gradient.defined()) {
      autograd::Gradients gradients(node);
      try {
        backward(gradient, gradients);
      } catch (const InputError&) {
        throw;
      } catch (const Error& error) {
        if (typeid(error) != typeid(Error)) throw;
        fail("backward of {}: {}", node.op, error.what());
      }
    }
    release_inputs(node);
  }

  static void release_inputs(Node& user) {
    for (const auto& input : user.inputs) {
      if (input == nullptr || --input->pending_uses > 0 || !input->is_leaf()) continue;
      if (const Tensor hooked = take_gradient(*input); hooked.defined())
        add_to_grad(*input, hooked);
      if (input->listener != nullptr) input->listener->leaf_ready(*input);
    }
    user.inputs.clear();
  }

  std::vector<std::shared_ptr<Node>> nodes_;
  std::vector<Node*> leaves_;
  std::vector<PassListener*> listeners_;
};

}  // namespace

void Tensor::backward(const Tensor& seed) const {
  LOCKSTEP_REQUIRE(
      requires_grad(),
      "backward: {} was not computed from any tensor that requires a gradient, or was "
      "computed under NoGrad{}",
      raw::describe(*this),
      is_grad_enabled()
          ? ""
          : ", as backward functions are. For gradient checkpointing, use nn::recompute");
  LOCKSTEP_REQUIRE(seed.defined() ? seed.shape() == shape() : numel() == 1,
                   "backward: {} needs a seed of its own shape, but got {}. Reduce a loss to one "
                   "element with mean or sum",
                   raw::describe(*this), seed.defined() ? raw::describe(seed) : "none");
  const activity::PhaseScope phase(activity::Phase::backward);
  const NoGrad no_grad;
  Pass().run(*this, seed);
}

}  // namespace lockstep
