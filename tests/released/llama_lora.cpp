// A Llama (RMSNorm, RoPE, grouped-query attention, SwiGLU) under Transformers' names, fine-tuned
// with LoRA on q_proj and v_proj. Usage: llama_lora [RANKS=3] [FOLDER] [SmolLM2-135M's
// model.safetensors] With the last, it reads FOLDER/ids.npy.
#include <lockstep/lockstep.h>

#include <cmath>
#include <cstdio>
#include <cstdlib>

using namespace lockstep;

struct Config {
  int64_t vocab, width, hidden, layers, heads, kv_heads;
  double theta;
};

struct RMSNorm : nn::Layer {
  explicit RMSNorm(int64_t width) : weight(add_parameter("weight", ones({width}))) {}
  Tensor operator()(const Tensor& x) override {
    return x * pow(mean(x * x, -1, true) + 1e-5, -0.5) * weight;
  }
  const Tensor weight;
};

struct LoRALinear : nn::Linear {
  LoRALinear(int64_t in, int64_t out)
      : nn::Linear(in, out, false),
        a(add_parameter("lora_A", randn({4, in}) / std::sqrt(double(in)))),
        b(add_parameter("lora_B", zeros({out, 4}))) {}
  Tensor operator()(const Tensor& x) override {
    return linear(x, weight) + 2 * linear(linear(x, a), b);
  }
  const Tensor a, b;
};

struct Block : nn::Module {
  explicit Block(const Config& config) : c(config) {}
  const Config c;
  const int64_t depth = c.width / c.heads;
  RMSNorm& norm1 = add<RMSNorm>("input_layernorm", c.width);
  LoRALinear& q = add<LoRALinear>("self_attn.q_proj", c.width, c.width);
  nn::Linear& k = add<nn::Linear>("self_attn.k_proj", c.width, c.kv_heads* depth, false);
  LoRALinear& v = add<LoRALinear>("self_attn.v_proj", c.width, c.kv_heads* depth);
  nn::Linear& o = add<nn::Linear>("self_attn.o_proj", c.width, c.width, false);
  RMSNorm& norm2 = add<RMSNorm>("post_attention_layernorm", c.width);
  nn::Linear& gate = add<nn::Linear>("mlp.gate_proj", c.width, c.hidden, false);
  nn::Linear& up = add<nn::Linear>("mlp.up_proj", c.width, c.hidden, false);
  nn::Linear& down = add<nn::Linear>("mlp.down_proj", c.hidden, c.width, false);

  Tensor operator()(Tensor x, const Tensor& cosine, const Tensor& sine) {
    const int64_t rows = x.size(0), time = x.size(1);
    const auto heads = [&](const Tensor& t) {
      return t.reshape({rows, time, -1, depth}).transpose(1, 2);
    };
    const auto rope = [&](const Tensor& t) {
      const std::vector<Tensor> halves = t.chunk(2, -1);
      return t * cosine + cat({-halves[1], halves[0]}, -1) * sine;
    };
    const auto repeat = [&](const Tensor& t) {
      return t.unsqueeze(2).expand({-1, -1, c.heads / c.kv_heads, -1, -1}).flatten(1, 2);
    };
    Tensor h = norm1(x);
    h = scaled_dot_product_attention(rope(heads(q(h))), repeat(rope(heads(k(h)))),
                                     repeat(heads(v(h))), {.causal = true});
    x = x + o(h.transpose(1, 2).flatten(2));
    h = norm2(x);
    const Tensor g = gate(h);
    return x + down(g * sigmoid(g) * up(h));
  }
};

struct Llama : nn::Module {
  explicit Llama(const Config& config) : c(config) {
    for (int64_t i = 0; i < c.layers; ++i)
      blocks.push_back(&add<Block>("model.layers." + std::to_string(i), c));
  }
  const Config c;
  nn::Embedding& embed = add<nn::Embedding>("model.embed_tokens", c.vocab, c.width);
  RMSNorm& norm = add<RMSNorm>("model.norm", c.width);
  std::vector<Block*> blocks;

