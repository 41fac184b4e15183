// Decoding, resizing and augmenting pictures, and finding them in folders.
#include "tests/vision/pictures.h"

#include <sys/stat.h>

#include <algorithm>
#include <cmath>
#include <set>
#include <sstream>

#include "apps/data/pictures/config.h"
#include "apps/data/pictures/dataset.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/detail/backend.h"
#include "lockstep/nn/data/loader.h"
#include "tests/support/expect.h"
#include "tests/support/notices.h"

namespace lockstep::test {
namespace {

using namespace apps::pictures;
namespace fs = std::filesystem;
using Lines = std::vector<std::string>;

Tensor bytes_of(const Picture& picture) {
  Tensor bytes = empty({picture.height(), picture.width(), 3}, DType::u8);
  std::copy_n(picture.row(0), bytes.numel(), bytes.data<uint8_t>());
  return bytes;
}

Picture picture_of(const Tensor& bytes) {
  Picture picture(bytes.size(1), bytes.size(0));
  std::copy_n(bytes.contiguous().data<uint8_t>(), bytes.numel(), picture.row(0));
  return picture;
}

float mean_distance(const Tensor& a, const Tensor& b) {
  return mean(abs(a.to(DType::f32) - b.to(DType::f32))).item();
}

Lines names_in(const Listing& listing) {
  Lines names;
  for (const Listing::File& file : listing.files)
    names.push_back(file.name + " " + std::to_string(file.label));
  return names;
}

TEST(Pictures, J5_EveryFormGivesTheSameUprightPicture) {
  const NamedTensors& expected = expected_of_pictures();
  int forms = 0;
  for (const auto& [key, pillows] : expected) {
    if (!key.starts_with("decoded.")) continue;
    const std::string name = key.substr(8), file = picture_file(name);
    EXPECT_NO_THROW(check(file)) << name;
    const Tensor decoded = bytes_of(decode(file));
    EXPECT_TRUE(same_bits(decoded, pillows)) << name;
    if (name == "one_bit.png") continue;
    const Tensor original =
        expected[name.starts_with("grey") ? "decoded.grey.png" : "decoded.plain.png"];
    EXPECT_LE(mean_distance(decoded, original), file.starts_with("\x89") ? 0 : 3) << name;
    ++forms;
  }
  EXPECT_EQ(forms, 27);
}

TEST(Pictures, J5_AHugeSizeIsRefusedFromTheHeader) {
  std::string jpeg = picture_file("plain.jpg");
  jpeg.replace(jpeg.find("\xFF\xC0") + 5, 4, "\xEA\x60\xEA\x60");
  for (const std::string& file : {jpeg, png_bytes(60000, 60000, "few")}) {
    EXPECT_TRUE(throws([&] { check(file); }, {"60000 by 60000", "limits"}));
    EXPECT_TRUE(throws([&] { decode(file); }, {"60000 by 60000", "limits"}));
  }
  EXPECT_TRUE(throws([] { decode(png_bytes(0x7FFFFFFF, 1, "")); }, {}));
}

TEST(Pictures, J4_EveryCutIsFoundAndAnAppendixIsNot) {
  for (const char* name : {"plain.jpg", "progressive.jpg", "turned_6.jpg", "interlaced.png"}) {
    const std::string file = picture_file(name);
    const Tensor whole = bytes_of(decode(file));
    for (size_t size = 0; size < file.size(); ++size) {
      try {
        check(file.substr(0, size));
        EXPECT_TRUE(same_bits(bytes_of(decode(file.substr(0, size))), whole)) << name << size;
        EXPECT_GE(size + 2, file.size()) << name;
      } catch (const InputError&) {
      }
    }
    EXPECT_NO_THROW(check(file + "a video"));
    EXPECT_TRUE(same_bits(bytes_of(decode(file + "a video")), whole));
  }
}

TEST(Pictures, J6_ResizingGivesPillowsBytes) {
  const Tensor bytes = expected_of_pictures()["noise"];
  const std::string own_variant = cpu_variant();
  int cases = 0;
  for (const std::string& variant : {std::string("baseline"), own_variant}) {
    kernels::use_cpu_variant(variant);
    for (const auto& [key, pillows] : expected_of_pictures()) {
      if (!key.starts_with("resized.")) continue;
      Preprocessing how{.mean = {0, 0, 0}, .deviation = {1, 1, 1}};
      std::istringstream(key.substr(8)) >> how.size >> how.crop_share;
      how.squashes = key.find("squash") != key.npos;
      how.filter = key.ends_with("bicubic") ? Filter::bicubic : Filter::bilinear;
      const Picture noise =
          picture_of(key.find("tall") == key.npos ? bytes : bytes.reshape({94, 31, 3}));
      EXPECT_TRUE(same_bits(prepare(noise, how), pillows.to(DType::f32) / 255)) << key << variant;
      ++cases;
    }
  }
  EXPECT_EQ(cases, 32);
}

TEST(Pictures, SliversAndSinglePixelsAreResizedToo) {
  Generator random;
  for (const Shape& shape : {Shape{1, 1, 3}, Shape{1, 9000, 3}, Shape{9000, 2, 3}}) {
    const Picture grey = picture_of(full(shape, 51, DType::u8));
    for (const Augment augment : {Augment::none, Augment::crop}) {
      const Preprocessing how{
          .size = 12, .filter = Filter::bicubic, .mean = {}, .deviation = {1, 1, 1}};
      EXPECT_TRUE(close(prepare(grey, how, augment, random), full({3, 12, 12}, 0.2)));
    }
  }
}

TEST(Pictures, ConfigKeepsWhatItDoesNotKnow) {
  Config config = Config::from_json(
      R"({"architecture": "resnet18", "num_features": 512, "pretrained_cfg": {"license": "mit",
          "input_size": [3, 160, 160], "interpolation": "bicubic", "mean": [0.5, 0.25, 0.1]}})",
      "given");
  config.classes = {"cat", "\"é\""};
  const Config again = Config::from_json(config.to_json(), "saved");
  EXPECT_EQ(again.classes, config.classes);
  EXPECT_EQ(again.preprocessing.size, 160);
  EXPECT_TRUE(contains(again.preprocessing.describe(), {"bicubic", "[0.5, 0.25, 0.1]"}));
  EXPECT_TRUE(contains(again.original, {"num_features", "license", "\"num_classes\": 2"}));
  EXPECT_TRUE(
      throws([] { Config::from_json(R"({"architecture": "", "std": [1, 0, 1]})", "given"); },
             {"given", "deviation"}));
}

