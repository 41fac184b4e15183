#include "lockstep/dist/launcher/worker.h"

#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr size_t kLastLines = 10;
constexpr size_t kLastLineWidth = 500;
constexpr size_t kLongestLine = 1 << 20, kLongestExitReport = 1 << 20;
// More than a pipe holds, but bounded: a rank's orphan may go on writing for ever.
constexpr int kReadsAfterExit = 64;

}  // namespace

Worker::Worker(const Job& job, int local_rank, Console& console)
    : job_(job), console_(console), local_rank_(local_rank) {
  ending_.rank = global_rank(job, local_rank);
  if (job.tag_output) tag_ = fmt::format("[rank {}] ", ending_.rank);
  if (job.log_dir.empty()) return;
  std::error_code error;
  std::filesystem::create_directories(job.log_dir, error);
  const auto path = job.log_dir / fmt::format("rank{}.log", ending_.rank);
  if (log_.emplace(path, os::File::Mode::append)) return;
  fail<InputError>("cannot write {}: {}. Choose another --log-dir.", path.string(),
                   error ? error.message() : "it cannot be opened for appending");
}

// The rank's end; empty if it writes straight to our stream. Untagged, only standard error is read,
// for its last lines, and not even that on a terminal, where the rank may draw a progress bar.
Handle Worker::open_relay(Source source) {
  const bool direct = source == kOut || (source == kErr && os::terminal_columns(stderr));
  if (direct && !job_.tag_output && !log_) return Handle();
  Pipe pipe(source == kChannel ? Pipe::for_reports : Pipe::for_output);
  sources_[source] = std::move(pipe.reader);
  return std::move(pipe.writer);
}

void Worker::start(Children& children, const std::string& program, Environment environment,
                   const Handle& listener) {
  // Outside the terminal's foreground group, reading from it would fail.
  const bool reads_input = local_rank_ == 0 && !os::terminal_columns(stdin);
  const Handle out = open_relay(kOut);
  const Handle err = open_relay(kErr);
  const Handle channel = inheritable_copy(open_relay(kChannel));
  environment[kChannelVariable] = channel_address(channel.number());
  const Handle socket = listener ? inheritable_copy(listener) : Handle();
  if (socket) environment["LOCKSTEP_LISTEN_FD"] = std::to_string(socket.number());

  ending_.pid = children.spawn(program, job_.command, environment, reads_input, out, err);
  running_ = true;
}

void Worker::watch_with(Poller& poller) const {
  for (int source = console_.full() ? kChannel : kOut; source < kSources; ++source) {
    poller.watch(sources_[source]);
  }
}

void Worker::receive(const Poller& poller) {
  for (int source = 0; source < kSources; ++source) {
    if (poller.ready(sources_[source])) read_from(source);
  }
}

bool Worker::read_from(int source) {
  if (!sources_[source]) return false;
  char buffer[1 << 15];
  const std::optional<size_t> size = read_some(sources_[source], buffer);
  if (size == 0u) return false;
  const std::string_view bytes(buffer, size.value_or(0));
  if (bytes.empty()) sources_[source] = Handle();
  if (source != kChannel) split_lines(source, bytes);
  if (source == kChannel && received_.size() < kLongestExitReport)
    ending_.report = parse_exit_report(received_ += bytes);
  return !bytes.empty();
}

// No bytes mean the end, where a last line may have no newline. One that is too long is broken.
void Worker::split_lines(int source, std::string_view bytes) {
  std::string& line = unfinished_[source];
  if (bytes.empty() && !line.empty()) bytes = "\n";
  while (!bytes.empty()) {
    const size_t length = std::min({bytes.find('\n'), bytes.size(), kLongestLine - line.size()});
    line += bytes.substr(0, length);
    if (length == bytes.size()) return;
    bytes.remove_prefix(length + (bytes[length] == '\n' ? 1 : 0));
    relay_line(source, line);
    line.clear();
  }
}

void Worker::relay_line(int source, const std::string& line) {
  console_.write(source == kErr, tag_ + line + '\n');
  if (log_) log(line + '\n');
  if (ending_.last_lines.size() == kLastLines) ending_.last_lines.pop_front();
  ending_.last_lines.push_back(
      line.size() <= kLastLineWidth ? line : line.substr(0, kLastLineWidth) + "...");
}

// A full disk costs the log, not the job.
void Worker::log(std::string_view text) {
  if (log_->write(text)) return;
  console_.notice(fmt::format("cannot write the log of rank {} in {}; is the disk full?",
                              ending_.rank, job_.log_dir.string()));
  log_.reset();
}

std::optional<Ending> Worker::reap(Children& children) {
  const std::optional<ExitStatus> status = running_ ? children.reap(ending_.pid) : std::nullopt;
  if (!status) return std::nullopt;
  running_ = false;
  for (int source = 0; source < kSources; ++source) {
    for (int reads = 0; reads < kReadsAfterExit && read_from(source); ++reads) continue;
    if (source != kChannel) split_lines(source, "");
  }
  const bool vanished = ending_.report.has_met && !ending_.report.is_exiting;
  static_cast<ExitStatus&>(ending_) = vanished ? status_without_exit(*status) : *status;
  if (log_ && !ending_.report.error.empty()) log("error: " + ending_.report.error + '\n');
  return ending_;
}

}  // namespace lockstep::dist::detail
