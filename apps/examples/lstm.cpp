// A language model over the bytes of a text file: two LSTM layers, with dropout between them. With
// `exact`, any number of ranks gives the same bytes. Run it again with more steps to resume.
//
//   lockstep run --nproc 2 example_lstm book.txt runs/lstm
#include <lockstep/lockstep.h>

#include <cstdlib>
#include <iostream>

using namespace lockstep;

constexpr int64_t kBytes = 256, kEmbedding = 64, kWidth = 256, kContext = 64;

struct LanguageModel : nn::Module {
  nn::Embedding& embedding = add<nn::Embedding>("embedding", kBytes, kEmbedding);
  nn::LSTM& lstm =
      add<nn::LSTM>("lstm", kEmbedding, kWidth,
                    nn::RecurrentOptions{.num_layers = 2, .batch_first = true, .dropout = 0.1});
  nn::Linear& head = add<nn::Linear>("head", kWidth, kBytes);

  // From [batch, time] bytes to the logits of each one's successor. It advances `state`.
  Tensor operator()(const Tensor& bytes, nn::LSTMState& state) {
    const auto [output, next] = lstm(embedding(bytes), state);
    state = next;
    return head(output);
  }

  // Each row starts from a state of zeros, so it does not matter which rank has it.
  dist::Loss loss(const nn::Batch& batch) {
    nn::LSTMState state;
    const Tensor logits = (*this)(batch["text"].slice(1, 0, -1), state);
    return {cross_entropy(logits, batch["text"].slice(1, 1)), batch.rows * kContext};
  }
};

static std::shared_ptr<nn::Dataset> rows_of_text(const std::filesystem::path& file) {
  const Bytes text = map_file(file);
  const int64_t rows = static_cast<int64_t>(text.size()) / (kContext + 1);
  if (rows == 0) throw InputError(file.string() + " is shorter than one row of text");
  const Tensor bytes =
      from_blob(text.data(), {rows, kContext + 1}, DType::u8, Device::cpu, text.owner());
  return std::make_shared<nn::TensorDataset>(nn::TensorDataset({{"text", bytes, DType::i64}}));
}

static std::string generate(LanguageModel& model, Device device, size_t length) {
  const NoGrad no_grad;
  model.eval();
  std::string text;
  nn::LSTMState state;
  for (Tensor byte = full({1, 1}, '\n', DType::i64, device); text.size() < length;) {
    byte = softmax(model(byte, state)[0] / 0.8).multinomial(1);
    text.push_back(byte.item<char>());
  }
  return text;
}

int main(int argc, char** argv) try {
  const int64_t steps = argc > 3 ? std::atoll(argv[3]) : 2000;
  const bool exact = argc > 4;
  if (argc < 3 || steps < 1 || (exact && std::string_view(argv[4]) != "exact"))
    throw InputError("usage: example_lstm TEXT_FILE OUT_FOLDER [STEPS [exact]]");
  const std::filesystem::path out = argv[2];
  const dist::ProcessGroup group = dist::init_process_group();

  LanguageModel model;
  nn::Adam optimizer(model.parameters(), {.lr = 2e-3});
  nn::DataLoader loader(rows_of_text(argv[1]), {.batch_size = 32});
  const auto show = [&](const dist::StepReport& report) {
    if (group.rank() == 0 && (report.step <= 5 || report.step % 50 == 0))
      std::cout << "step " << report.step << " loss " << std::fixed << report.loss << std::endl;
  };
  dist::Trainer trainer(model, optimizer, loader, group,
                        [&](const nn::Batch& batch) { return model.loss(batch); },
                        {.micro_batch = exact ? 8 : 0,
                         .exact = exact,
                         .clip = 1,
                         .checkpoint = out / "checkpoint.safetensors",
                         .checkpoint_every = 500,
                         .on_step = show});
  trainer.resume();
  trainer.train(steps);
  trainer.save();
  if (group.rank() != 0) return 0;

  write_file_atomically(out / "sample.txt", generate(model, group.device(), 300));
  save_safetensors(out / "model.safetensors", model.state_dict());
  return 0;
} catch (const std::exception& error) {
  return dist::report_error(error);
}
