// A client of the key-value store that torchrun keeps on MASTER_PORT, for PyTorch 2.2 and later.
// A request is a type byte and its fields; a string is a 64-bit length and its bytes. Keys outlive
// restarts, so rank 0 simply overwrites ours.
#include "lockstep/dist/os/socket.h"
#include "lockstep/dist/rendezvous/address_store.h"
#include "lockstep/dist/wire/wire.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr char kStoreValidate = 0, kStoreSet = 1, kStoreGet = 3, kStoreCheck = 5;
constexpr uint32_t kStoreMagic = 0x3C85F7CE;

std::string store_string(const std::string& text) { return encode(uint64_t{text.size()}) + text; }

class TorchStore final : public AddressStore {
 public:
  TorchStore(const InitMethod& method, Deadline& deadline)
      : name_(fmt::format("torchrun's store at {}:{}", method.host, method.port)),
        deadline_(deadline) {
    for (;; deadline.back_off()) {
      for (const Address& address : Address::resolve(method.host, method.port)) {
        const double give_up = deadline.elapsed() + 5;
        if (!socket_) socket_ = connect_to(address, [&] { return deadline.elapsed() < give_up; });
      }
      if (socket_) break;
      require_time();
    }
    send(kStoreValidate + encode(kStoreMagic));
  }

  std::string name() const override { return name_; }

  void publish(const std::string& published) override {
    send(kStoreSet + key_ + store_string(published));
  }

  std::string read() override {
    // Some versions hang up when asked to get a key that is missing.
    send(kStoreCheck + encode(uint64_t{1}) + key_);
    if (receive(1)[0] != 0) return "";
    send(kStoreGet + key_);
    const uint64_t size = *decode<uint64_t>(receive(sizeof size));
    require_connection(size <= kMostPublishedBytes);
    return receive(size);
  }

 private:
  void send(const std::string& request) {
    for (auto rest = std::as_bytes(std::span(request)); !rest.empty();) {
      rest = rest.subspan(moved_or_wait(send_some(socket_, rest), Ready::to_write));
    }
  }

  std::string receive(size_t size) {
    std::string reply(size, '\0');
    for (auto rest = std::as_writable_bytes(std::span(reply)); !rest.empty();) {
      rest = rest.subspan(moved_or_wait(receive_some(socket_, rest), Ready::to_read));
    }
    return reply;
  }

  size_t moved_or_wait(std::optional<size_t> moved, Ready ready) {
    require_connection(moved.has_value());
    if (*moved == 0 && !wait_for(socket_, ready)) require_time();
    return *moved;
  }

  void require_time() {
    LOCKSTEP_REQUIRE(!deadline_.has_run_out(),
                     "{} did not answer within {:g} s. Outside torchrun, unset "
                     "TORCHELASTIC_USE_AGENT_STORE",
                     name_, deadline_.limit());
  }

  void require_connection(bool intact) const {
    LOCKSTEP_REQUIRE(intact,
                     "{} hung up or made no sense. With a PyTorch older than 2.2, set "
                     "LOCKSTEP_INIT_METHOD to tcp://HOST:PORT with a port of its own",
                     name_);
  }

  const std::string name_;
  // PyTorch's own keys begin with a slash.
  const std::string key_ = store_string("lockstep/rendezvous");
  Deadline& deadline_;
  Handle socket_;
};

}  // namespace

std::unique_ptr<AddressStore> make_torch_store(const InitMethod& method, Deadline& deadline) {
  return std::make_unique<TorchStore>(method, deadline);
}

}  // namespace lockstep::dist::detail
