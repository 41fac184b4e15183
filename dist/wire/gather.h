#pragma once

#include "lockstep/dist/types.h"
#include "lockstep/dist/wire/wire.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {

// Collective. Every rank's value, by rank. `group` is anything that has all_gather_text.
template <class T>
std::vector<T> gather_values(const auto& group, const T& own, CallSite site = CallSite::here()) {
  std::vector<T> values;
  for (const std::string& bytes : group.all_gather_text(encode(own), site)) {
    std::optional<T> value = decode<T>(bytes);
    LOCKSTEP_REQUIRE(value,
                     "rank {} is gathering something else. Every rank must call the same "
                     "collectives in the same order.",
                     values.size());
    values.push_back(std::move(*value));
  }
  return values;
}

}  // namespace lockstep::dist::detail
