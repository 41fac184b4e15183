#include "lockstep/dist/launcher/worker.h"

#include <sys/wait.h>

namespace lockstep::dist::launcher {
namespace {

constexpr size_t kLastLines = 10;
constexpr size_t kLastLineWidth = 500;
constexpr size_t kLongestTestimony = 1 << 20;
// More than a pipe holds, but bounded: a rank's orphan may go on writing for ever.
constexpr int kReadsAfterExit = 64;

Fd open_rank_log(const std::filesystem::path& folder, int rank) {
  std::error_code error;
  std::filesystem::create_directories(folder, error);
  const auto path = folder / fmt::format("rank{}.log", rank);
  Fd log(open(path.c_str(), O_WRONLY | O_CREAT | O_APPEND | O_CLOEXEC, 0666));
  if (!log) {
    fail<InputError>("cannot write {}: {}. Choose another --log-dir.", path.string(),
                     error ? error.message() : "it cannot be opened for appending");
  }
  return log;
}

// A copy that the next child inherits.
Fd inheritable_copy(int descriptor) {
  Fd copy(dup(descriptor));
  LOCKSTEP_REQUIRE(copy, "the launcher has too many open files. Raise `ulimit -n`.");
  return copy;
}

}  // namespace

Worker::Worker(const Job& job, int local_rank, Console& console)
    : job_(job), console_(console), local_rank_(local_rank) {
  ending_.rank = global_rank(job, local_rank);
  if (job.tag_output) tag_ = fmt::format("[rank {}] ", ending_.rank);
  if (!job.log_dir.empty()) log_ = open_rank_log(job.log_dir, ending_.rank);
}

// The rank's end; empty if it writes straight to our stream. Untagged, only standard error is read,
// for its last lines, and not even that on a terminal, where the rank may draw a progress bar.
Fd Worker::open_relay(Source source) {
  const bool direct = source == kOut || (source == kErr && isatty(STDERR_FILENO) != 0);
  if (direct && !job_.tag_output && !log_) return Fd();
  Pipe pipe = source == kChannel ? open_channel() : open_pipe();
  sources_[source] = std::move(pipe.reader);
  return std::move(pipe.writer);
}

void Worker::start(Children& children, const std::string& program, Environment environment,
                   int listener) {
  // Outside the terminal's foreground group, reading from it would fail.
  const bool reads_input = local_rank_ == 0 && isatty(STDIN_FILENO) == 0;
  const Fd in = reads_input ? Fd() : Fd(open("/dev/null", O_RDONLY | O_CLOEXEC));
  const Fd out = open_relay(kOut);
  const Fd err = open_relay(kErr);
  const Fd channel = inheritable_copy(open_relay(kChannel).get());
  environment[kChannelVariable] = channel_address(channel.get());
  const Fd socket = listener < 0 ? Fd() : inheritable_copy(listener);
  if (socket) environment["LOCKSTEP_LISTEN_FD"] = std::to_string(socket.get());

  ending_.pid =
      children.spawn(program, job_.command, environment, {in.get(), out.get(), err.get()});
  running_ = true;
}

void Worker::add_watches(std::vector<pollfd>& watches) const {
  for (int source = console_.full() ? kChannel : kOut; source < kSources; ++source) {
    if (sources_[source]) watches.push_back({sources_[source].get(), POLLIN, 0});
  }
}

void Worker::receive(int descriptor) {
  for (int source = 0; source < kSources; ++source) {
    if (sources_[source].get() == descriptor) read_some(source);
  }
}

bool Worker::read_some(int source) {
  if (!sources_[source]) return false;
  char buffer[1 << 15];
  const ssize_t size = read(sources_[source].get(), buffer, sizeof buffer);
  if (size < 0 && (errno == EAGAIN || errno == EINTR)) return false;
  const std::string_view bytes(buffer, std::max<ssize_t>(size, 0));
  if (bytes.empty()) sources_[source] = Fd();
  if (source == kChannel) {
    if (received_.size() < kLongestTestimony) received_ += bytes;
  } else {
    const auto relay = [&](const std::string& line) { relay_line(source, line); };
    bytes.empty() ? splitters_[source].finish(relay) : splitters_[source].feed(bytes, relay);
  }
  return !bytes.empty();
}

void Worker::relay_line(int source, const std::string& line) {
  console_.write(source == kOut ? STDOUT_FILENO : STDERR_FILENO, tag_ + line + '\n');
  if (log_) log(line + '\n');
  if (ending_.last_lines.size() == kLastLines) ending_.last_lines.pop_front();
  ending_.last_lines.push_back(
      line.size() <= kLastLineWidth ? line : line.substr(0, kLastLineWidth) + "...");
}

// A full disk costs the log, not the job.
void Worker::log(std::string_view text) {
  if (write(log_.get(), text.data(), text.size()) == static_cast<ssize_t>(text.size())) return;
  console_.notice(fmt::format("cannot write the log of rank {} in {}; is the disk full?",
                              ending_.rank, job_.log_dir.string()));
  log_ = Fd();
}

std::optional<Ending> Worker::reap(Children& children) {
  const std::optional<int> status = running_ ? children.reap(ending_.pid) : std::nullopt;
  if (!status) return std::nullopt;
  running_ = false;
  for (int source = 0; source < kSources; ++source) {
    for (int reads = 0; reads < kReadsAfterExit && read_some(source); ++reads) {
    }
    if (source == kChannel) break;
    splitters_[source].finish([&](const std::string& line) { relay_line(source, line); });
  }
  ending_.signal = WIFSIGNALED(*status) ? WTERMSIG(*status) : 0;
  ending_.code = ending_.signal != 0 ? 128 + ending_.signal : WEXITSTATUS(*status);
  ending_.testimony = parse_testimony(received_);
  if (log_ && !ending_.testimony.error.empty()) log("error: " + ending_.testimony.error + '\n');
  return ending_;
}

}  // namespace lockstep::dist::launcher