  Tensor operator()(const Tensor& ids) {
    const int64_t half = c.width / c.heads / 2;
    const Tensor rates = exp(arange(half, DType::f32, ids.device()) * (-std::log(c.theta) / half));
    const Tensor angles =
        arange(ids.size(1), DType::f32, ids.device()).unsqueeze(1) * cat({rates, rates});
    const Tensor cosine = cos(angles), sine = sin(angles);
    Tensor x = embed(ids);
    for (Block* block : blocks) x = (*block)(x, cosine, sine);
    return linear(norm(x), embed.weight);
  }
};

int main(int argc, char** argv) {
  try {
    if (auto code = dist::launch(argc > 1 ? std::atoi(argv[1]) : 3, argv)) return *code;
    const auto group = dist::init_process_group();
    const bool real = argc > 3;
    const std::filesystem::path folder = argc > 2 ? argv[2] : "";
    Llama model(real ? Config{49152, 576, 1536, 30, 9, 3, 100000}
                     : Config{64, 48, 96, 2, 6, 2, 10000});
    if (real)
      model.load_state_dict(load_safetensors(argv[3]).tensors, /*strict=*/false);
    else
      model.embed.weight.detach().mul_(0.1);
    const Tensor ids = real ? load_npy(folder / "ids.npy") : randint(0, 64, {4, 17});

    NamedTensors dump{{"ids", ids}};
    std::vector<Tensor> adapters;
    for (const auto& [name, value] : model.named_parameters()) {
      const bool adapter = name.find("lora_") != std::string::npos;
      value.requires_grad_(adapter);
      if (adapter) adapters.push_back(value);
      if (adapter || !real) dump.set("init." + name, value.detach().clone());
    }
    {
      const NoGrad no_grad;
      dump.set("logits", model(ids.slice(0, 0, 1)));
    }
    const Tensor frozen = model.blocks[0]->q.weight.clone();

    nn::DataLoader loader(std::make_shared<nn::TensorDataset>(std::vector<nn::TensorDataset::Field>{
                              {"x", ids.slice(1, 0, -1)}, {"y", ids.slice(1, 1)}}),
                          {.batch_size = 4, .shuffle = false});
    const int64_t steps = real ? 4 : 20;
    nn::AdamW optimizer(adapters, {.lr = real ? 1e-3 : 1e-2});
    std::vector<float> losses;
    dist::Trainer trainer(
        model, optimizer, loader, group,
        [&](const nn::Batch& b) {
          return dist::Loss{cross_entropy(model(b["x"]), b["y"]), b["y"].numel()};
        },
        {.clip = 1,
         .schedule = nn::cosine_schedule(steps, 2, 0.1),
         .checkpoint = real ? folder / "lora_checkpoint.safetensors" : "",
         .on_step = [&](const dist::StepReport& r) { losses.push_back(r.loss); }});
    trainer.train(steps);
    if (real) trainer.save();
    trainer.check_replicas();
    if (group.rank() == 0) {
      std::printf("llama_lora: loss %.4f to %.4f, peak %zu MiB\n", losses.front(), losses.back(),
                  memory_stats(group.device()).peak_tensor_bytes >> 20);
      for (const auto& [name, value] : model.named_parameters())
        if (value.requires_grad()) dump.set("final." + name, value);
      dump.set("losses", tensor(losses));
      if (argc > 2)
        save_safetensors(folder / (real ? "smol.safetensors" : "llama.safetensors"), dump);
    }
    const bool still = max(abs(model.blocks[0]->q.weight.to(Device::cpu) - frozen)).item() == 0;
    return still && losses.back() < losses.front() ? 0 : 1;
  } catch (const std::exception& error) {
    return dist::report_error(error);
  }
}
