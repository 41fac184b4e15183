#pragma once

#include <nlohmann/json.hpp>

#include "apps/commands/explain/inputs.h"

namespace lockstep::apps::explain {

// The answer to a question such as "ranks=8,gbit=1", as one line of JSON.
std::string answer_what_if(const Run& run, const std::string& question);

// What the page's panel predicts from, or {"refusal": why it cannot}.
nlohmann::json what_if_data(const Run& run);

}  // namespace lockstep::apps::explain
