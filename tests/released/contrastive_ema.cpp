// A CLIP-style loss over the global batch, through an all-gather with a gradient that allows
// unequal shares, and an EMA of the weights. Usage: contrastive_ema [RANKS=3] [FOLDER]
#include <lockstep/lockstep.h>

#include <cstdio>
#include <cstdlib>

using namespace lockstep;

// all_gather needs equal parts, so this sums a zero-padded copy instead.
static Tensor gather_rows(const Tensor& x, const nn::Batch& batch,
                          const dist::ProcessGroup* group) {
  if (!group) return x;
  const int64_t first = batch.first_row, end = first + batch.rows;
  const Tensor whole = zeros({batch.global_rows, x.size(1)}, DType::f32, x.device());
  whole.slice(0, first, end).copy_(x.detach());
  group->all_reduce(whole);
  return autograd::record("gather_rows", whole, {x},
                          [=](const Tensor& dy, autograd::Gradients& dx) {
                            const Tensor all = dy.clone();
                            group->all_reduce(all);
                            dx.add(0, all.slice(0, first, end));
                          });
}

static Tensor normalize(const Tensor& x) { return x / maximum(sqrt(sum(x * x, -1, true)), 1e-12); }

struct Towers : nn::Module {
  nn::Linear& image = add<nn::Linear>("image", 12, 8);
  nn::Linear& text = add<nn::Linear>("text", 6, 8);
  const Tensor scale = add_parameter("logit_scale", full({}, 2.0));
  Tensor operator()(const nn::Batch& batch, const dist::ProcessGroup* group) {
    const Tensor a = normalize(image(batch["a"])), b = normalize(text(batch["b"]));
    const Tensor all_a = gather_rows(a, batch, group), all_b = gather_rows(b, batch, group);
    const Tensor labels = arange(batch.rows) + batch.first_row;
    return (cross_entropy(exp(scale) * matmul(a, all_b.transpose(0, 1)), labels) +
            cross_entropy(exp(scale) * matmul(b, all_a.transpose(0, 1)), labels)) /
           2;
  }
};

int main(int argc, char** argv) {
  try {
    if (auto code = dist::launch(argc > 1 ? std::atoi(argv[1]) : 3, argv)) return *code;
    const auto group = dist::init_process_group({.device = "cpu"});
    const Tensor a = randn({64, 12}), b = matmul(a, randn({12, 6}));
    const auto data = std::make_shared<nn::TensorDataset>(
        std::vector<nn::TensorDataset::Field>{{"a", a}, {"b", b}});
    Towers model, alone, ema;
    dist::DistributedDataParallel ddp(model, group);
    alone.load_state_dict(model.state_dict()), ema.load_state_dict(model.state_dict());
    NamedTensors dump{{"a", a}, {"b", b}};
    for (const auto& [name, value] : model.state_dict())
      dump.set("init." + name, value.detach().clone());
    const auto make = [](Towers& m) {
      auto optimizer =
          std::make_unique<nn::AdamW>(std::vector{m.image.weight, m.text.weight},
                                      nn::AdamWOptions{.lr = 0.02, .weight_decay = 0.1});
      optimizer->add_param_group({m.image.bias, m.text.bias, m.scale},
                                 {.lr = 0.02, .weight_decay = 0});
      return optimizer;
    };
    const auto optimizer = make(model), by_itself = make(alone);
    nn::DataLoader loader(
        data, {.batch_size = 16, .shuffle = false, .shard = {group.rank(), group.world_size()}});
    nn::DataLoader whole(data, {.batch_size = 16, .shuffle = false});
    const nn::Schedule warmup = nn::warmup_schedule(5);
    for (int step = 0; step < 20; ++step) {
      for (auto* o : {optimizer.get(), by_itself.get()})
        o->zero_grad(), o->set_lr_factor(warmup(step));
      ddp(loader.next(), &group).backward();
      alone(whole.next(), nullptr).backward();
      optimizer->step(), by_itself->step();
      const NoGrad no_grad;
      const NamedTensors now = model.state_dict();
      for (const auto& [name, value] : ema.state_dict()) value.mul_(0.9).add_(0.1 * now[name]);
    }
    ddp.check_replicas();
    float off = 0;
    for (const auto& [name, value] : model.state_dict())
      off = std::max(off, max(abs(value.detach() - alone.state_dict()[name].detach())).item());
    if (group.rank() == 0) {
      std::printf("contrastive_ema: weights off one process by %.1e\n", off);
      for (const auto& [name, value] : ema.state_dict()) dump.set("final." + name, value);
      if (argc > 2) save_safetensors(std::filesystem::path(argv[2]) / "clip.safetensors", dump);
    }
    return off < 1e-4 ? 0 : 1;
  } catch (const std::exception& error) {
    return dist::report_error(error);
  }
}
