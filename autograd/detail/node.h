#pragma once

#include <span>
#include <vector>

#include "lockstep/autograd/autograd.h"

namespace lockstep::detail {

struct RoundedCopy;

// Follows the backward passes that reach certain leaves. DistributedDataParallel is one.
class PassListener {
 public:
  virtual ~PassListener() = default;

  // Before any gradient is computed, with all leaves that the pass will reach, others' included.
  // Returns a factor for the pass's seed.
  virtual float pass_began(std::span<Node* const> leaves) = 0;
  // After the last use of one of this listener's leaves. Its has_grad is false if no op gave it
  // any.
  virtual void leaf_ready(Node& leaf) = 0;
  // After each op: a chance to move communication along.
  virtual void between_ops() {}
  virtual void pass_ended() = 0;
  // In place of pass_ended, when the pass throws.
  virtual void pass_abandoned() noexcept = 0;
};

// A tensor's place in the graph: an op's output, or a leaf such as a parameter.
struct Node {
  ~Node();
  bool is_leaf() const { return op == nullptr; }

  Shape shape;
  Device device = Device::cpu;
  DType dtype = DType::f32;  // If bf16, the op's backward may be given a bf16 gradient.
  std::vector<std::function<Tensor(const Tensor&)>> hooks;

  // An op. `inputs` is null where an input needs no gradient. The pass empties both once it is by.
  const char* op = nullptr;
  uint64_t order = 0;  // Of creation. Going down it, every use of a tensor comes before its maker.
  std::vector<std::shared_ptr<Node>> inputs;
  autograd::Backward backward;

  // Within a pass.
  int pending_uses = 0;
  Tensor incoming;  // The gradient so far. A leaf without hooks gathers it straight in `grad`.

  // A leaf.
  bool frozen = false;
  bool has_grad = false;  // If false, `grad` is only memory, which the next pass overwrites.
  Tensor grad;            // Contiguous. Whoever sets it, to a slice of a bucket, say, is obeyed.
  Tensor used;  // If defined, one f32 on the device; at zero, optimizers skip this parameter.
  std::shared_ptr<RoundedCopy> rounded;  // See fast/rounded_weights.h.
  PassListener* listener = nullptr;
  size_t listener_index = 0;  // For the listener's own use.
};

// If set, sees each op that this thread records, with the op's inputs. `recompute` sets it.
using RecordHook = std::function<void(const std::shared_ptr<Node>&, std::span<const Tensor>)>;
inline thread_local const RecordHook* record_hook = nullptr;
inline thread_local bool grad_enabled = true;

void add_to_grad(Node& leaf, const Tensor& gradient);

// The node of a tensor that requires a gradient, or null.
inline Node* node_of(const Tensor& tensor) {
  Node* node = tensor.defined() ? tensor.state().node.get() : nullptr;
  return node != nullptr && !node->frozen ? node : nullptr;
}

}  // namespace lockstep::detail
