#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/variables.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {

void read_elasticity(Settings& settings) {
  const auto pick = [&](const char* name, const char* variable) {
    auto value = SettingValue::variable(variable);
    if (value) settings.entries.push_back({name, value->text, value->source});
    return value;
  };
  if (const auto elastic = pick("elastic", "LOCKSTEP_ELASTIC"))
    settings.elastic = elastic->integer(0, 1) == 1;
  if (auto join = pick("join", "LOCKSTEP_JOIN")) {
    join->text = unwrapped(join->text);
    if (!join->text.starts_with("tcp://") || !parse_init_method(join->text))
      join->refuse("tcp://HOST:PORT, as the job prints it");
    if (settings.token.empty())
      fail<InputError>("--join needs the job's token. Set LOCKSTEP_TOKEN to it");
    settings.join = join->text;
    settings.elastic = true;
    // It is alone until its Trainer joins. Each of a launcher's processes does so by itself.
    settings.rank = 0;
    settings.world_size = 1;
    if (const auto local = static_cast<size_t>(settings.local_rank.value_or(0));
        local < settings.devices.size())
      settings.devices = {settings.devices[local]};
  }
  if (const auto least = pick("min_ranks", "LOCKSTEP_MIN_RANKS")) {
    settings.min_ranks = least->integer(1, kMostRanks);
    if (!settings.elastic) fail<InputError>("--min-ranks is for elastic jobs. Add --elastic");
  }
  if (settings.elastic && settings.backend == Backend::mpi) {
    fail<InputError>(
        "an elastic job cannot use the mpi back end, since MPI ends with its first lost rank. "
        "Choose another --backend");
  }
}

}  // namespace lockstep::dist::detail
