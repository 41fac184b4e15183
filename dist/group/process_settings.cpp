#include "lockstep/dist/group/process_settings.h"

#include <algorithm>
#include <mutex>

#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/device.h"
#include "lockstep/kernels/log.h"
#include "lockstep/nn/dropout.h"

namespace lockstep::dist::detail {

std::shared_ptr<const ProcessSettings> ProcessSettings::join(const Settings& settings,
                                                             const std::vector<Peer>& peers,
                                                             double cores) {
  static std::mutex mutex;
  static std::weak_ptr<const ProcessSettings> standing;
  const std::lock_guard lock(mutex);
  if (auto first = standing.lock()) {
    for (const Peer& peer : peers) {
      LOCKSTEP_REQUIRE(
          peer.cpu_variant == peers[0].cpu_variant,
          "this group's ranks use the {} and the {} CPU code, which round differently, "
          "and an earlier group has fixed this process's. Set LOCKSTEP_ISA on all",
          peers[0].cpu_variant, peer.cpu_variant);
    }
    if (settings.threads.value_or(num_threads()) != num_threads()) {
      log_notice(
          fmt::format("this group asks for {} threads, but the process keeps the {} that it "
                      "has, since an earlier group lives. Call set_num_threads to change that",
                      *settings.threads, num_threads()));
    }
    return first;
  }
  agree_on_cpu_variant(peers, settings.rank);
  nn::detail::set_dropout_stream(settings.rank);
  set_num_threads(settings.threads.value_or(std::max(1, static_cast<int>(cores))));
  auto made = std::make_shared<const ProcessSettings>();
  standing = made;
  return made;
}

}  // namespace lockstep::dist::detail