TEST(PictureFolders, J3_LitterIsIgnoredAndClassesMatchByName) {
  const TempDir root;
  const std::string png = picture_file("plain.png");
  for (const char* name :
       {"train/2/b.PNG", "train/2/deeper/a.jpeg", "train/10/a.webp", "train/é/a.png",
        "train/.ipynb_checkpoints/a.png", "train/__MACOSX/2/a.png", "train/2/.thumbs/a.png",
        "train/2/a.png.bak", "test/e\u0301/z.png"}) {
    write_under(root / name, png);
  }
  for (const char* name :
       {"train/2/._b.PNG", "train/.DS_Store", "train/10/Thumbs.db", "train/a.txt"})
    write_under(root / name, "litter");
  fs::create_directory_symlink(root / "train", root / "train/2/loop");
  mkfifo((root / "train/2/pipe.png").c_str(), 0600);

  Lines notices;
  const Listing train = list_classes(root / "train", notices);
  EXPECT_EQ(train.classes, (Lines{"10", "2", "é"}));
  EXPECT_EQ(names_in(train), (Lines{"10/a.webp 0", "2/b.PNG 1", "2/deeper/a.jpeg 1", "é/a.png 2"}));
  EXPECT_EQ(names_in(list_classes(root / "test", notices, train.classes)),
            Lines{"e\u0301/z.png 2"});
  EXPECT_EQ(notices, Lines());

  EXPECT_TRUE(
      throws([&] { list_classes(root.path(), notices); }, {"parts of a set", "--test-data"}));
  write_under(root / "test/dog/a.png", png);
  EXPECT_TRUE(throws([&] { list_classes(root / "test", notices, train.classes); },
                     {"\"dog\"", "none of the 3"}));
  fs::create_directory(root / "train/empty");
  EXPECT_TRUE(throws([&] { list_classes(root / "train", notices); }, {"empty", "no readable"}));
}

