// A user's program that loads a finished run: my_predictor DIR FILE, or my_predictor DIR PROMPT.

#include <lockstep/apps/apps.h>
#include <lockstep/lockstep.h>

#include <cstdio>

using namespace lockstep;

namespace {

void classify(const std::string& folder, const std::string& file) {
  const auto run = apps::load_run(folder);
  for (const apps::Prediction& row : run->predict(file)) std::puts(row.label.c_str());
}

void write_on(const std::string& folder, const std::string& prompt) {
  const auto run = apps::load_run(folder);
  const std::string text = run->generate({.prompt = prompt, .tokens = 12, .temperature = 0});
  std::puts((prompt + text).c_str());
}

}  // namespace

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  try {
    (apps::holds_language_model(argv[1]) ? write_on : classify)(argv[1], argv[2]);
  } catch (const std::exception& error) {
    return dist::report_error(error);
  }
}
