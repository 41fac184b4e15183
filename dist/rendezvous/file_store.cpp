// file:// rendezvous. The posting is replaced whole by a rename, so it needs no lock and a crashed
// run leaves nothing that could mislead the next. Only its owner can read it, and the secret in it.
#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

#include "lockstep/dist/os/text.h"
#include "lockstep/dist/rendezvous/address_store.h"
#include "lockstep/kernels/detail/check.h"

namespace lockstep::dist::detail {
namespace {

constexpr std::string_view kPostingTitle = "lockstep rendezvous\n";

// Empty if there is no file, or it is empty. Another user's file reads as a question mark.
std::string start_of_file(const std::string& path) {
  const Fd file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat found{};
  if (!file || fstat(file.get(), &found) != 0) return errno == EACCES ? "?" : "";
  if (!S_ISREG(found.st_mode)) {
    fail<InputError>("file://{} is not a plain file. Name a file in a folder that all ranks share",
                     path);
  }
  if (found.st_uid != geteuid()) return "?";
  std::string text(kPostingTitle.size() + kLongestPosting, '\0');
  text.resize(std::max<ssize_t>(read(file.get(), text.data(), text.size()), 0));
  return text;
}

bool holds_something_else(const std::string& path) {
  const std::string text = start_of_file(path);
  return !text.empty() && !text.starts_with(kPostingTitle);
}

class FileBoard final : public Noticeboard {
 public:
  // A file that is not ours is never overwritten: the ranks meet beside it.
  explicit FileBoard(const std::string& path)
      : path_(holds_something_else(path) ? path + ".lockstep" : path),
        request_path_(path + ".lockstep-remote") {
    if (holds_something_else(path_)) {
      fail<InputError>("file://{} holds other data. Name a file that does not exist yet", path_);
    }
  }

  ~FileBoard() override {
    if (!has_posted_) return;
    unlink(path_.c_str());
    unlink(request_path_.c_str());
  }

  std::string name() const override { return "the file " + path_; }

  void post(const std::string& posting) override {
    if (!std::exchange(has_posted_, true)) unlink(request_path_.c_str());
    const std::string draft = fmt::format("{}.{}", path_, random_secret().substr(0, 8));
    const std::string text = std::string(kPostingTitle) + posting;
    bool written = false;
    if (const Fd file(open(draft.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600)); file) {
      written = write(file.get(), text.data(), text.size()) == std::ssize(text);
    }
    if (written && std::rename(draft.c_str(), path_.c_str()) == 0) return;
    const std::string cause = system_error_text();
    unlink(draft.c_str());
    fail<InputError>("cannot write file://{}: {}. Name a file in a folder that all ranks share",
                     path_, cause);
  }

  std::string read() override {
    const std::string text = start_of_file(path_);
    return text.starts_with(kPostingTitle) ? text.substr(kPostingTitle.size()) : "";
  }

  bool takes_requests() const override { return true; }

  void request_outside_access() override {
    const Fd request(open(request_path_.c_str(), O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0600));
  }

  bool outside_access_requested() override {
    struct stat found{};
    return lstat(request_path_.c_str(), &found) == 0 && found.st_uid == geteuid();
  }

 private:
  std::string path_, request_path_;
  bool has_posted_ = false;
};

}  // namespace

std::unique_ptr<Noticeboard> make_file_board(const std::string& path) {
  return std::make_unique<FileBoard>(path);
}

}  // namespace lockstep::dist::detail
