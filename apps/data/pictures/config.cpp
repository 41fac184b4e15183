#include "apps/data/pictures/config.h"

#include <nlohmann/json.hpp>

#include "apps/cli/refuse.h"
#include "apps/data/table/text.h"
#include "lockstep/tensor/file.h"

namespace lockstep::apps::pictures {
namespace {

using Json = nlohmann::ordered_json;

Json parse_config(std::string_view text) {
  constexpr int kDeepest = 32;  // Writing it out again recurses.
  if (text.size() > Config::kLargestFile) refuse("it is over {} MiB", Config::kLargestFile >> 20);
  Json object = Json::parse(text, [&](int depth, Json::parse_event_t, Json&) {
    if (depth > kDeepest) refuse("it nests more than {} deep", kDeepest);
    return true;
  });
  if (!object.is_object()) refuse("expected a JSON object, but found {}", object.type_name());
  return object;
}

// Whether the setting is `other`, and not the usual one.
bool is_other_choice(const Json& settings, const char* key, const char* usual, const char* other) {
  const std::string value = settings.value(key, usual);
  if (value != usual && value != other)
    refuse("{} is {}, but Lockstep supports {} and {}", key, table::shown(value), usual, other);
  return value == other;
}

std::array<float, 3> per_channel(const Json& settings, const char* key,
                                 std::array<float, 3> usual) {
  if (!settings.contains(key)) return usual;
  const auto values = settings[key].get<std::vector<double>>();
  if (values.size() != 3) refuse("{} has {} numbers, but pictures have 3", key, values.size());
  for (size_t i = 0; i < 3; ++i) {
    if (std::abs(values[i]) > 1e6) refuse("{} holds {}, which is out of range", key, values[i]);
    usual[i] = static_cast<float>(values[i]);
  }
  return usual;
}

Preprocessing preprocessing_in(const Json& settings) {
  Preprocessing how;
  if (settings.contains("input_size")) {
    const Json& size = settings["input_size"];
    if (!size.is_array() || size.size() != 3 || size[0] != 3 || size[1] != size[2] ||
        !size[1].is_number_integer()) {
      refuse("input_size is {:.80}, but must be [3, N, N]", size.dump(-1, ' ', true));
    }
    how.size = size[1].get<int64_t>();
  }
  how.crop_share = settings.value("crop_pct", how.crop_share);
  how.squashes = is_other_choice(settings, "crop_mode", "center", "squash");
  if (is_other_choice(settings, "interpolation", "bilinear", "bicubic"))
    how.filter = Filter::bicubic;
  how.mean = per_channel(settings, "mean", how.mean);
  how.deviation = per_channel(settings, "std", how.deviation);
  how.check();
  return how;
}

// With a float's few digits, not those of the double that it widens to.
Json short_numbers(const std::array<float, 3>& values) {
  return Json::parse(fmt::format("[{}, {}, {}]", values[0], values[1], values[2]));
}

}  // namespace

bool holds_config(const std::filesystem::path& folder) {
  std::error_code absent;
  if (!std::filesystem::is_regular_file(folder / Config::kFileName, absent)) return false;
  const Bytes file = map_file(folder / Config::kFileName);
  if (file.view().find("\"architecture\"") == std::string_view::npos) return false;
  // That key marks a folder of Transformers'.
  return file.size() > Config::kLargestFile ||
         !nlohmann::json::parse(file.view(), nullptr, false).contains("model_type");
}

std::optional<Config> Config::in_folder(const std::filesystem::path& folder) {
  if (folder.empty() || !holds_config(folder)) return std::nullopt;
  return from_json(map_file(folder / kFileName).view(), (folder / kFileName).string());
}

Config Config::from_json(std::string_view text, const std::string& source) {
  try {
    const Json object = parse_config(text);
    // Older folders have the settings at the top.
    return {object.at("architecture").get<std::string>(),
            object.value("label_names", std::vector<std::string>()),
            preprocessing_in(object.contains("pretrained_cfg") ? object["pretrained_cfg"] : object),
            std::string(text)};
  } catch (const Json::exception& error) {
    const std::string_view message = error.what();  // "[json.exception.KIND] what happened"
    refuse("{}: {}", source, message.substr(message.find(' ') + 1, 300));
  } catch (const InputError& error) {
    refuse("{}: {}", source, error.what());
  }
}

std::string Config::to_json() const {
  Json object = parse_config(original);
  if (object.value("label_names", std::vector<std::string>()) != classes)
    object.erase("label_descriptions");
  object["architecture"] = architecture;
  object["num_classes"] = classes.size();
  object["label_names"] = classes;
  Json& settings = object["pretrained_cfg"];
  // These were measured with the earlier weights.
  for (const char* key : {"test_input_size", "test_crop_pct", "pool_size"}) {
    if (settings.is_object()) settings.erase(key);
  }
  settings["input_size"] = {3, preprocessing.size, preprocessing.size};
  settings["interpolation"] = preprocessing.filter == Filter::bilinear ? "bilinear" : "bicubic";
  settings["crop_pct"] = preprocessing.crop_share;
  settings["crop_mode"] = preprocessing.squashes ? "squash" : "center";
  settings["mean"] = short_numbers(preprocessing.mean);
  settings["std"] = short_numbers(preprocessing.deviation);
  settings["num_classes"] = classes.size();
  return object.dump(2) + "\n";
}

}  // namespace lockstep::apps::pictures
