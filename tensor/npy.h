#pragma once

#include "lockstep/tensor/stored_array.h"

// NumPy's format for one array, in either byte order and memory order. Bad files throw InputError.
namespace lockstep {

Tensor load_npy(const std::filesystem::path& path);
// Decodes nothing yet, for data that may exceed memory.
StoredArray open_npy(const std::filesystem::path& path);
// From memory. Errors name `source`.
StoredArray parse_npy(const Bytes& bytes, std::string_view source);

// Atomic and durable. NumPy has no bf16, so that is saved as f32.
void save_npy(const std::filesystem::path& path, const Tensor& tensor);

}  // namespace lockstep
