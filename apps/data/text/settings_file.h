#pragma once

#include <filesystem>
#include <functional>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <vector>

#include "lockstep/tensor/file.h"

// The JSON files of a Hugging Face folder. Whatever is wrong with one throws InputError.
namespace lockstep::apps {

// In memory, so that the file may be replaced afterwards. At most 64 MiB.
Bytes settings_bytes(const std::filesystem::path& file);
// These pass the file's contents to `read`, and name the file in whatever goes wrong.
void read_settings_file(const std::filesystem::path& file,
                        const std::function<void(std::string_view)>& read);
void read_settings_object(const std::filesystem::path& file,
                          const std::function<void(const nlohmann::json&)>& read);
// As a file holds it. Refuses nesting so deep that copying it could overflow the stack.
Bytes settings_text(const nlohmann::json& object, int indent = 2);

// Null if there is none.
const nlohmann::json& setting(const nlohmann::json& object, const char* key);
std::string show_setting(const nlohmann::json& value);
// The setting is absent or null, which means its default, or is one of `supported`.
void require_setting(const nlohmann::json& object, const char* key,
                     const std::vector<nlohmann::json>& supported);
int64_t whole_setting(const nlohmann::json& object, const char* key, int64_t fallback);
double positive_setting(const nlohmann::json& object, const char* key, double fallback);
bool switch_setting(const nlohmann::json& object, const char* key, bool fallback = false);

// The library's message, without its "[json.exception.KIND]".
std::string_view json_complaint(const nlohmann::json::exception& error);

}  // namespace lockstep::apps
