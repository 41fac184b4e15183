// A client of the key-value store that torchrun keeps on MASTER_PORT, for PyTorch 2.2 and later.
// A request is a type byte and its fields; a string is a 64-bit length and its bytes. Keys outlive
// restarts, so rank 0 simply overwrites ours.
#include "lockstep/dist/rendezvous/address_store.h"

#include "lockstep/dist/wire/wire.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr char kStoreValidate = 0, kStoreSet = 1, kStoreGet = 3, kStoreCheck = 5;
constexpr uint32_t kStoreMagic = 0x3C85F7CE;

std::string store_string(const std::string& text) { return encode(uint64_t{text.size()}) + text; }

class TorchStoreBoard final : public Noticeboard {
 public:
  TorchStoreBoard(const Venue& venue, Patience& patience)
      : name_(fmt::format("torchrun's store at {}:{}", venue.host, venue.port)),
        patience_(patience) {
    while (!try_to_connect(venue)) {
      require_time();
      patience.back_off();
    }
    send(kStoreValidate + encode(kStoreMagic));
  }

  std::string name() const override { return name_; }

  void post(const std::string& posting) override { send(kStoreSet + key_ + store_string(posting)); }

  std::string read() override {
    // Some versions hang up when asked to get a key that is missing.
    send(kStoreCheck + encode(uint64_t{1}) + key_);
    if (receive(1)[0] != 0) return "";
    send(kStoreGet + key_);
    const uint64_t size = *decode<uint64_t>(receive(sizeof size));
    require_connection(size <= kLongestPosting);
    return receive(size);
  }

 private:
  bool try_to_connect(const Venue& venue) {
    for (const Address& address : Address::resolve(venue.host, venue.port)) {
      const double give_up = patience_.elapsed() + 5;
      socket_ = connect_to(address, [&] { return patience_.elapsed() < give_up; });
      if (socket_) return true;
    }
    return false;
  }

  void send(const std::string& request) {
    for (auto rest = std::as_bytes(std::span(request)); !rest.empty();) {
      rest = rest.subspan(moved_or_wait(send_some(socket_, rest), POLLOUT));
    }
  }

  std::string receive(size_t size) {
    std::string reply(size, '\0');
    for (auto rest = std::as_writable_bytes(std::span(reply)); !rest.empty();) {
      rest = rest.subspan(moved_or_wait(receive_some(socket_, rest), POLLIN));
    }
    return reply;
  }

  size_t moved_or_wait(std::optional<size_t> moved, short event) {
    require_connection(moved.has_value());
    if (*moved == 0 && !wait_for(socket_, event)) require_time();
    return *moved;
  }

  void require_time() {
    LOCKSTEP_REQUIRE(!patience_.has_run_out(),
                     "{} did not answer within {:g} s. Outside torchrun, unset "
                     "TORCHELASTIC_USE_AGENT_STORE",
                     name_, patience_.limit());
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
  Patience& patience_;
  Fd socket_;
};

}  // namespace

std::unique_ptr<Noticeboard> make_torch_store_board(const Venue& venue, Patience& patience) {
  return std::make_unique<TorchStoreBoard>(venue, patience);
}

}  // namespace lockstep::dist::detail
