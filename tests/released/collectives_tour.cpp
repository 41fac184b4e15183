// Every collective, accumulation, uneven inputs, the profiler and the settings. Usage: [RANKS=3]
#include <lockstep/lockstep.h>

#include <cstdio>
#include <cstdlib>

using namespace lockstep;

static void check(bool ok, const std::string& what) {
  if (!ok) throw Error("check failed: " + what);
}

static void collectives(const dist::ProcessGroup& group) {
  const int rank = group.rank(), world = group.world_size();
  const int next = (rank + 1) % world, before = (rank + world - 1) % world;
  const Tensor t = full({2}, rank + 1);
  group.all_reduce(t);
  check(t[0].item() == world * (world + 1) / 2, "all_reduce");
  const dist::Work work = group.all_reduce_async(t.fill_(rank), dist::ReduceOp::max);
  while (!work.test()) group.progress();
  work.wait();
  check(t[0].item() == world - 1, "all_reduce_async");
  group.broadcast(t.fill_(rank), world - 1);
  group.broadcast_async(t, 0).wait();
  check(t[1].item() == world - 1, "broadcast");
  group.reduce(t.fill_(rank + 1), 0, dist::ReduceOp::min);
  group.reduce_async(t.clone()).wait();
  check(t[0].item() == rank + 1, "reduce");
  const Tensor whole = empty({world, 2}, DType::i32), part = full({2}, rank, DType::i32);
  group.all_gather(whole, part);
  group.all_gather_async(whole, part).wait();
  check(whole[next][1].item<int>() == next, "all_gather");
  group.reduce_scatter(part, whole);
  group.reduce_scatter_async(part, whole).wait();
  check(part[0].item<int>() == rank * world, "reduce_scatter");
  if (world > 1) {
    const Tensor out = full({3}, rank), in = zeros({3});
    group.exchange({{next, out}}, {{before, in}});
    check(in[0].item() == before, "exchange");
    group.exchange_async({{before, out}}, {{next, in}}).wait();
    const dist::Work sent = group.send_async(out, next), got = group.recv_async(in, before);
    sent.wait(), got.wait();
    if (rank == 0) group.send(out, 1);
    if (rank == 1) group.recv(in, 0);
    check(in[0].item() == before, "send and recv");
  }
  check(group.all_gather_text("r" + std::to_string(rank))[next] == "r" + std::to_string(next),
        "text");
  group.barrier_async().wait();
  group.barrier();
  check(std::ssize(group.info().ranks) == world && !group.info().reduces_on.empty(), "info");
}

static void accumulate_and_join(const dist::ProcessGroup& group) {
  nn::Linear model(4, 1), alone(4, 1);
  dist::DistributedDataParallel ddp(model, group);
  alone.load_state_dict(model.state_dict());
  const Tensor x = randn({group.world_size(), 5, 4}), y = randn({group.world_size(), 5, 1});
  const Tensor my_x = x[group.rank()], my_y = y[group.rank()];
  {
    const auto guard = ddp.no_sync();
    ddp.backward(l1_loss(ddp(my_x.slice(0, 0, 2)), my_y.slice(0, 0, 2)), 2);
  }
  ddp.backward(l1_loss(ddp(my_x.slice(0, 2)), my_y.slice(0, 2)), 3);
  l1_loss(alone(x), y).backward();
  check(max(abs(model.weight.grad() - alone.weight.grad())).item() < 1e-6, "accumulation");
  check(nn::grad_norm(model.parameters()).item() > 0, "grad_norm");

  nn::SGD optimizer(model.parameters(), {.lr = 0.1});
  const dist::Profiler profiler(group);
  for (int step = 0; step < 2 + group.rank(); ++step) {
    optimizer.zero_grad();
    mse_loss(ddp(my_x), my_y).backward();
    optimizer.step();
  }
  ddp.join([&] { optimizer.step(); });
  ddp.check_replicas();
  const dist::Profile profile = profiler.gather();
  check(std::ssize(profile.ranks) == group.world_size() && !to_string(profile).empty(),
        "the profile");
}

int main(int argc, char** argv) {
  try {
    const int ranks = argc > 1 ? std::atoi(argv[1]) : 3;
    if (!dist::under_launcher())
      return dist::run_job({.command = {argv[0], std::to_string(ranks)}, .nproc = ranks});
    const dist::Options options{
        .backend = "tcp", .device = "cpu", .algorithm = "ring", .threads = 1, .timeout = 60};
    const dist::Settings settings = dist::read_settings(options);
    check(settings.world_size == ranks && settings.algorithm == dist::Algorithm::ring,
          "the settings");
    const auto group = dist::init_process_group(options);
    check(group.info().backend == dist::Backend::tcp && num_threads() == 1, "the options");
    collectives(group);
    accumulate_and_join(group);
    if (group.rank() == 0)
      std::printf("collectives_tour: ok over %s\n", to_string(group.info().backend));
  } catch (const std::exception& error) {
    return dist::report_error(error);
  }
}
