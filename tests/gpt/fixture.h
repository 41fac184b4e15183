#pragma once

#include "apps/models/language/folder.h"
#include "lockstep/tensor/safetensors.h"
#include "tests/support/expect.h"
#include "tests/support/files.h"

// Tiny random models that Transformers saved. make_fixture.py and make_llama_fixture.py made them.
namespace lockstep::test {

inline std::filesystem::path tiny_gpt() { return fixture("gpt/model"); }
inline std::filesystem::path gpt_text() { return fixture("gpt/text.txt"); }

// What Transformers makes of it.
inline Safetensors gpt_answers() { return load_safetensors(fixture("gpt/expected.safetensors")); }

inline std::filesystem::path tiny_llama(const std::string& name) {
  return fixture("llama/" + name);
}
inline Safetensors llama_answers() { return load_safetensors(tiny_llama("expected.safetensors")); }

inline std::unique_ptr<apps::LanguageModel> open_model(const std::filesystem::path& folder) {
  return apps::open_language_model(apps::read_language_settings(folder));
}

// With InputError, which is what makes the exit code 2.
inline testing::AssertionResult is_refused(const std::filesystem::path& folder, Phrases phrases) {
  try {
    open_model(folder);
  } catch (const InputError& error) {
    return contains(error.what(), phrases);
  }
  return testing::AssertionFailure() << "it loaded";
}

// The logits at each position of the text of `length` tokens that make_llama_fixture.py uses.
inline Tensor far_logits(const std::filesystem::path& folder, int64_t length) {
  const NoGrad no_grad;
  std::vector<int64_t> tokens;
  for (int64_t position = 0; position < length; ++position)
    tokens.push_back(position * position % 397);
  return (*open_model(folder))(tensor(tokens).unsqueeze(0))[0];
}

// A copy to damage.
struct GptCopy : TempDir {
  explicit GptCopy(const std::filesystem::path& source = tiny_gpt()) {
    std::filesystem::copy(source, path());
  }

  void replace(std::string_view file, std::string_view from, std::string_view to) const {
    std::string text = read_file(*this / file);
    write_file(*this / file, text.replace(text.find(from), from.size(), to));
  }
};

}  // namespace lockstep::test
