#pragma once

#include <string>

// The system's loader of shared libraries. What it loads stays.
namespace lockstep::os {

// Null if it cannot be loaded; `problem` then says why, unless it already held a reason. The
// symbols of a `global` library also serve those that are loaded after it.
void* load_library(const std::string& file, bool global, std::string& problem);
// Null if it is missing. A null library stands for the program, with all that it links.
void* find_symbol(void* library, const char* name);

}  // namespace lockstep::os
