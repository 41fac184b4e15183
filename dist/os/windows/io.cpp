// Windows can sleep on sockets only. So pipes that wake a thread are sockets, and a child's pipes
// are looked at between short sleeps.
#include "lockstep/dist/os/io.h"

#include <cmath>

#include "lockstep/dist/os/process.h"
#include "lockstep/dist/os/windows/native.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr double kPipeGlanceSeconds = 0.01;
constexpr DWORD kPipeCapacity = 1 << 18;

void join_sockets(Handle& reader, Handle& writer) {
  const Handle listener = listen_on(bound_socket(Address::loopback(0)));
  if (listener) writer = connect_to(Address::local_end_of(listener), for_at_most(10));
  // Another program may have connected first.
  while (writer && !reader && wait_for(listener, Ready::to_read, 10)) {
    Handle caller = accept_from(listener);
    if (!caller) return;
    if (Address::remote_end_of(caller).to_string() == Address::local_end_of(writer).to_string())
      reader = std::move(caller);
  }
}

// It has a name so that channel_address can tell it from any other.
void open_named_pipe(Handle& reader, Handle& writer) {
  const std::wstring name = os::widen(R"(\\.\pipe\lockstep-)" + random_secret());
  reader = own(CreateNamedPipeW(name.c_str(), PIPE_ACCESS_INBOUND | FILE_FLAG_FIRST_PIPE_INSTANCE,
                                PIPE_REJECT_REMOTE_CLIENTS, 1, 0, kPipeCapacity, 0,
                                os::private_to_user()));
  if (reader) {
    writer = own(CreateFileW(name.c_str(), GENERIC_WRITE | FILE_READ_ATTRIBUTES, 0, nullptr,
                             OPEN_EXISTING, 0, nullptr));
  }
  if (!writer) os::note_failure();
}

// Nothing once the writer has gone.
std::optional<DWORD> bytes_in_pipe(HANDLE pipe) {
  DWORD bytes = 0;
  if (!os::succeeded(PeekNamedPipe(pipe, nullptr, 0, nullptr, &bytes, nullptr)))
    return std::nullopt;
  return bytes;
}

// Those of the watched handles that are ready. There is no asking whether a write would block.
std::vector<int> wait_for_any(std::span<const std::pair<int, Ready>> watched, double seconds) {
  constexpr SHORT kEvents[] = {POLLIN, POLLOUT, POLLIN | POLLOUT};
  std::vector<int> ready;
  std::vector<WSAPOLLFD> sockets;
  for (const auto& [number, wanted] : watched) {
    if (is_socket(number)) {
      sockets.push_back({static_cast<SOCKET>(number), kEvents[static_cast<int>(wanted)], 0});
    } else if (wanted == Ready::to_read && bytes_in_pipe(native(number)) == 0u) {
      seconds = std::min(seconds, kPipeGlanceSeconds);
    } else {
      ready.push_back(number);
    }
  }
  const int timeout = ready.empty() ? static_cast<int>(std::ceil(std::max(seconds, 0.) * 1000)) : 0;
  if (sockets.empty()) {
    if (timeout > 0) Sleep(timeout);
  } else if (WSAPoll(sockets.data(), static_cast<ULONG>(sockets.size()), timeout) > 0) {
    for (const WSAPOLLFD& entry : sockets) {
      if (entry.revents != 0) ready.push_back(static_cast<int>(entry.fd));
    }
  }
  return ready;
}

}  // namespace

Handle::~Handle() {
  if (number_ < 0) return;
  if (is_socket(number_)) {
    // Closing over unread bytes resets the connection, and Windows then drops what we sent last.
    char unread[1 << 12];
    for (int reads = 0; reads < 16 && recv(number_, unread, sizeof unread, 0) > 0; ++reads)
      continue;
    closesocket(number_);
  } else {
    CloseHandle(native(*this));
  }
}

void Handle::make_private_and_nonblocking() const {
  SetHandleInformation(native(*this), HANDLE_FLAG_INHERIT, 0);
  u_long on = 1;
  ioctlsocket(number_, static_cast<long>(FIONBIO), &on);
}

Pipe::Pipe(Use use) {
  (use == for_waking ? join_sockets : open_named_pipe)(reader, writer);
  LOCKSTEP_REQUIRE(reader && writer, "cannot open a pipe: {}", os::last_error().message());
}

void reserve_standard_streams() {}  // Here they have no numbers that another handle could take.

const Handle& standard_stream(bool of_errors) {
  // Never destroyed, so never closed.
  static const auto* const streams =
      new std::pair(own(GetStdHandle(STD_OUTPUT_HANDLE)), own(GetStdHandle(STD_ERROR_HANDLE)));
  return of_errors ? streams->second : streams->first;
}

const size_t kPipeBytes = 1 << 16;

std::optional<size_t> read_some(const Handle& pipe, std::span<char> into) {
  if (is_socket(pipe.number())) return receive_some(pipe, std::as_writable_bytes(into));
  const std::optional<DWORD> waiting = bytes_in_pipe(native(pipe));
  if (waiting.value_or(0) == 0) return waiting;
  auto got = static_cast<DWORD>(std::min<size_t>(*waiting, into.size()));
  if (!os::succeeded(ReadFile(native(pipe), into.data(), got, &got, nullptr))) return std::nullopt;
  return got;
}

std::optional<size_t> write_some(const Handle& pipe, std::string_view text) {
  if (is_socket(pipe.number())) return send_some(pipe, std::as_bytes(std::span(text)));
  auto wrote = static_cast<DWORD>(std::min(text.size(), kPipeBytes));
  if (os::succeeded(WriteFile(native(pipe), text.data(), wrote, &wrote, nullptr))) return wrote;
  if (os::last_error() == std::errc::broken_pipe) queue_signal(kClosedPipe);
  return std::nullopt;
}

bool wait_for(const Handle& handle, Ready ready, double seconds) {
  const std::pair watched(handle.number(), ready);
  return !wait_for_any({&watched, 1}, seconds).empty();
}

void Poller::wait(double seconds) {
  ready_.clear();
  for (const int number : wait_for_any(watched_, seconds)) {
    ready_.resize(std::max<size_t>(ready_.size(), number + 1));
    ready_[number] = true;
  }
}

}  // namespace lockstep::dist::detail
