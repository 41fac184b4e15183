// file:// rendezvous. The file is replaced whole by a rename, so it needs no lock and a crashed
// run leaves nothing that could mislead the next. Only its owner can read it, and the secret in it.
#include "lockstep/dist/os/process.h"
#include "lockstep/dist/rendezvous/address_store.h"
#include "lockstep/kernels/detail/check.h"
#include "lockstep/kernels/os.h"

namespace lockstep::dist::detail {
namespace {

namespace fs = std::filesystem;
using FileMode = os::File::Mode;

constexpr std::string_view kFileTitle = "lockstep rendezvous\n";

// Empty if there is no file, or it is empty. Another user's file reads as a question mark.
std::string start_of_file(const std::string& path) {
  const os::File file(path, FileMode::peek);
  if (!file) return os::last_error() == std::errc::permission_denied ? "?" : "";
  if (!file.size()) {
    fail<InputError>("file://{} is not a plain file. Name a file in a folder that all ranks share",
                     path);
  }
  if (!file.belongs_to_this_user()) return "?";
  std::string text(kFileTitle.size() + kMostPublishedBytes, '\0');
  text.resize(file.read(text).value_or(0));
  return text;
}

bool holds_something_else(const std::string& path) {
  const std::string text = start_of_file(path);
  return !text.empty() && !text.starts_with(kFileTitle);
}

class FileStore final : public AddressStore {
 public:
  // A file that is not ours is never overwritten: the ranks meet beside it.
  explicit FileStore(const std::string& path)
      : path_(holds_something_else(path) ? path + ".lockstep" : path),
        request_path_(path + ".lockstep-remote") {
    if (holds_something_else(path_)) {
      fail<InputError>("file://{} holds other data. Name a file that does not exist yet", path_);
    }
  }

  ~FileStore() override {
    if (!has_published_) return;
    fs::remove(path_, absent_);
    fs::remove(request_path_, absent_);
  }

  std::string name() const override { return "the file " + path_; }

  void publish(const std::string& published) override {
    if (!std::exchange(has_published_, true)) fs::remove(request_path_, absent_);
    const std::string draft = fmt::format("{}.{}", path_, random_secret().substr(0, 8));
    std::error_code error;
    if (const os::File file(draft, FileMode::create_private);
        !file || !file.write(std::string(kFileTitle) + published)) {
      error = os::last_error();
    }
    if (!error) error = os::rename_over(draft, path_);
    if (!error) return;
    fs::remove(draft, absent_);
    fail<InputError>("cannot write file://{}: {}. Name a file in a folder that all ranks share",
                     path_, error.message());
  }

  std::string read() override {
    const std::string text = start_of_file(path_);
    return text.starts_with(kFileTitle) ? text.substr(kFileTitle.size()) : "";
  }

  void request_outside_access() override {
    const os::File request(request_path_, FileMode::create_private);
  }

  bool outside_access_requested() override {
    return !fs::is_symlink(request_path_, absent_) &&
           os::File(request_path_, FileMode::peek).belongs_to_this_user();
  }

 private:
  std::string path_, request_path_;
  bool has_published_ = false;
  std::error_code absent_;  // A file that is not there is no matter.
};

}  // namespace

std::unique_ptr<AddressStore> make_file_store(const std::string& path) {
  return std::make_unique<FileStore>(path);
}

}  // namespace lockstep::dist::detail
