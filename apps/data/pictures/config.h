#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "apps/data/pictures/preprocessing.h"

namespace lockstep::apps::pictures {

// The config.json of a model of pictures, in timm's format.
struct Config {
  static constexpr const char* kFileName = "config.json";
  static constexpr size_t kLargestFile = size_t{16} << 20;

  std::string architecture;          // Such as resnet18.
  std::vector<std::string> classes;  // Empty if the file names none.
  Preprocessing preprocessing;
  std::string original = "{}";  // The file that this came from, whose other keys are kept.

  // Nothing unless the folder has such a file. Both throw InputError if it is damaged.
  static std::optional<Config> in_folder(const std::filesystem::path& folder);
  static Config from_json(std::string_view text, const std::string& source);
  std::string to_json() const;
};

// Whether the folder has a config.json of this kind, sound or not.
bool holds_config(const std::filesystem::path& folder);

}  // namespace lockstep::apps::pictures
