#pragma once

#include <filesystem>
#include <optional>

#include "apps/cli/command.h"

// What a run's folder remembers of how the run was started.
namespace lockstep::apps {

// All but those that say where the run is kept, and what to do with the one that is there.
void store_flags(const std::filesystem::path& folder, const cli::Arguments& given);

// Refuses a folder in which store_flags would replace someone else's file.
void require_no_foreign_flags(const std::filesystem::path& folder);

// For --resume without the model or the data: the stored flags, with the given ones in place of
// those of their name. It moves to the run's working directory, where its paths have their meaning.
std::optional<cli::Arguments> recall_flags(const cli::Arguments& given);

}  // namespace lockstep::apps
