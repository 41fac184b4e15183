#pragma once

#include "lockstep/tensor/safetensors.h"
#include "tests/support/expect.h"
#include "tests/support/files.h"

// A tiny random GPT-2 that Transformers saved. make_fixture.py made it.
namespace lockstep::test {

inline std::filesystem::path tiny_gpt() { return fixture("gpt/model"); }
inline std::filesystem::path gpt_text() { return fixture("gpt/text.txt"); }

// What Transformers makes of it.
inline Safetensors gpt_answers() { return load_safetensors(fixture("gpt/expected.safetensors")); }

// A copy to damage.
struct GptCopy : TempDir {
  GptCopy() { std::filesystem::copy(tiny_gpt(), path()); }

  void replace(std::string_view file, std::string_view from, std::string_view to) const {
    std::string text = read_file(*this / file);
    write_file(*this / file, text.replace(text.find(from), from.size(), to));
  }
};

}  // namespace lockstep::test
