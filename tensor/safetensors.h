#pragma once

#include <map>
#include <string>

#include "lockstep/tensor/named_tensors.h"
#include "lockstep/tensor/stored_array.h"

// The format in which weights move to and from PyTorch. Bad files throw InputError.
namespace lockstep {

using Metadata = std::map<std::string, std::string>;

struct Safetensors {
  NamedTensors tensors;  // On the CPU, in the order of the file's data.
  Metadata metadata;
};

// Tensors share the mapped file where they can: see map_file and StoredArray::tensor.
Safetensors load_safetensors(const std::filesystem::path& path);
// From memory: parse_safetensors(Bytes::copy_of(text), "rank 0's state"). Errors name `source`.
Safetensors parse_safetensors(const Bytes& bytes, std::string_view source);
// Decodes nothing yet, for data that may exceed memory.
std::map<std::string, StoredArray> open_safetensors(const std::filesystem::path& path);

// Atomic and durable. Tensors may be on any device. The same names, values and metadata give the
// same bytes, in whatever order they come. "format": "pt" is added unless there is a "format".
void save_safetensors(const std::filesystem::path& path, const NamedTensors& tensors,
                      const Metadata& metadata = {});
// The bytes that save_safetensors would write.
std::string serialize_safetensors(const NamedTensors& tensors, const Metadata& metadata = {});

}  // namespace lockstep
