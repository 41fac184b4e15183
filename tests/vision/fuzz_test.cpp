// The readers of pictures, their folders and their models' folders, on damaged files.
#include "tests/support/fuzz.h"

#include <cmath>
#include <fstream>
#include <set>
#include <sstream>

#include "apps/data/pictures/config.h"
#include "apps/data/pictures/dataset.h"
#include "tests/support/notices.h"
#include "tests/vision/pictures.h"

namespace lockstep::test {
namespace {

using namespace std::string_literals;
namespace pictures = apps::pictures;

Texts pictures_starting_with(std::string_view signature) {
  std::set<std::string> files;
  for (const auto& entry : std::filesystem::directory_iterator(fixture("pictures"))) {
    if (const std::string file = read_file(entry); file.starts_with(signature)) files.insert(file);
  }
  return {files.begin(), files.end()};
}

void use_picture(std::string_view file) {
  pictures::check(file);
  const pictures::Picture picture = pictures::decode(file);
  Generator random(file.size());
  const pictures::Preprocessing how{.size = static_cast<int64_t>(1 + file.size() % 13),
                                    .filter = static_cast<pictures::Filter>(file.size() % 2)};
  const Tensor x = prepare(picture, how, static_cast<pictures::Augment>(file.size() % 3), random);
  for (const float value : x.to_vector()) ASSERT_LT(std::abs(value), 3);
}

TEST(FuzzPictures, Jpeg) {
  fuzz(pictures_starting_with("\xFF\xD8"),
       {"\xFF\xC0", "\xFF\xC2", "\xFF\xC9", "\xFF\xD0", "\xFF\xD9", "\xFF\xDA", "\xFF\xDD\0\4\0\1"s,
        "\0"s, "\0\0"s, "\x01", "\x04", "\x11", "\x41", "\x14", "\xFF\xFF\xFF\xFF", "II", "MM"},
       [](const Bytes& file) { use_picture(file.view()); });
}

// Damage gets past the checksums only if they are made to fit it.
TEST(FuzzPictures, Png) {
  const auto read = [](const Bytes& damaged) {
    const std::string_view file = damaged.view();
    for (size_t at = 8; at + 12 <= file.size();) {
      size_t length = 0;
      for (const char byte : file.substr(at, 4)) length = length << 8 | static_cast<uint8_t>(byte);
      if (length > file.size() - at - 12) break;
      big_endian(crc_of(file.substr(at + 4, length + 4))).copy(damaged.data() + at + 8 + length, 4);
      at += length + 12;
    }
    use_picture(file);
  };
  fuzz(pictures_starting_with("\x89PNG"),
       {"\0"s, "\x01", "\x02", "\x03", "\x04", "\x06", "\x10", "\0\0\0\0"s, "\xFF\xFF\xFF\xFF",
        "PLTE", "tRNS", "eXIf", "iCCP", "IDAT", "IEND", "II", "MM"},
       read);
}

TEST(FuzzPictures, Config) {
  const std::string seed =
      R"({"architecture":"resnet18","label_names":["a","b"],"pretrained_cfg":{"input_size":[3,8,8],)"
      R"("crop_pct":0.95,"crop_mode":"center","interpolation":"bicubic","std":[0.2,0.2,0.3]}})";
  const pictures::Picture picture = pictures::decode(picture_file("plain.png"));
  fuzz({seed, R"({"architecture":"","pretrained_cfg":null,"mean":[1,2,3]})"},
       {"{", "}", "[", "]", ",", "\"", "null", "-", "e99", "e-99", "0", "[]", "\\ud800", "\xFF",
        "18446744073709551615"},
       [&](const Bytes& file) {
         pictures::Config config = pictures::Config::from_json(file.view(), "fuzz");
         const pictures::Config again = pictures::Config::from_json(config.to_json(), "again");
         EXPECT_EQ(again.preprocessing.describe(), config.preprocessing.describe());
         config.preprocessing.size = std::min<int64_t>(config.preprocessing.size, 9);
         prepare(picture, config.preprocessing);
       });
}

// Each line is a kind of entry and its path. Nothing is made outside the root.
void build_tree(const std::filesystem::path& root, const std::string& plan,
                const std::string& png) {
  std::istringstream lines(plan);
  for (std::string line; std::getline(lines, line);) {
    if (line.size() < 2 || line.find("..") != line.npos || line.find('\0') != line.npos) continue;
    const std::filesystem::path path = root.string() + "/" + line.substr(1);
    std::error_code ignored;
    std::filesystem::create_directories(line[0] == 'd' ? path : path.parent_path(), ignored);
    if (line[0] == 'l') std::filesystem::create_directory_symlink(root, path, ignored);
    if (line[0] == 's') std::filesystem::create_symlink(path, path, ignored);
    if (line[0] == 'p' || line[0] == 'c')
      std::ofstream(path, std::ios::binary) << png.substr(0, line[0] == 'c' ? 50 : png.size());
  }
}

TEST(FuzzPictures, Folders) {
  const TempDir folder;
  const std::string png = picture_file("plain.png");
  const Notices unprinted;
  fuzz(
      {"pa/1.png\npb/x/2.JPG\ncb/3.png\nla/up\n",
       "ptrain/a/1.png\nptrain/b/1.png\npé/1.png\nsé/2.png\n"},
      {"/", "\n", ".", "\nd", "\nl", "\np", ".png", "\xFF", "\x1B", "\u0301",
       std::string(250, 'n')},
      [&](const Bytes& plan) {
        const std::filesystem::path root = folder / "root";
        std::filesystem::remove_all(root);
        build_tree(root, std::string(plan.view()), png);
        std::vector<std::string> notices;
        const pictures::Listing listing = pictures::list_classes(root, notices);
        EXPECT_EQ(pictures::list_classes(root, notices, listing.classes).fingerprint,
                  listing.fingerprint);
        EXPECT_FALSE(pictures::list_pictures(root).files.empty());
        const pictures::Config saved{"cnn", listing.classes};
        EXPECT_EQ(pictures::Config::from_json(saved.to_json(), "saved").classes, listing.classes);
        const pictures::PictureDataset set(listing, {.size = 2});
        Generator random;
        EXPECT_LT(set.get(set.size() - 1, random)["y"].item<int64_t>(),
                  std::ssize(listing.classes));
      },
      200);
}

}  // namespace
}  // namespace lockstep::test
