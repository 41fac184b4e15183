#include "lockstep/dist/group/group.h"

#include "lockstep/dist/backends/backends.h"
#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/decisions.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {

Group::Group(const Settings& settings) {
  if (settings.backend == Backend::mpi) require_mpi(settings);
  Connections connections = meet(settings, make_mpi_store);
  if (settings.elastic && connections.has_master_port)
    master_listener = connections.acceptor.release_first();
  form(settings, std::move(connections), 0);
}

void Group::form(const Settings& settings, Connections connections, int64_t generation) {
  info_ = {.settings = settings, .generation = generation};
  state_.emplace(settings.rank, settings.world_size);
  const std::vector<Peer>& peers = peers_ = connections.peers;
  mesh_.emplace(settings.rank, peers, connections.session, settings.backend != Backend::tcp,
                settings.timeout, *state_);
  queue_.emplace(settings, *state_, *mesh_);
  if (Tracing::is_wanted(settings)) tracing_.emplace(info_, *state_, connections);
  Monitor::Handlers handlers{{Dial::kType, std::bind_front(&Mesh::answer, &*mesh_)}};
  if (TraceReceiver* receiver = tracing_ ? tracing_->receiver() : nullptr)
    handlers[TraceDial::kType] = std::bind_front(&TraceReceiver::admit, receiver);
  if (settings.world_size > 1)
    monitor_.emplace(info_.settings, std::move(connections), *state_, *mesh_, handlers);
  at_exit_.emplace([this] {  // That is a clean exit too, and says goodbye.
    if (monitor_) monitor_->stop(/*by_exception=*/false);
    if (tracing_) tracing_->finish(/*by_exception=*/false);
  });

  // Every rank comes to the same conclusion here, so none needs telling.
  require_same_choices(peers);
  try {
    if (tracing_) tracing_->connect();
    set_up_backends(peers);
    if (tracing_) tracing_->start();
  } catch (const std::exception& error) {
    abort(error.what());
    abandon_mpi();
    throw;
  }
}

void Group::set_up_backends(const std::vector<Peer>& peers) {
  const Settings& settings = info_.settings;
  describe_layout(peers, info_);
  const double cores = cores_per_rank(peers, settings.rank);
  process_ = ProcessSettings::join(settings, peers, cores);
  threads_given_ = num_threads();

  const auto all_gather = std::bind_front(&Group::all_gather_text, this);
  const auto check = [this] {
    if (!trusts_results_.load(std::memory_order_relaxed)) state_->throw_if_failed();
  };
  device_backend_ = set_up_device({info_, all_gather, check});
  if (monitor_) monitor_->supervise(device_backend_.get());
  std::shared_ptr<DataBackend> host_backend;
  if (settings.backend == Backend::mpi) host_backend = make_mpi_backend(settings);

  const bool thread_allowed = settings.world_size > 1 &&
                              (!device_backend_ || device_backend_->allows_thread()) &&
                              (!host_backend || host_backend->allows_thread());
  info_.progress = thread_allowed ? choose_progress(info_, cores, num_threads()) : Progress::caller;
  queue_->open_for_program({info_.progress == Progress::thread, /*may_spin=*/cores >= 1,
                            /*crosses_network=*/info_.local_world_size < settings.world_size},
                           std::move(host_backend), device_backend_);
}

Group::~Group() { dissolve(); }

void Group::dissolve() {
  if (!state_) return;
  const bool by_exception = std::uncaught_exceptions() > exceptions_at_birth_;
  try {
    // Other ranks may be waiting for calls whose handles were dropped.
    if (!by_exception && queue_) queue_->wait_for_all();
  } catch (const Error&) {
    // The ranks that needed those calls report it.
  }
  if (by_exception || state_->failed()) abandon_mpi();
  queue_.reset();
  at_exit_.reset();
  if (monitor_) monitor_->stop(by_exception);
  monitor_.reset();
  mesh_.reset();  // The others must see that this rank has left before it waits for their traces.
  if (tracing_) tracing_->finish(by_exception);
  tracing_.reset();
  device_backend_.reset();
  state_.reset();
  process_.reset();
}

Queue& Group::queue() {
  LOCKSTEP_REQUIRE(queue_, "this process has left its job, so it can call no collective");
  if (before_call) before_call();
  return *queue_;
}

std::optional<Failure> Group::failure() {
  return state_ && state_->failed() ? std::optional(state_->failure()) : std::nullopt;
}

void Group::break_up(const std::string& reason) {
  if (state_) state_->fail(Failure::of_loss(Failure::kDeath, reason, -1));
}

void Group::abort(const std::string& reason) {
  const int rank = info_.settings.rank;
  Failure failure{fmt::format("rank {} failed: {}", rank, printable(reason, 8 << 10)), rank};
  if (!info_.settings.join.empty()) failure.loss = Failure::kDeath;  // The job can do without it.
  if (state_) state_->report(failure);
}

std::vector<std::string> Group::all_gather_text(const std::string& text, CallSite site) {
  constexpr int64_t kMostBytes = 64 << 20;
  // Most texts fit into the first round, beside their length.
  constexpr int64_t kFirstRoundBytes = 248;
  const int64_t ranks = info_.settings.world_size;
  uint64_t longest = 0;
  // Each rank's length, and as much of its text as there is room for.
  const auto gather = [&](size_t room) {
    const auto width = static_cast<int64_t>(sizeof(uint64_t) + room);
    const Tensor all = empty({ranks, width}, DType::u8), own = zeros({width}, DType::u8);
    (encode(uint64_t{text.size()}) + text.substr(0, room))
        .copy(static_cast<char*>(own.raw_data()), width);
    queue().run({{.count = width, .op = Op::all_gather, .dtype = DType::u8}, site, own, all});
    std::vector<std::string> texts;
    for (std::string_view rest(static_cast<const char*>(all.raw_data()), all.nbytes());
         !rest.empty(); rest.remove_prefix(room)) {
      uint64_t length = 0;
      decode_from(rest, length);
      longest = std::max(longest, length);
      texts.emplace_back(rest.substr(0, std::min<uint64_t>(length, room)));
    }
    return texts;
  };

  std::vector<std::string> texts = gather(kFirstRoundBytes);
  LOCKSTEP_REQUIRE(longest <= static_cast<uint64_t>(kMostBytes / ranks),
                   "all_gather_text: the longest text has {} bytes, but {} ranks may have {} each. "
                   "Gather tensors instead",
                   longest, ranks, kMostBytes / ranks);
  if (longest > kFirstRoundBytes) texts = gather(longest);
  return texts;
}

}  // namespace lockstep::dist::detail
