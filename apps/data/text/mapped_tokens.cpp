#include "apps/data/text/mapped_tokens.h"

#include <cstring>

#include "apps/cli/refuse.h"
#include "lockstep/kernels/os.h"

namespace lockstep::apps {
namespace {

namespace fs = std::filesystem;

// Ends a finished file. No token is negative.
constexpr int32_t kTokensComplete = -1;
constexpr size_t kTokensPerWrite = 1 << 18;

// A file that ranks find by its name, and lock in turn. The first to hold the lock fills it, and
// removes the name; those that were waiting have it open by then. One that comes later starts anew.
class SharedTokenFile {
 public:
  explicit SharedTokenFile(fs::path path)
      : path_(std::move(path)), file_(path_, os::File::Mode::share_private) {
    require(static_cast<bool>(file_));
    if (!file_.belongs_to_this_user()) {
      refuse<Error>("{} belongs to another user. Set TMPDIR to a folder of your own",
                    path_.string());
    }
    require(file_.lock(/*wait=*/true));
  }
  ~SharedTokenFile() { os::unlink(path_); }
  SharedTokenFile(const SharedTokenFile&) = delete;
  SharedTokenFile& operator=(const SharedTokenFile&) = delete;

  // Nothing unless they are all there.
  std::optional<Bytes> tokens() const {
    const size_t size = file_.size().value_or(0);
    if (size < sizeof kTokensComplete) return std::nullopt;
    const std::shared_ptr<char> data = file_.map(size, /*writable=*/false);
    require(data != nullptr);
    const Bytes bytes(data.get(), size - sizeof kTokensComplete, data);
    if (std::memcmp(bytes.data() + bytes.size(), &kTokensComplete, sizeof kTokensComplete) != 0)
      return std::nullopt;
    return bytes;
  }

  void clear() const { require(file_.resize(0)); }
  void append(std::span<const int32_t> tokens) const {
    require(file_.write({reinterpret_cast<const char*>(tokens.data()), tokens.size_bytes()}));
  }

 private:
  void require(bool succeeded) const {
    if (succeeded) return;
    const std::error_code cause = os::last_error();
    refuse<Error>(
        "cannot keep the text's tokens in {}: {}. Set TMPDIR to a folder with room for them",
        path_.string(), cause.message());
  }

  fs::path path_;
  os::File file_;
};

// The same for the same text, tokenizer and purpose.
fs::path shared_token_path(std::string_view text, const Vocabulary& vocabulary,
                           std::string_view purpose) {
  uint64_t key = os::user_id();
  const auto mix = [&](std::string_view bytes) {
    key = key * 0x9E3779B97F4A7C15 + std::hash<std::string_view>()(bytes);
  };
  const auto mix_all = [&](const auto& values) {
    mix({reinterpret_cast<const char*>(values.data()), std::span(values).size_bytes()});
  };
  mix(text);
  for (const std::string& token : vocabulary.tokens) mix(token);
  mix_all(vocabulary.merges);
  for (const AddedToken& token : vocabulary.added)
    mix(fmt::format("{} {} {}", token.id, token.normalized, token.text));
  mix_all(vocabulary.splitting);
  mix_all(vocabulary.opening);
  mix(fmt::format("{} {} {} {}", vocabulary.composes, vocabulary.takes_whole_words,
                  vocabulary.unknown.value_or(-1), purpose));
  return os::temp_folder() / fmt::format("lockstep-tokens-{:x}", key);
}

}  // namespace

StoredArray mapped_tokens(std::string_view text, const Tokenizer& tokenizer) {
  return mapped_tokens(text, tokenizer, "text", [&](const TokenSink& take) {
    Tokenizer::Encoder(tokenizer, take).begin(text);
  });
}

StoredArray mapped_tokens(std::string_view text, const Tokenizer& tokenizer,
                          std::string_view purpose,
                          const std::function<void(const TokenSink&)>& write) {
  const SharedTokenFile file(shared_token_path(text, tokenizer.vocabulary(), purpose));
  if (!file.tokens()) {
    file.clear();
    std::vector<int32_t> held;
    write([&](std::span<const int32_t> tokens) {
      held.insert(held.end(), tokens.begin(), tokens.end());
      if (held.size() < kTokensPerWrite) return;
      file.append(held);
      held.clear();
    });
    held.push_back(kTokensComplete);
    file.append(held);
  }
  const Bytes bytes = file.tokens().value();
  return {{Encoding::i32, {static_cast<int64_t>(bytes.size() / sizeof(int32_t))}}, bytes};
}

}  // namespace lockstep::apps
