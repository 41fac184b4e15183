#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <vector>

// Finding the pictures in folders. Subfolders and links are followed, and the order is that of the
// names' bytes. Hidden files and folders, and files that are not named like pictures, are passed
// over. Everything here throws InputError.
namespace lockstep::apps::pictures {

constexpr size_t kMostFiles = 100'000'000, kMostFolders = 100'000, kLargestFile = size_t{1} << 30;
constexpr int kDeepestFolder = 32;

// All that stays in memory of a set of pictures.
struct Listing {
  struct File {
    std::string name;  // Under the root, with forward slashes.
    int64_t label = -1;
  };

  std::filesystem::path root;
  std::vector<std::string> classes;
  std::vector<File> files;
  uint64_t fingerprint = 0;  // Of each file's name, label, size and last bytes.
};

// Whether this is a folder with pictures or subfolders in it.
bool looks_like_pictures(const std::filesystem::path& path);

// Each folder in `root` is a class. With `known` classes, they are matched by name, and need not
// all be there. Files that fail `check` are left out, and named in a notice.
Listing list_classes(const std::filesystem::path& root, std::vector<std::string>& notices,
                     const std::vector<std::string>& known = {});

// One picture, or all in a folder, without labels and unchecked.
Listing list_pictures(const std::filesystem::path& path);

// Its errors leave the naming of the file to the caller.
std::string read_picture_file(const std::filesystem::path& path);
// With control characters escaped, for a message.
std::string shown_path(const std::filesystem::path& path);

}  // namespace lockstep::apps::pictures
