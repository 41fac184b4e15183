// A Transformer encoder on padded sentences, in exact mode: collation, a padding mask, dropout,
// evaluation, early stopping, and the same bits as one rank. Usage: text_classifier [RANKS=3]
#include <lockstep/lockstep.h>

#include <cstdio>
#include <cstdlib>

using namespace lockstep;

// The class is whether the sentence holds token 1.
struct Sentences : nn::Dataset {
  int64_t size() const override { return 200; }
  uint64_t fingerprint() const override { return 1; }
  nn::Sample get(int64_t index, Generator&) const override {
    Generator own(7, index);
    const Tensor tokens = randint(2, 20, {3 + index % 6}, own);
    if (index % 5 < 2) tokens[randperm(tokens.size(0), own)[0].item<int64_t>()].fill_(1);
    return {{"tokens", tokens}, {"y", full({1}, index % 5 < 2)}};
  }
};

static NamedTensors pad(const std::vector<nn::Sample>& samples) {
  std::vector<nn::Sample> padded = samples;
  int64_t longest = 0;
  for (const nn::Sample& s : samples) longest = std::max(longest, s["tokens"].size(0));
  for (nn::Sample& s : padded)
    s.set("tokens", cat({s["tokens"], zeros({longest - s["tokens"].size(0)}, DType::i64)}));
  return nn::stack_samples(padded);
}

struct Encoder : nn::Module {
  nn::Embedding& embed = add<nn::Embedding>("embed", 20, 16);
  nn::MultiheadAttention& attention = add<nn::MultiheadAttention>("attention", 16, 2);
  nn::LayerNorm& norm = add<nn::LayerNorm>("norm", 16);
  nn::Sequential& head = add<nn::Sequential>("head");
  Encoder() {
    head.append<nn::Linear>(16, 16), head.append<nn::GELU>(), head.append<nn::Dropout>(0.1),
        head.append<nn::Linear>(16, 1);
  }
  Tensor operator()(const Tensor& tokens) {
    const Tensor valid = ne(tokens, 0), x = embed(tokens),
                 weights = valid.to(DType::f32).unsqueeze(2);
    const auto [added, normed] = norm(attention(x, {.mask = valid.unsqueeze(1).unsqueeze(1)}), x);
    return head(sum(normed * weights, 1) / sum(weights, 1));
  }
};

// The weights' bytes, and the accuracy.
static std::pair<std::string, double> train(const dist::ProcessGroup& group) {
  manual_seed(0);
  Encoder model;
  const auto data = std::make_shared<Sentences>();
  nn::DataLoader loader(data,
                        {.batch_size = 24, .seed = 3, .workers = 2, .prefetch = 1, .collate = pad});
  nn::DataLoader in_order(data, {.batch_size = 50, .shuffle = false, .collate = pad});
  nn::AdamW optimizer(model.parameters(), {.lr = 0.01});
  int64_t begun = 0;
  dist::Trainer* running = nullptr;
  dist::Trainer trainer(model, optimizer, loader, group,
                        [&](const nn::Batch& b) {
                          return dist::Loss{
                              binary_cross_entropy_with_logits(model(b["tokens"]), b["y"]), b.rows};
                        },
                        {.micro_batch = 6,
                         .exact = true,
                         .clip = 1,
                         .seed = 2,
                         .max_non_finite = 1,
                         .check_every = 10,
                         .stop_on_signals = true,
                         .before_step = [&](std::span<const nn::Batch>) { ++begun; },
                         .on_step =
                             [&](const dist::StepReport& r) {
                               if (r.updated && r.loss < 0.005) running->request_stop();
                             }});
  running = &trainer;
  trainer.train_on(loader.next_micro_batches());
  if (trainer.train(500) || trainer.stop_signal() != 0 || begun != trainer.steps())
    throw Error("it did not stop early");
  dist::Totals totals = trainer.evaluate(in_order, [&](const nn::Batch& b) {
    return dist::Totals{{"hits", sum(eq(ge(model(b["tokens"]), 0).to(DType::f32), b["y"])).item()},
                        {"rows", b.rows}};
  });
  return {serialize_safetensors(model.state_dict()), totals["hits"] / totals["rows"]};
}

int main(int argc, char** argv) {
  try {
    if (auto code = dist::launch(argc > 1 ? std::atoi(argv[1]) : 3, argv)) return *code;
    const auto [together, accuracy] = train(dist::init_process_group());
    const auto [alone, same] = train(dist::init_process_group({.rank = 0, .world_size = 1}));
    std::printf("text_classifier: accuracy %.3f, equal bytes: %d\n", accuracy, together == alone);
    return together == alone && accuracy == same && accuracy > 0.95 ? 0 : 1;
  } catch (const std::exception& error) {
    return dist::report_error(error);
  }
}
