#pragma once

#include <functional>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/dist/process_group.h"
#include "lockstep/nn/module.h"

// Making ranks agree, and checking that they do. Every function with a group is collective.
namespace lockstep::dist::detail {

// Throws on every rank unless all have tensors of the same names and shapes.
void require_same_model(const NamedTensors& parameters, const NamedTensors& buffers,
                        const ProcessGroup& group);
void broadcast_state(const NamedTensors& state, const ProcessGroup& group);
// Throws on every rank unless the parameters have the same bits on all.
void check_replicas(const NamedTensors& parameters, const ProcessGroup& group);
// The name of the first buffer whose bits differ between ranks, if one does.
std::optional<std::string> differing_buffer(const nn::Module& model, const ProcessGroup& group);

// Throws an InputError on every rank, naming the first value on which they differ.
void require_agreement(const std::map<std::string, std::string>& values, const ProcessGroup& group);

// Throws on every rank unless all have taken so many batches from their loaders.
void require_same_batches(int64_t batches, const ProcessGroup& group);

// Runs `work` on rank 0, and throws its error on every rank.
void on_rank_zero(const ProcessGroup& group, const std::function<void()>& work);

// Of any length. No rank gets it before all have come.
std::string text_of_rank_zero(std::string own, const ProcessGroup& group);

// The CRC-32 of the elements, continued from `crc`.
uint32_t checksum(const Tensor& tensor, uint32_t crc = 0);

}  // namespace lockstep::dist::detail
