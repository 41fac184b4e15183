#include "apps/data/pictures/folder.h"

#include <utf8proc.h>
#include <zlib.h>

#include <algorithm>
#include <atomic>
#include <future>
#include <map>
#include <set>
#include <span>
#include <utility>

#include "apps/cli/refuse.h"
#include "apps/data/pictures/picture.h"
#include "apps/data/table/text.h"
#include "lockstep/kernels/os.h"
#include "lockstep/tensor/file.h"

namespace lockstep::apps::pictures {
namespace {

namespace fs = std::filesystem;
using table::counted;

// What systems, archivers and notebooks leave behind.
bool is_litter(const std::string& name) {
  static const std::set<std::string> known = {"__MACOSX",     "__pycache__",
                                              "@eaDir",       "lost+found",
                                              "$RECYCLE.BIN", "System Volume Information"};
  return name.starts_with('.') || known.contains(name);
}

// Other formats count too, since they may hold a JPEG, and else deserve a notice.
bool is_named_like_picture(const fs::path& name) {
  static const std::set<std::string> endings = {".jpg", ".jpeg", ".jpe",  ".jfif", ".png",  ".bmp",
                                                ".gif", ".ppm",  ".pgm",  ".tif",  ".tiff", ".webp",
                                                ".jxl", ".heic", ".heif", ".avif"};
  std::string ending = name.extension().string();
  for (char& letter : ending) {
    if (letter >= 'A' && letter <= 'Z') letter += 'a' - 'A';
  }
  return endings.contains(ending);
}

// Downloads often have no ending.
bool is_unnamed_picture(const fs::path& path) try {
  if (path.has_extension()) return false;
  check(map_file(path).view());
  return true;
} catch (const InputError&) {
  return false;
}

struct Contents {
  std::vector<std::string> folders, pictures;
};

Contents contents_of(const fs::path& folder) {
  Contents contents;
  std::error_code error, ignored;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
       entry.increment(error)) {
    const fs::path name = entry->path().filename();
    if (is_litter(name.string())) continue;
    if (entry->is_directory(ignored)) {
      // A run's --out may lie among the classes.
      if (!exists(entry->path() / "metrics.jsonl", ignored))
        contents.folders.push_back(name.string());
    } else if (!entry->is_other(ignored) &&  // A pipe would block.
               (is_named_like_picture(name) || is_unnamed_picture(entry->path()))) {
      contents.pictures.push_back(name.string());
    }
    if (contents.folders.size() + contents.pictures.size() > kMostFiles)
      refuse("{} has over {} files", shown_path(folder), kMostFiles);
  }
  if (error) refuse("cannot list {}: {}", shown_path(folder), error.message());
  std::sort(contents.folders.begin(), contents.folders.end());
  std::sort(contents.pictures.begin(), contents.pictures.end());
  return contents;
}

// `seen` ends the loops that links can make. `prefix` is empty, or ends with a slash.
void add_pictures(Listing& listing, const std::string& prefix, int64_t label,
                  std::set<fs::path>& seen, int depth = 0) {
  const fs::path folder = listing.root / prefix;
  if (!seen.insert(os::canonical(folder)).second) return;
  if (depth > kDeepestFolder)
    refuse("{} is more than {} folders deep", shown_path(folder), kDeepestFolder);
  const Contents contents = contents_of(folder);
  if (listing.files.size() + contents.pictures.size() > kMostFiles)
    refuse("{} has over {} pictures", shown_path(listing.root), kMostFiles);
  for (const std::string& name : contents.pictures) listing.files.push_back({prefix + name, label});
  for (const std::string& name : contents.folders)
    add_pictures(listing, prefix + name + "/", label, seen, depth + 1);
}

bool is_valid_utf8(const std::string& name) {
  return utf8proc_decompose(reinterpret_cast<const utf8proc_uint8_t*>(name.data()),
                            std::ssize(name), nullptr, 0, {}) >= 0;
}

void require_class_folders(const fs::path& root, const std::vector<std::string>& folders,
                           size_t least) {
  if (folders.size() < least || folders.size() > kMostFolders) {
    refuse("{} has {}, but needs {} to {}: one for each class, holding its JPEG and PNG files",
           shown_path(root), counted(std::ssize(folders), "folder"), least, kMostFolders);
  }
  for (const std::string& name : folders) {
    if (!is_valid_utf8(name))
      refuse("{}: a class's name must be UTF-8. Rename it", shown_path(root / name));
  }
  // "train" may be a class among others, but not if it holds classes itself.
  for (const std::string& name : folders) {
    if (folders.size() > 4 || table::fold(name) != "train") continue;
    const Contents inside = contents_of(root / name);
    if (!inside.pictures.empty() || inside.folders.size() < 2) continue;
    refuse("{} holds the parts of a set, not its classes. Give {}, and another part as --test-data",
           shown_path(root), shown_path(root / name));
  }
}

// A copy to another system may change the case of a name, or how its accents are composed.
std::vector<int64_t> labels_among(const std::vector<std::string>& known, const fs::path& root,
                                  const std::vector<std::string>& folders) {
  std::map<std::string, int64_t> exact, folded;
  for (int64_t label = 0; label < std::ssize(known); ++label) {
    exact.emplace(known[label], label);
    const auto [entry, is_new] = folded.emplace(table::fold(known[label]), label);
    if (!is_new) entry->second = -1;
  }
  std::vector<int64_t> labels;
  for (const std::string& name : folders) {
    const auto& among = exact.contains(name) ? exact : folded;
    const auto found = among.find(exact.contains(name) ? name : table::fold(name));
    if (found == among.end() || found->second < 0) {
      refuse(
          "{} has the class {}, which is none of the {} that are trained, such as {}. Rename or "
          "remove that folder",
          shown_path(root), table::shown(name), known.size(), table::shown(known.front()));
    }
    labels.push_back(found->second);
  }
  return labels;
}

uint32_t add_to_checksum(uint32_t sum, std::string_view bytes) {
  return static_cast<uint32_t>(
      crc32_z(sum, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

[[noreturn]] void refuse_as_unreadable() {
  const std::error_code cause = os::last_error();
  refuse("it cannot be read: {}", cause.message());
}

size_t size_of_picture_file(const os::File& file) {
  if (!file) refuse_as_unreadable();
  const std::optional<size_t> size = file.size();
  if (!size) refuse("it is not a plain file");
  if (*size == 0) refuse("it is empty");
  if (*size > kLargestFile) refuse("it is over the limit of {} MiB", kLargestFile >> 20);
  return *size;
}

// A sound file's checksum. Throws for any other. It is mapped, so that only its ends are read.
uint32_t inspect_file(const fs::path& root, const Listing::File& listed) {
  const os::File file(root / listed.name, os::File::Mode::peek);
  const size_t size = size_of_picture_file(file);
  const std::shared_ptr<char> mapping = file.map(size, /*writable=*/false);
  if (!mapping) refuse_as_unreadable();
  const std::string_view bytes(mapping.get(), size);
  check(bytes);
  const uint32_t sum = add_to_checksum(0, fmt::format("{} {} {}", listed.name, listed.label, size));
  return add_to_checksum(sum, bytes.substr(size - std::min<size_t>(size, 256)));
}

// On several threads, since it mostly waits for the disk. Nothing is kept of a file but a checksum.
void leave_out_unreadable(Listing& listing, std::vector<std::string>& notices) {
  constexpr size_t kMostReaders = 7, kFilesPerReader = 32, kMostNamed = 10;
  std::vector<int64_t> sums(listing.files.size(), -1);
  std::atomic<size_t> next = 0;
  const auto inspect_some = [&] {
    for (size_t i; (i = next++) < sums.size();) {
      try {
        sums[i] = inspect_file(listing.root, listing.files[i]);
      } catch (const InputError&) {  // Its sum stays negative.
      }
    }
  };
  std::vector<std::future<void>> readers;
  while (readers.size() < std::min(sums.size() / kFilesPerReader, kMostReaders))
    readers.push_back(std::async(std::launch::async, inspect_some));
  inspect_some();
  for (std::future<void>& reader : readers) reader.get();

  size_t kept = 0;
  std::string causes;
  for (size_t i = 0; i < sums.size(); ++i) {
    if (sums[i] >= 0) {
      listing.fingerprint = listing.fingerprint * 0x9E3779B97F4A7C15 + sums[i];
      std::swap(listing.files[kept++], listing.files[i]);
    } else if (i - kept < kMostNamed) {
      try {  // Again, so that only a few causes are ever held.
        inspect_file(listing.root, listing.files[i]);
      } catch (const InputError& error) {
        causes += fmt::format("\n  {}: {}", shown_path(listing.files[i].name), error.what());
      }
    }
  }
  if (kept == sums.size()) return;
  notices.push_back(fmt::format("{}: skipped {} of {}{}:{}", shown_path(listing.root),
                                sums.size() - kept, counted(std::ssize(sums), "file"),
                                sums.size() - kept > kMostNamed ? ", among them" : "", causes));
  listing.files.resize(kept);
}

}  // namespace

std::string shown_path(const fs::path& path) {
  const std::string whole = path.string();
  std::string joined = whole.substr(0, whole.size() - path.relative_path().string().size());
  const char* separator = "";
  for (const fs::path& part : path.relative_path()) {
    const std::string quoted = table::shown(part.string());
    joined += std::exchange(separator, "/") + quoted.substr(1, quoted.size() - 2);
  }
  return joined;
}

// Not mapped, since a mapped file that shrinks, or whose server goes away, kills the process.
std::string read_picture_file(const fs::path& path) {
  const os::File file(path, os::File::Mode::peek);
  std::string bytes(size_of_picture_file(file), '\0');
  for (size_t done = 0; done < bytes.size();) {
    const std::optional<size_t> got = file.read(std::span(bytes).subspan(done));
    if (!got) refuse_as_unreadable();
    if (*got == 0) bytes.resize(done);
    done += *got;
  }
  return bytes;
}

bool looks_like_pictures(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored)) return false;
  const Contents contents = contents_of(path);
  return !contents.folders.empty() || !contents.pictures.empty();
}

Listing list_classes(const fs::path& root, std::vector<std::string>& notices,
                     const std::vector<std::string>& known) {
  const Contents top = contents_of(root);
  require_class_folders(root, top.folders, known.empty() ? 2 : 1);
  if (!top.pictures.empty()) {
    notices.push_back(fmt::format("{}: skipped {} in no class's folder, such as {}",
                                  shown_path(root), counted(std::ssize(top.pictures), "picture"),
                                  shown_path(top.pictures.front())));
  }
  Listing listing{root, known.empty() ? top.folders : known};
  const std::vector<int64_t> labels = labels_among(listing.classes, root, top.folders);
  const fs::path real_root = os::canonical(root);
  for (size_t i = 0; i < labels.size(); ++i) {
    std::set<fs::path> seen = {real_root};
    add_pictures(listing, top.folders[i] + "/", labels[i], seen);
  }
  leave_out_unreadable(listing, notices);

  std::vector<bool> has_picture(listing.classes.size());
  for (const Listing::File& file : listing.files) has_picture[file.label] = true;
  const auto lacking = std::find(has_picture.begin(), has_picture.end(), false);
  if (known.empty() && lacking != has_picture.end()) {
    refuse("{} has no readable JPEG or PNG file. Add some, or remove that class",
           shown_path(root / listing.classes[lacking - has_picture.begin()]));
  }
  if (listing.files.empty()) refuse("{} has no readable JPEG or PNG file", shown_path(root));
  return listing;
}

Listing list_pictures(const fs::path& path) {
  std::error_code ignored;
  if (!fs::is_directory(path, ignored))
    return {path.parent_path(), {}, {{path.filename().string()}}};
  Listing listing{path};
  std::set<fs::path> seen;
  add_pictures(listing, "", -1, seen);
  if (listing.files.empty()) refuse("{} has no JPEG or PNG file", shown_path(path));
  return listing;
}

}  // namespace lockstep::apps::pictures
