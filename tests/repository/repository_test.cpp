// Rules about the source tree itself: what may include what, and that the docs stay true.

#include <algorithm>
#include <cstdio>
#include <map>
#include <regex>
#include <set>

#include "tests/support/expect.h"
#include "tests/support/files.h"
#include "tests/support/markdown.h"

namespace lockstep::test {
namespace {

namespace fs = std::filesystem;

const fs::path kRoot = LOCKSTEP_SOURCE_DIR;
const std::vector<std::string> kLayers = {"kernels", "tensor", "autograd", "nn", "dist", "apps"};

// Relative to the root.
std::vector<fs::path> files_under(const std::string& folder, const std::set<fs::path>& extensions) {
  std::vector<fs::path> files;
  for (const auto& entry : fs::recursive_directory_iterator(kRoot / folder)) {
    if (!extensions.contains(entry.path().extension())) continue;
    files.push_back(entry.path().lexically_relative(kRoot));
  }
  return files;
}

std::vector<fs::path> sources_under(const std::string& folder) {
  return files_under(folder, {".h", ".cpp", ".cu", ".cuh"});
}

std::vector<fs::path> all_pages() {
  std::vector<fs::path> pages = files_under("docs", {".md"});
  pages.emplace_back("README.md");
  return pages;
}

std::vector<std::string> includes_of(const fs::path& file) {
  std::vector<std::string> names;
  for (const std::string& line : unindented_lines(kRoot / file)) {
    if (!line.starts_with("#include")) continue;
    const size_t start = line.find_first_of("<\"") + 1;
    names.push_back(line.substr(start, line.find_first_of(">\"", start) - start));
  }
  return names;
}

// The place in kLayers of a path's first folder; kLayers.size() if it is none.
size_t layer_of(const fs::path& path) {
  return std::find(kLayers.begin(), kLayers.end(), path.begin()->string()) - kLayers.begin();
}

fs::path without_prefix(const std::string& include) {
  return include.starts_with("lockstep/") ? include.substr(9) : include;
}

bool is_public_header(const fs::path& path) {
  const fs::path folder = path.parent_path();
  const bool top_of_layer = layer_of(path) + 1 < kLayers.size() && !folder.has_parent_path();
  return path.extension() == ".h" && (top_of_layer || folder == "nn/data");
}

TEST(Layers, IncludeOnlyThoseBelowThem) {
  for (size_t layer = 0; layer < kLayers.size(); ++layer) {
    for (const fs::path& file : sources_under(kLayers[layer])) {
      for (const std::string& name : includes_of(file)) {
        const size_t used = layer_of(name == "lockstep/lockstep.h" ? "dist" : without_prefix(name));
        EXPECT_FALSE(used > layer && used < kLayers.size()) << file << " includes " << name;
        EXPECT_FALSE(name.starts_with("..") || name.starts_with("tests/")) << file << ": " << name;
      }
    }
  }
}

TEST(Layers, PublicHeadersIncludeOnlyPublicAndStandardOnes) {
  for (const std::string& layer : kLayers) {
    for (const fs::path& file : sources_under(layer)) {
      if (!is_public_header(file)) continue;
      for (const std::string& name : includes_of(file)) {
        const bool standard = name.find_first_of("./") == std::string::npos;
        EXPECT_TRUE(standard || is_public_header(without_prefix(name))) << file << ": " << name;
      }
    }
  }
}

TEST(Layers, AppsIncludeOnlyPublicHeaders) {
  for (const fs::path& file : sources_under("apps")) {
    for (const std::string& name : includes_of(file)) {
      if (!name.starts_with("lockstep/") || name == "lockstep/lockstep.h") continue;
      EXPECT_TRUE(is_public_header(without_prefix(name))) << file << " includes " << name;
    }
  }
}

TEST(Layers, TheUmbrellaReachesEveryPublicHeader) {
  std::set<fs::path> reached;
  for (std::vector<fs::path> next{"dist/lockstep.h"}; !next.empty();) {
    const fs::path header = next.back();
    next.pop_back();
    if (!is_public_header(header) || !reached.insert(header).second) continue;
    for (const std::string& name : includes_of(header)) next.push_back(without_prefix(name));
  }
  for (const std::string& layer : kLayers) {
    for (const fs::path& file : sources_under(layer)) {
      EXPECT_EQ(reached.contains(file), is_public_header(file)) << file;
    }
  }
}

// A file may include what lies in its own folder or in an earlier one. `folder_of_loose_file`
// places the files that lie in the layer itself.
void expect_order(const std::string& layer, const std::vector<std::string>& folders,
                  const std::map<std::string, std::string>& folder_of_loose_file) {
  const auto place_of = [&](const fs::path& path) {
    std::string folder = std::next(path.begin())->string();
    if (folder_of_loose_file.contains(folder)) folder = folder_of_loose_file.at(folder);
    const auto found = std::find(folders.begin(), folders.end(), folder);
    EXPECT_NE(found, folders.end()) << path << " has no place in the order of " << layer;
    return found - folders.begin();
  };
  for (const fs::path& file : sources_under(layer)) {
    const ptrdiff_t own = place_of(file);
    for (const std::string& name : includes_of(file)) {
      if (*without_prefix(name).begin() != layer) continue;
      EXPECT_LE(place_of(without_prefix(name)), own) << file << " includes " << name;
    }
  }
}

TEST(Folders, OfDistIncludeOnlyEarlierOnes) {
  expect_order("dist",
               {"first", "os", "wire", "rendezvous", "transport", "collectives", "backends",
                "monitor", "trace", "launcher", "group", "ddp", "elastic", "trainer", "last"},
               {{"settings.h", "first"},
                {"types.h", "first"},
                {"launch.h", "launcher"},
                {"process_group.h", "group"},
                {"profiler.h", "group"},
                {"ddp.h", "ddp"},
                {"gather_rows.h", "ddp"},
                {"elastic.h", "elastic"},
                {"trainer.h", "trainer"},
                {"lockstep.h", "last"}});
}

TEST(Folders, OfAppsIncludeOnlyEarlierOnes) {
  expect_order("apps", {"cli", "data", "models", "commands", "lessons", "course", "examples"},
               {{"apps.h", "models"}, {"toy_ddp.cpp", "examples"}});
}

// Standard C++ headers have no ending, and the libraries that we use are few.
bool is_system_header(const std::string& name) {
  for (const char* start : {"lockstep/", "apps/", "checks/", "fmt/", "nlohmann/", "CLI/", "Eigen/",
                            "unsupported/Eigen/", "cuda", "cublas", "cudnn", "instruction_twins"}) {
    if (name.starts_with(start)) return false;
  }
  const std::set<std::string> others = {"iconv.h", "math.h",     "mma.h",    "mpi.h",
                                        "nccl.h",  "pcre2.h",    "jerror.h", "jpeglib.h",
                                        "png.h",   "utf8proc.h", "zlib.h"};
  return name.ends_with(".h") && !others.contains(name) && !name.ends_with("intrin.h") &&
         name != "arm_neon.h";
}

// Only its headers for one system do, and nothing above it includes those.
TEST(SystemLayer, AloneIncludesTheSystemsHeaders) {
  for (const std::string& layer : kLayers) {
    for (const fs::path& file : sources_under(layer)) {
      const auto is_for_one_system = [](const fs::path& path) {
        return path.parent_path().filename() == "posix" ||
               path.parent_path().filename() == "windows";
      };
      if (is_for_one_system(file) || file == "dist/os/socket.cpp") continue;
      for (const std::string& name : includes_of(file)) {
        EXPECT_FALSE(is_system_header(name) || is_for_one_system(name))
            << file << " includes " << name;
      }
      // On POSIX the standard headers let these through too.
      for (const char* word : {"ssize_t", "pid_t", "off_t ", " setenv(", "fileno(", "__linux__",
                               "__APPLE__", "_WIN32", "fs::absolute(", "filesystem::absolute(",
                               "weakly_canonical(", "fs::canonical(", "lexically_normal("}) {
        EXPECT_EQ(read_file(kRoot / file).find(word), std::string::npos) << file << ": " << word;
      }
    }
  }
}

// So that MSVC can compile the rest. It has the built-ins that are let through.
TEST(Sources, KeepWhatOnlyGccKnowsBehindAGuard) {
  const std::regex extension(
      "__attribute__|__int128|__typeof|__asm|__builtin_(?!FILE|LINE|bit_cast|huge_valf|nanf)");
  for (const std::string& layer : kLayers) {
    for (const fs::path& file : sources_under(layer)) {
      if (file.string().starts_with("kernels/cuda/")) continue;
      bool is_guarded = false;
      for (const std::string& line : unindented_lines(kRoot / file)) {
        if (line.starts_with("#if") || line.starts_with("#el") || line.starts_with("#endif"))
          is_guarded = line.find("__GNUC__") != line.npos;
        if (is_guarded || line.find("__") == line.npos) continue;
        EXPECT_FALSE(std::regex_search(line, extension)) << file << ": " << line;
      }
    }
  }
}

TEST(Docs, TakeTheirCodeFromTheSources) {
  std::vector<std::string> folders = kLayers;
  folders.emplace_back("tests");
  std::string code = "\n";
  for (const std::string& folder : folders) {
    for (const fs::path& file : sources_under(folder)) {
      for (const std::string& line : unindented_lines(kRoot / file)) code += line + "\n";
    }
  }
  for (const fs::path& page : all_pages()) {
    for (const std::string& block : read_page(kRoot / page).cpp_blocks) {
      EXPECT_NE(code.find(block), std::string::npos) << page << " alone has this code:" << block;
    }
  }
}

// As GitHub spells them.
std::set<std::string> anchors_of(const fs::path& page) {
  std::set<std::string> anchors;
  for (const std::string& line : read_page(kRoot / page).prose) {
    if (!line.starts_with('#')) continue;
    std::string anchor;
    for (const unsigned char c : line.substr(line.find(' ') + 1)) {
      if (c == ' ' || c == '-') anchor += '-';
      if (std::isalnum(c) != 0 || c == '_') anchor += static_cast<char>(std::tolower(c));
    }
    anchors.insert(anchor);
  }
  return anchors;
}

TEST(Docs, LinkToFilesAndHeadingsThatExist) {
  for (const fs::path& page : all_pages()) {
    for (const std::string& link : relative_links_in(read_page(kRoot / page).prose)) {
      const size_t hash = link.find('#');
      const fs::path target = hash == 0 ? page : page.parent_path() / link.substr(0, hash);
      if (!exists(kRoot / target)) {
        ADD_FAILURE() << page << " links to " << link;
      } else if (hash != std::string::npos && target.extension() == ".md") {
        EXPECT_TRUE(anchors_of(target).contains(link.substr(hash + 1))) << page << ": " << link;
      }
    }
  }
}

// The tour is the table whose rows are numbered. Its third column is the reading.
TEST(Docs, TheTourTakesElevenStepsAndAtMostTwoThousandLines) {
  std::vector<std::string> readings;
  for (const std::string& line : read_page(kRoot / "docs/architecture.md").prose) {
    if (!line.starts_with("| " + std::to_string(readings.size() + 1) + " | ")) continue;
    const size_t start = line.find('|', line.find('|', 1) + 1) + 1;
    readings.push_back(line.substr(start, line.find('|', start) - start));
    EXPECT_FALSE(relative_links_in({readings.back()}).empty()) << line;
  }
  EXPECT_EQ(readings.size(), 11u);
  ptrdiff_t lines = 0;
  for (const std::string& link : relative_links_in(readings)) {
    const std::string text = read_file(kRoot / "docs" / link);
    lines += std::count(text.begin(), text.end(), '\n');
  }
  std::printf("The tour has %td lines\n", lines);
  EXPECT_LE(lines, 2000);
}

}  // namespace
}  // namespace lockstep::test
