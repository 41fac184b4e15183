// For check_transformers.py and check_llama.py: saves the tokens of a text, or their logits.

#include <cstdio>

#include "apps/models/language/folder.h"
#include "lockstep/tensor/npy.h"

int main(int argc, char** argv) {
  using namespace lockstep;
  if (argc != 5) {
    std::fputs("usage: gpt_probe tokens|logits FOLDER TEXT_FILE OUT.npy\n", stderr);
    return 2;
  }
  const NoGrad no_grad;
  const apps::LanguageSettings settings = apps::read_language_settings(argv[2]);
  Tensor result = tensor(settings.require_tokenizer().encode(map_file(argv[3]).view()));
  if (std::string_view(argv[1]) == "logits") {
    result = (*apps::open_language_model(settings))(result.to(DType::i64).unsqueeze(0))[0];
  }
  save_npy(argv[4], result);
}
