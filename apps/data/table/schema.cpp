#include "apps/data/table/schema.h"

#include <nlohmann/json.hpp>

#include "apps/cli/refuse.h"
#include "apps/data/table/text.h"

namespace lockstep::apps::table {
namespace {

const char* convention_name(Column::Type type, Value::Convention convention) {
  constexpr const char* kNames[2][2] = {{"point", "comma"}, {"month first", "day first"}};
  return kNames[type == Column::Type::date][convention];
}

nlohmann::json column_to_json(const Column& column) {
  nlohmann::json json;
  json["name"] = column.name;
  json["type"] = to_string(column.type);
  if (column.is_category()) {
    json["categories"] = column.categories;
    return json;
  }
  json["mean"] = column.mean;
  json["scale"] = column.scale;
  json["unit"] = column.unit;
  json["flags_missing"] = column.flags_missing;
  if (column.convention) json["written"] = convention_name(column.type, *column.convention);
  return json;
}

Column column_from_json(const nlohmann::json& json, const std::string& source) {
  Column column{json.at("name").get<std::string>()};
  const auto type = json.at("type").get<std::string>();
  if (type == to_string(Column::Type::category)) {
    column.type = Column::Type::category;
    json.at("categories").get_to(column.categories);
    return column;
  }
  if (type == to_string(Column::Type::date)) column.type = Column::Type::date;
  json.at("mean").get_to(column.mean);
  json.at("scale").get_to(column.scale);
  json.at("unit").get_to(column.unit);
  json.at("flags_missing").get_to(column.flags_missing);
  for (const auto convention : {Value::kPointOrMonthFirst, Value::kCommaOrDayFirst})
    if (json.value("written", "") == convention_name(column.type, convention))
      column.convention = convention;
  if (type != to_string(column.type) || column.scale <= 0)
    refuse("{} is damaged: column {} has a bad type or scale", source, shown(column.name));
  return column;
}

}  // namespace

const char* to_string(Column::Type type) {
  constexpr const char* kNames[] = {"number", "date", "category"};
  return kNames[static_cast<int>(type)];
}

int64_t Schema::inputs() const {
  int64_t inputs = 0;
  for (const Column& column : features) inputs += column.width();
  return inputs;
}

std::vector<std::string> Schema::feature_names() const {
  std::vector<std::string> names;
  for (const Column& column : features) names.push_back(column.name);
  return names;
}

std::string Schema::to_json() const {
  nlohmann::json json;
  json["version"] = reading.rules;
  if (!reading.encoding.empty()) json["encoding"] = reading.encoding;
  json["verbatim"] = verbatim;
  json["separator"] = std::string(1, separator);
  json["target"] = column_to_json(target);
  for (const Column& column : features) json["features"].push_back(column_to_json(column));
  return json.dump(2) + '\n';
}

Schema Schema::from_json(std::string_view text, const std::string& source) try {
  const auto json = nlohmann::json::parse(text);
  const auto version = json.at("version").get<int64_t>();
  if (version < 1 || version > Reading::kLatestRules)
    refuse("{} has format version {}, but this Lockstep reads up to version {}; use a newer one",
           source, version, Reading::kLatestRules);
  Schema schema;
  schema.reading = {json.value("encoding", ""), static_cast<int>(version)};
  json.at("verbatim").get_to(schema.verbatim);
  schema.separator = json.at("separator").get<std::string>()[0];
  schema.target = column_from_json(json.at("target"), source);
  for (const auto& column : json.at("features"))
    schema.features.push_back(column_from_json(column, source));
  return schema;
} catch (const nlohmann::json::exception& error) {
  refuse("{} is damaged: {}", source, error.what());
}

}  // namespace lockstep::apps::table
