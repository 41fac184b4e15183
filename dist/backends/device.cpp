// Chooses each rank's device, and how GPU tensors travel. Every rank makes an offer; all see all
// offers and decide alike, so they also fail alike. No context is created before the choice.
#include <algorithm>
#include <cstdlib>
#include <map>

#include "lockstep/dist/backends/backends.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/kernels/detail/gpu_runtime.h"
#include "lockstep/kernels/gpu.h"
#include "lockstep/kernels/log.h"

namespace lockstep::dist::detail {
namespace {

struct GpuOffer {
  uint8_t insists = 0;  // This rank was told to use a GPU.
  std::string problem;  // Why it has none.
  int32_t index = 0;
  std::string uuid, nccl_version, nccl_problem;
  std::string nccl_host;  // NCCL takes ranks with different NCCL_HOSTIDs for different machines.
  auto fields() {
    return std::tie(insists, problem, index, uuid, nccl_version, nccl_problem, nccl_host);
  }
};

constexpr const char* kCpuWasAsked = "the CPU was asked for";

std::vector<int> usable_cards() {
  std::vector<int> indices;
  for (const gpu::Card& card : gpu::survey().cards) {
    if (card.problem.empty()) indices.push_back(card.index);
  }
  return indices;
}

// Local ranks take the cards in turn. That is also right where each process is shown only its own.
const gpu::Card& card_for_rank(const GroupInfo& info) {
  const gpu::Survey& found = gpu::survey();
  if (!found.problem.empty()) fail("{}", found.problem);
  const auto local_rank = static_cast<size_t>(info.ranks[info.settings.rank].local_rank);
  const std::vector<int>& listed = info.settings.devices;
  int index = 0;
  if (!listed.empty()) {
    LOCKSTEP_REQUIRE(local_rank < listed.size(),
                     "--devices lists {} for {} ranks on this machine: name one GPU for each rank, "
                     "and repeat a number to share that GPU",
                     listed.size(), info.local_world_size);
    index = listed[local_rank];
  } else {
    const std::vector<int> usable = usable_cards();
    index = gpu::selected().value_or(usable[local_rank % usable.size()]);
  }
  gpu::select(index);
  return found.cards[index];
}

GpuOffer make_offer(const GroupInfo& info) {
  const Settings& settings = info.settings;
  const bool wants_nccl = settings.backend == Backend::nccl;
  if (settings.device == Device::cpu) {
    if (wants_nccl) fail<InputError>("the nccl back end needs GPUs, but {}", kCpuWasAsked);
    return {.problem = kCpuWasAsked};
  }
  GpuOffer offer;
  offer.insists = settings.device == Device::cuda || wants_nccl || !settings.devices.empty();
  try {
    const gpu::Card& card = card_for_rank(info);
    offer.index = card.index;
    offer.uuid = card.uuid;
    if (!wants_nccl && card.name.find(" MIG ") != std::string::npos) {
      offer.nccl_problem = "the GPU is a MIG slice, which NCCL does not support";
      return offer;
    }
  } catch (const Error& error) {
    offer.problem = error.what();
    return offer;
  }
  if (wants_nccl || (settings.backend == Backend::automatic && settings.world_size > 1)) {
    const gpu::Library nccl = gpu::nccl();
    offer.nccl_version = nccl.version;
    offer.nccl_problem = nccl.problem;
    if (const char* host = std::getenv("NCCL_HOSTID")) offer.nccl_host = host;
  }
  return offer;
}

// The first rank's text in that field, naming the rank unless all have the same. Empty if none has.
std::string first_complaint(const std::vector<GpuOffer>& offers, std::string GpuOffer::* field) {
  for (size_t rank = 0; rank < offers.size(); ++rank) {
    const std::string& text = offers[rank].*field;
    if (text.empty()) continue;
    const auto agrees = [&](const GpuOffer& other) { return other.*field == text; };
    return std::all_of(offers.begin(), offers.end(), agrees)
               ? text
               : fmt::format("on rank {}, {}", rank, text);
  }
  return {};
}

std::string first_shared_card(const std::vector<GpuOffer>& offers) {
  std::map<std::string, size_t> first_user;
  for (size_t rank = 0; rank < offers.size(); ++rank) {
    const auto [entry, is_new] =
        first_user.emplace(offers[rank].uuid + offers[rank].nccl_host, rank);
    if (!is_new) {
      return fmt::format("rank {} and rank {} share GPU {}, and NCCL needs a GPU for each rank",
                         entry->second, rank, offers[rank].index);
    }
  }
  return {};
}

std::string why_not_nccl(const std::vector<GpuOffer>& offers) {
  if (std::string shared = first_shared_card(offers); !shared.empty()) return shared;
  if (std::string missing = first_complaint(offers, &GpuOffer::nccl_problem); !missing.empty()) {
    return missing;
  }
  for (size_t rank = 1; rank < offers.size(); ++rank) {
    if (offers[rank].nccl_version != offers[0].nccl_version) {
      return fmt::format("rank 0 has NCCL {} but rank {} has NCCL {}", offers[0].nccl_version, rank,
                         offers[rank].nccl_version);
    }
  }
  return {};
}

void tell_once(const GroupInfo& info, const std::string& message) {
  if (info.settings.rank == 0) log_notice(message);
}

void settle_on_cpu(GroupInfo& info, const std::vector<GpuOffer>& offers, const std::string& why) {
  if (std::any_of(offers.begin(), offers.end(), std::mem_fn(&GpuOffer::insists))) {
    fail<InputError>("a GPU was asked for, but {}", why);
  }
  info.device = Device::cpu;
  info.device_reason = why;
  for (RankInfo& rank : info.ranks) rank.device = "cpu";
  // A machine with no driver surprises nobody by using its CPU.
  if (info.settings.device != Device::cpu && !gpu::survey().driver_version.empty()) {
    tell_once(info, "using the CPU: " + why);
  }
}

void settle_on_gpu(GroupInfo& info, const std::vector<GpuOffer>& offers) {
  kernels::gpu_runtime();  // If the card is full or busy, this is the place to learn it.
  info.device = Device::cuda;
  info.device_reason = offers[info.settings.rank].insists ? "a GPU was asked for"
                                                          : "every rank has a GPU that works";
  for (size_t rank = 0; rank < offers.size(); ++rank) {
    info.ranks[rank].device = fmt::format("cuda:{}", offers[rank].index);
  }
  if (const size_t cards = usable_cards().size();
      offers.size() == 1 && cards > 1 && info.settings.devices.empty()) {
    log_notice(fmt::format(
        "using 1 of {0} GPUs: the world size counts processes, and each takes one GPU. To use them "
        "all, pass --nproc {0}, or start the program with `lockstep run --nproc-per-node gpu`",
        cards));
  }
}

std::unique_ptr<DataBackend> choose_backend(const SetupContext& context,
                                            const std::vector<GpuOffer>& offers) {
  GroupInfo& info = context.info;
  const Backend asked = info.settings.backend;
  if (offers.size() == 1 && asked != Backend::nccl) {
    info.reduces_on = "the GPU, with no other rank to add";
    return make_lone_gpu_backend();
  }
  if (asked == Backend::automatic || asked == Backend::nccl) {
    std::string obstacle = why_not_nccl(offers);
    if (!obstacle.empty() && asked == Backend::nccl)
      fail<InputError>("the nccl back end was asked for, but {}", obstacle);
    if (auto nccl = obstacle.empty() ? make_nccl_backend(context, obstacle) : nullptr) {
      info.backend = Backend::nccl;
      info.backend_reason =
          asked == Backend::nccl ? "it was asked for" : "each rank has its own GPU";
      info.reduces_on = "the GPU, through NCCL " + offers[0].nccl_version;
      return nccl;
    }
    LOCKSTEP_REQUIRE(asked != Backend::nccl, "{}", obstacle);
    info.backend_reason = obstacle;
    tell_once(info, "reducing through the host: " + obstacle);
  }
  if (asked == Backend::mpi) info.reduces_on = "the CPU, through Lockstep's own transports";
  info.reduces_on += ", on copies in pinned host memory";
  return make_staged_backend();
}

}  // namespace

std::unique_ptr<DataBackend> set_up_device(const SetupContext& context) {
  const std::vector<GpuOffer> offers = gather_values(context, make_offer(context.info));
  if (const std::string why = first_complaint(offers, &GpuOffer::problem); !why.empty()) {
    settle_on_cpu(context.info, offers, why);
    return nullptr;
  }
  settle_on_gpu(context.info, offers);
  return choose_backend(context, offers);
}

}  // namespace lockstep::dist::detail
