#include "lockstep/dist/ddp/replicas.h"

#include <zlib.h>

#include <algorithm>
#include <optional>

#include "lockstep/dist/os/exit_report.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/wire/gather.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::dist::detail {
namespace {

using Entries = std::vector<std::string>;

struct Disagreement {
  size_t position;
  std::vector<Entries> values;  // Each rank's one entry there.

  // All but the holders of a value that is more common than any other.
  std::vector<int> odd_ranks() const {
    std::vector<ptrdiff_t> holders;
    for (const Entries& value : values)
      holders.push_back(std::count(values.begin(), values.end(), value));
    const ptrdiff_t most = *std::max_element(holders.begin(), holders.end());
    const bool is_tied = std::count(holders.begin(), holders.end(), most) > most;
    std::vector<int> odd;
    for (int rank = 0; rank < std::ssize(holders); ++rank) {
      if (is_tied || holders[rank] < most) odd.push_back(rank);
    }
    return odd;
  }

  // All ranks are about to throw, and the first to exit is no more at fault than the rest.
  void blame_odd_ranks() const {
    const std::vector<int> odd = odd_ranks();
    note_peer_failure(odd.size() < values.size() ? name_ranks(odd) : "");
  }
};

std::optional<Disagreement> first_disagreement(const Entries& own, const ProcessGroup& group) {
  const std::vector<Entries> all = gather_values(group, own);
  size_t longest = 0;
  for (const Entries& entries : all) longest = std::max(longest, entries.size());
  for (size_t position = 0; position < longest; ++position) {
    std::vector<Entries> values;
    for (const Entries& entries : all)
      values.push_back({position < entries.size() ? entries[position] : "nothing"});
    if (std::count(values.begin(), values.end(), values[0]) < group.world_size())
      return Disagreement{position, values};
  }
  return std::nullopt;
}

std::optional<Disagreement> first_differing(const NamedTensors& tensors,
                                            const ProcessGroup& group) {
  if (group.world_size() == 1 || tensors.size() == 0) return std::nullopt;
  Entries sums;
  for (const auto& [name, value] : tensors) {
    sums.push_back(fmt::format("checksum {:08x}", checksum(value)));
  }
  return first_disagreement(sums, group);
}

const std::string& name_at(const NamedTensors& tensors, size_t position) {
  return (tensors.begin() + static_cast<ptrdiff_t>(position))->first;
}

}  // namespace

void require_same_model(const NamedTensors& parameters, const NamedTensors& buffers,
                        const ProcessGroup& group) {
  if (group.world_size() == 1) return;
  Entries layout;
  for (const auto& [name, value] : parameters) {
    layout.push_back(fmt::format("parameter '{}' {}{}", name, raw::describe(value),
                                 value.requires_grad() ? "" : ", frozen"));
  }
  for (const auto& [name, value] : buffers) {
    layout.push_back(fmt::format("buffer '{}' {}", name, raw::describe(value)));
  }
  if (const auto found = first_disagreement(layout, group)) {
    found->blame_odd_ranks();
    fail(
        "the ranks built different models. The first tensor that differs:\n{}\n"
        "Every rank must add the same parameters in the same order.",
        rank_table(found->values));
  }
}

void broadcast_state(const NamedTensors& state, const ProcessGroup& group) {
  if (group.world_size() == 1) return;
  for (const auto& [name, value] : state) {
    const Tensor packed = raw::contiguous(raw::alias(value));
    group.broadcast(packed);
    if (!value.is_contiguous()) raw::copy(value, packed);
  }
}

void check_replicas(const NamedTensors& parameters, const ProcessGroup& group) {
  const auto found = first_differing(parameters, group);
  if (!found) return;

  found->blame_odd_ranks();
  const std::vector<int> odd = found->odd_ranks();
  fail(
      "the replicas have drifted apart: '{}' differs {} {}:\n{}\n"
      "Something wrote to it on some ranks only, or memory is failing. "
      "Resume from the last checkpoint, which was checked when it was saved.",
      name_at(parameters, found->position), std::ssize(odd) < group.world_size() ? "on" : "between",
      name_ranks(odd), rank_table(found->values));
}

std::optional<std::string> differing_buffer(const nn::Module& model, const ProcessGroup& group) {
  const NamedTensors buffers = model.named_buffers();
  const auto found = first_differing(buffers, group);
  if (!found) return std::nullopt;
  return name_at(buffers, found->position);
}

void require_same_batches(int64_t batches, const ProcessGroup& group) {
  if (group.world_size() == 1) return;
  if (const auto found = first_disagreement({fmt::format("batch {}", batches)}, group)) {
    found->blame_odd_ranks();
    fail(
        "the ranks' loaders are at different places, so their shares do not make up one batch:\n"
        "{}\nCall next() and seek() on all ranks alike, or on a loader of its own.",
        rank_table(found->values));
  }
}

void require_agreement(const std::map<std::string, std::string>& values,
                       const ProcessGroup& group) {
  if (group.world_size() == 1) return;
  Entries entries;
  for (const auto& [name, value] : values) entries.push_back(fmt::format("{}: {}", name, value));
  if (const auto found = first_disagreement(entries, group)) {
    fail<InputError>(
        "the ranks were set up for different runs:\n{}\n"
        "Give every rank the same settings and the same data.",
        rank_table(found->values));
  }
}

void on_rank_zero(const ProcessGroup& group, const std::function<void()>& work) {
  if (group.world_size() == 1) return work();
  struct Result {
    uint8_t failed = 0, is_bad_input = 0;
    std::string error;
    auto fields() { return std::tie(failed, is_bad_input, error); }
  } result;
  try {
    if (group.rank() == 0) work();
  } catch (const std::exception& error) {
    result = {true, dynamic_cast<const InputError*>(&error) != nullptr, error.what()};
  }
  result = gather_values(group, result).front();
  if (result.failed && group.rank() != 0) note_peer_failure("rank 0");
  if (result.is_bad_input) throw InputError(result.error);
  if (result.failed) throw Error("rank 0: " + result.error);
}

std::string text_of_rank_zero(std::string own, const ProcessGroup& group) {
  if (group.world_size() == 1) return own;
  own.resize(gather_values(group, uint64_t{own.size()}).front());
  if (!own.empty()) group.broadcast(from_blob(own.data(), {std::ssize(own)}, DType::u8));
  return own;
}

uint32_t checksum(const Tensor& tensor, uint32_t crc) {
  if (tensor.numel() == 0) return crc;
  const Tensor host = raw::contiguous(raw::to(tensor, Device::cpu));
  return static_cast<uint32_t>(
      crc32_z(crc, static_cast<const Bytef*>(host.raw_data()), host.nbytes()));
}

}  // namespace lockstep::dist::detail