TEST(PictureFolders, J4_BadFilesAreNamedBeforeTheFirstStep) {
  const TempDir root;
  write_colours(root.path(), 30);
  Lines notices;
  const Listing sound = list_classes(root.path(), notices);
  write_file(root / "red/empty.jpg", "");
  write_file(root / "red/cut\x1B.jpg", picture_file("plain.jpg").substr(0, 400));
  write_file(root / "blue/page.png", "<html>");
  fs::create_symlink(root / "nothing", root / "blue/link.png");
  const Listing listing = list_classes(root.path(), notices);
  EXPECT_EQ(names_in(listing), names_in(sound));
  EXPECT_EQ(listing.fingerprint, sound.fingerprint);
  ASSERT_EQ(notices.size(), 1);
  EXPECT_TRUE(contains(
      notices[0],
      {"skipped 4 of 94 files", "red/empty.jpg: it is empty", "red/cut\\x1b.jpg: it is cut short",
       "blue/page.png: it is neither", "blue/link.png: it cannot be read"}));
  fs::copy_file(root / "red/1.png", root / "red/0.png", fs::copy_options::overwrite_existing);
  EXPECT_NE(list_classes(root.path(), notices).fingerprint, sound.fingerprint);
}

TEST(PictureFolders, J4_DamageThatShowsLateCostsOnePicture) {
  const TempDir root;
  write_colours(root.path(), 2);
  std::string damaged = read_file(root / "blue/1.png");
  damaged[damaged.size() / 2] ^= 1;
  write_file(root / "blue/1.png", damaged);
  Lines unused;
  const PictureDataset set(list_classes(root.path(), unused), {.size = 8});
  Notices notices;
  Generator random;
  for (int time = 0; time < 2; ++time)
    EXPECT_EQ(serialize_safetensors(set.get(1, random)), serialize_safetensors(set.get(2, random)));
  const std::string told = notices.take();
  EXPECT_TRUE(contains(told, {"skipped", "blue/1.png", "libpng"}));
  EXPECT_EQ(std::count(told.begin(), told.end(), '\n'), 1);

  const PictureDataset unlabelled(list_pictures(root.path()), {.size = 8});
  EXPECT_TRUE(std::isnan(unlabelled.get(1, random)["x"].to_vector()[0]));
  for (const char* name : {"red", "green", "blue"}) fs::remove_all(root / name);
  EXPECT_TRUE(throws([&] { set.get(0, random); }, {"6 pictures in a row"}));
}

TEST(PictureFolders, J7_CropsChangeWithTheEpochAlone) {
  const TempDir root;
  write_colours(root.path(), 4);
  Lines notices;
  const auto epoch = [&](Augment augment, int64_t number, int ranks = 1, int workers = 0) {
    const auto set = std::make_shared<PictureDataset>(list_classes(root.path(), notices),
                                                      Preprocessing{.size = 8}, augment);
    std::vector<Tensor> shares;
    for (int rank = 0; rank < ranks; ++rank) {
      nn::DataLoader loader(
          set, {.batch_size = 12, .shuffle = false, .shard = {rank, ranks}, .workers = workers});
      loader.seek(number);
      shares.push_back(loader.next()["x"]);
    }
    return cat(shares);
  };
  const Tensor first = epoch(Augment::crop, 0), second = epoch(Augment::crop, 1);
  EXPECT_TRUE(same_bits(epoch(Augment::crop, 1, 5, 3), second));
  const Tensor plain = epoch(Augment::none, 0), flipped = epoch(Augment::flip, 0);
  EXPECT_TRUE(same_bits(epoch(Augment::none, 1), plain));
  int mirrored = 0;
  for (int64_t row = 0; row < 12; ++row) {
    EXPECT_FALSE(same_bits(first[row], second[row]));
    if (same_bits(flipped[row], plain[row])) continue;
    EXPECT_TRUE(same_bits(flipped[row].select(2, 0), plain[row].select(2, 7)));
    ++mirrored;
  }
  EXPECT_GT(mirrored, 0);
  EXPECT_LT(mirrored, 12);
}

}  // namespace
}  // namespace lockstep::test
