#include "lockstep/dist/transport/call.h"

#include <fmt/format.h>

namespace lockstep::dist::detail {

const char* to_string(Op op) {
  constexpr const char* kNames[] = {"nothing",    "all_reduce",     "broadcast", "reduce",
                                    "all_gather", "reduce_scatter", "barrier",   "exchange"};
  return kNames[static_cast<int>(op)];
}

std::string describe(const Signature& signature) {
  // It may have come off the wire.
  if (signature.op > Op::exchange || signature.dtype > DType::u8 ||
      signature.reduction > ReduceOp::max || signature.device > Device::cuda) {
    return "something unreadable";
  }
  std::string text = signature.op == Op::exchange ? "message" : to_string(signature.op);
  if (signature.op == Op::none || signature.op == Op::barrier) return text;
  constexpr const char* kReductions[] = {"", "(mean)", "(min)", "(max)"};
  text += fmt::format("{} {}[{}]", kReductions[static_cast<int>(signature.reduction)],
                      to_string(signature.dtype), signature.count);
  if (signature.op == Op::broadcast) text += fmt::format(" from rank {}", signature.root);
  if (signature.op == Op::reduce) text += fmt::format(" to rank {}", signature.root);
  return signature.device == Device::cuda ? text + " on cuda" : text;
}

std::string describe(CallSite site) {
  const std::string_view path = site.file;
  if (path.empty()) return "";
  return fmt::format("{}:{}", path.substr(path.find_last_of("/\\") + 1), site.line);
}

}  // namespace lockstep::dist::detail
