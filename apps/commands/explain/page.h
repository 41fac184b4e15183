#pragma once

#include <string_view>

#include "apps/commands/explain/inputs.h"

namespace lockstep::apps::explain {

// The whole page, with its styles, scripts and data inside it.
std::string render_page(const Run& run);

// The files of page/, which embed.cmake puts together at build time. The data goes between them.
extern const std::string_view kPageBeforeData, kPageAfterData;

}  // namespace lockstep::apps::explain
