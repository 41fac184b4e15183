#include "apps/data/text/mapped_tokens.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>

#include "apps/cli/refuse.h"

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
  explicit SharedTokenFile(fs::path path) : path_(std::move(path)) {
    file_ = open(path_.c_str(), O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, 0600);
    require(file_ >= 0);
  }
  ~SharedTokenFile() {
    if (locked_) unlink(path_.c_str());
    flock(file_, LOCK_UN);  // Closing would not unlock it while it is mapped.
    close(file_);
  }
  SharedTokenFile(const SharedTokenFile&) = delete;
  SharedTokenFile& operator=(const SharedTokenFile&) = delete;

  // Waits for the lock, and says whether the tokens are there. If not, the file is left empty.
  bool lock() {
    if (status().st_uid != geteuid()) {
      refuse<Error>("{} belongs to another user. Set TMPDIR to a folder of your own",
                    path_.string());
    }
    while (flock(file_, LOCK_EX) != 0) require(errno == EINTR);
    locked_ = true;
    int32_t last = 0;
    const off_t last_at = status().st_size - static_cast<off_t>(sizeof last);
    if (pread(file_, &last, sizeof last, last_at) > 0 && last == kTokensComplete) return true;
    require(ftruncate(file_, 0) == 0);
    return false;
  }

  void append(const std::vector<int32_t>& tokens) {
    for (auto rest = std::as_bytes(std::span(tokens)); !rest.empty();) {
      const ssize_t written = write(file_, rest.data(), rest.size());
      require(written >= 0 || errno == EINTR);
      if (written > 0) rest = rest.subspan(written);
    }
  }

  Bytes map() const {
    const auto size = static_cast<size_t>(status().st_size);
    void* data = mmap(nullptr, size, PROT_READ, MAP_SHARED, file_, 0);
    require(data != MAP_FAILED);
    return {static_cast<char*>(data), size - sizeof kTokensComplete,
            std::shared_ptr<void>(data, [size](void* mapped) { munmap(mapped, size); })};
  }

 private:
  struct stat status() const {
    struct stat found{};
    require(fstat(file_, &found) == 0);
    return found;
  }
  void require(bool succeeded) const {
    if (succeeded) return;
    refuse<Error>(
        "cannot keep the text's tokens in {}: {}. Set TMPDIR to a folder with room for them",
        path_.string(), std::strerror(errno));
  }

  fs::path path_;
  int file_ = -1;
  bool locked_ = false;
};

// The same for the same text and tokenizer.
fs::path shared_token_path(std::string_view text, const Vocabulary& vocabulary) {
  uint64_t key = geteuid();
  const auto mix = [&](std::string_view bytes) {
    key = key * 0x9E3779B97F4A7C15 + std::hash<std::string_view>()(bytes);
  };
  const auto mix_all = [&](const auto& values) {
    mix({reinterpret_cast<const char*>(values.data()), std::span(values).size_bytes()});
  };
  mix(text);
  for (const std::string& token : vocabulary.tokens) mix(token);
  mix_all(vocabulary.merges);
  mix_all(vocabulary.special);
  const char* folder = std::getenv("TMPDIR");
  return fs::path(folder && *folder ? folder : "/tmp") / fmt::format("lockstep-tokens-{:x}", key);
}

}  // namespace

StoredArray mapped_tokens(std::string_view text, const Tokenizer& tokenizer) {
  SharedTokenFile file(shared_token_path(text, tokenizer.vocabulary()));
  if (!file.lock()) {
    std::vector<int32_t> held;
    tokenizer.encode(text, [&](std::span<const int32_t> tokens) {
      held.insert(held.end(), tokens.begin(), tokens.end());
      if (held.size() < kTokensPerWrite) return;
      file.append(held);
      held.clear();
    });
    held.push_back(kTokensComplete);
    file.append(held);
  }
  const Bytes bytes = file.map();
  return {{Encoding::i32, {static_cast<int64_t>(bytes.size() / sizeof(int32_t))}}, bytes};
}

}  // namespace lockstep::apps
