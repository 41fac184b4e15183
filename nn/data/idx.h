#pragma once

#include "lockstep/nn/data/dataset.h"

// IDX, the format of MNIST and its relatives, gzipped or not. Bad files throw InputError.
namespace lockstep::nn {

StoredArray open_idx(const std::filesystem::path& path);
// From memory. Errors name `source`.
StoredArray parse_idx(const Bytes& bytes, std::string_view source);

enum class Split : uint8_t { train, test };

// Whether the folder has that split's images: train-images-idx3-ubyte, t10k-images-idx3-ubyte.gz...
bool has_idx_split(const std::filesystem::path& folder, Split split);
// "x" is f32 [channels, height, width], with u8 pixels divided by 255; "y" is i64.
std::shared_ptr<TensorDataset> load_idx_dataset(const std::filesystem::path& folder, Split split);
// The "x" of such a dataset, from a file of images.
TensorDataset::Field idx_images(const std::filesystem::path& path);

}  // namespace lockstep::nn
