#include "lockstep/dist/group/gradient_notice.h"

#include <mutex>
#include <set>
#include <string>

#include "lockstep/autograd/detail/node.h"
#include "lockstep/kernels/log.h"
#include "lockstep/tensor/detail/raw.h"
#include "lockstep/tensor/detail/storage.h"

namespace lockstep::dist::detail {

void note_operand(const char* op, const Tensor& tensor, const GroupInfo& info) {
  tensor.state().storage->is_one_ranks.store(false, std::memory_order_relaxed);
  const lockstep::detail::Node* node = lockstep::detail::node_of(tensor);
  if (node == nullptr || !is_grad_enabled()) return;
  // Broadcasting a parameter loses nothing, and nor does summing a loss after its backward pass.
  const std::string name = op;
  if (node->is_leaf() ? name == "broadcast" : node->backward == nullptr) return;
  const bool is_message = name == "send" || name == "recv" || name == "exchange";
  if (info.settings.rank != 0 && !is_message) return;

  static std::mutex mutex;
  static std::set<std::string> told;
  if (const std::lock_guard lock(mutex); !told.insert(name).second) return;
  log_notice(fmt::format(
      "{} was given {}, which requires a gradient, but no gradient flows back through a plain "
      "collective. Use dist::all_gather_rows if one should, and else detach the tensor",
      name, raw::describe(tensor)));
}

}  // namespace lockstep::dist::detail
