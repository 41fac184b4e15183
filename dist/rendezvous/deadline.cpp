#include "lockstep/dist/rendezvous/deadline.h"

#include <algorithm>
#include <thread>

namespace lockstep::dist::detail {

bool Patience::is_notice_due() {
  if (elapsed() < next_notice_) return false;
  next_notice_ *= 2;
  return true;
}

void Patience::back_off() {
  std::this_thread::sleep_for(std::chrono::duration<double>(pause_));
  pause_ = std::min(1.25 * pause_, kTickSeconds);
}

}  // namespace lockstep::dist::detail
