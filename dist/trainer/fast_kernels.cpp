#include "lockstep/dist/trainer/fast_kernels.h"

#include <algorithm>

#include "lockstep/autograd/fast/check.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {

std::string agree_on_fast_kernels(const NamedTensors& parameters, const ProcessGroup& group,
                                  const TrainerOptions& options) {
  using fast::Kernel;
  if (group.device() != Device::cuda) return {};
  // A check loads the kernel's library, so one that may never be needed waits for its first use.
  std::vector<Kernel> needed;
  if (options.activations == DType::bf16) {
    needed = {Kernel::product, Kernel::activation, Kernel::layer_norm, Kernel::cross_entropy,
              Kernel::attention};
  } else if (options.exact) {
    needed = {Kernel::product};
  }
  const auto holds_filters = [](const auto& entry) { return entry.second.dim() > 2; };
  if (std::any_of(parameters.begin(), parameters.end(), holds_filters))
    needed.push_back(Kernel::conv);

  std::string choice = fmt::format("{} activations", to_string(options.activations));
  for (const Kernel kernel : needed) {
    const std::vector<std::string> problems = gather_values(group, fast::problem_with(kernel));
    const auto first = std::find_if(problems.begin(), problems.end(),
                                    [](const std::string& problem) { return !problem.empty(); });
    choice += fmt::format(", {} {}", first == problems.end() ? "fast" : "plain",
                          fast::kKernelNames[static_cast<size_t>(kernel)]);
    if (first == problems.end()) continue;
    const std::string notice =
        fast::turn_off(kernel, fmt::format("on rank {}, {}", first - problems.begin(), *first));
    if (group.rank() == 0 && !notice.empty()) log_notice(notice);
  }
  return options.exact ? choice : "";
}

}  // namespace lockstep::dist::detail
