#include <sys/resource.h>

#include <cmath>
#include <csignal>

#include "lockstep/nn/data/idx.h"
#include "lockstep/tensor/npy.h"
#include "lockstep/tensor/safetensors.h"
#include "tests/data/files.h"
#include "tests/support/expect.h"
#include "tests/support/files.h"

namespace lockstep::test {
namespace {

using namespace std::string_literals;
namespace fs = std::filesystem;

Tensor fixture_floats() { return tensor({1.5, -2, 0, 0.25, 96, -0.125}, {2, 3}); }

// Each file, with a phrase of its error.
using BadFiles = std::vector<std::pair<std::string, std::string_view>>;

template <class Parse>
void expect_refusals(Parse parse, const BadFiles& files) {
  for (const auto& file : files) {
    const auto call = [&] { parse(Bytes::copy_of(file.first), "the-file"); };
    EXPECT_TRUE(throws(call, {"the-file: ", file.second}));
    EXPECT_THROW(call(), InputError) << file.second;
  }
}

template <class Parse>
void expect_every_truncation_refused(Parse parse, std::string_view file) {
  for (size_t size = 0; size < file.size(); ++size)
    EXPECT_THROW(parse(Bytes::copy_of(file.substr(0, size)), "cut"), InputError) << size;
}

TEST(Safetensors, ReadsWhatPyTorchWrote) {
  const auto [tensors, metadata] = load_safetensors(fixture("formats/dtypes.safetensors"));
  for (const char* name : {"f64", "f32", "f16"})
    EXPECT_TRUE(same_bits(tensors[name], fixture_floats())) << name;
  EXPECT_TRUE(same_bits(tensors["bf16"], fixture_floats().to(DType::bf16)));
  const Tensor integers = tensor<int64_t>({1, -2, 0, 3, 127, -128}, {2, 3});
  EXPECT_TRUE(same_bits(tensors["i64"], integers));
  for (const char* name : {"i32", "i16", "i8"})
    EXPECT_TRUE(same_bits(tensors[name], integers.to(DType::i32))) << name;
  EXPECT_TRUE(same_bits(tensors["u8"], tensor<uint8_t>({0, 7, 255})));
  EXPECT_TRUE(same_bits(tensors["bool"], tensor<uint8_t>({1, 0, 1})));
  EXPECT_TRUE(close(tensors["f16_edges"], tensor({0x1p-24, -0x1p-15, 65504, -INFINITY, NAN}), 0));
  EXPECT_TRUE(same_bits(tensors["scalar"], full({}, 3)));
  EXPECT_EQ(tensors["empty"].shape(), (Shape{0, 4}));
  EXPECT_EQ(metadata.at("note"), "é \"quoted\"");
}

TEST(Safetensors, WritesTheReferenceBytesWhateverTheOrderOrStrides) {
  const std::string reference = read_file(fixture("formats/pair.safetensors"));
  const Tensor step = tensor<int64_t>({7});
  const Tensor strided = fixture_floats().transpose(0, 1).contiguous().transpose(0, 1);
  EXPECT_EQ(serialize_safetensors({{"weight", fixture_floats()}, {"step", step}}), reference);
  const TempDir folder;
  save_safetensors(folder / "a", {{"step", step}, {"weight", strided}});
  EXPECT_EQ(read_file(folder / "a"), reference);
}

TEST(Safetensors, KeepsAwkwardNamesAndReadsUnalignedData) {
  const NamedTensors tensors = {{"a\"\\\n é", fixture_floats()}, {"none", zeros({0})}};
  const Bytes shifted =
      Bytes::copy_of(" " + serialize_safetensors(tensors, {{"k", "\t"}})).slice(1);
  const Safetensors read = parse_safetensors(shifted, "memory");
  for (const auto& [name, value] : tensors) EXPECT_TRUE(same_bits(read.tensors[name], value));
  EXPECT_EQ(read.metadata, (Metadata{{"format", "pt"}, {"k", "\t"}}));
  EXPECT_TRUE(throws([] { serialize_safetensors({{"\xFF", zeros({1})}}); }, {"UTF-8"}));
  EXPECT_TRUE(throws([] { serialize_safetensors({{"__metadata__", zeros({1})}}); }, {"named"}));
}

TEST(Safetensors, RefusesLies) {
  const auto entry = [](const char* name, const std::string& shape, const std::string& offsets) {
    return "\""s + name + R"(":{"dtype":"F32","shape":[)" + shape + R"(],"data_offsets":[)" +
           offsets + "]}";
  };
  const auto file = [](const std::string& entries, size_t bytes) {
    return safetensors_bytes("{" + entries + "}", bytes);
  };
  const std::string a = entry("a", "2", "0,8");
  expect_refusals(parse_safetensors,
                  {{file(a, 4), "truncated"},
                   {file(a, 12), "last 4 bytes belong to no tensor"},
                   {file(a + "," + a, 8), "\"a\" twice"},
                   {file(a + "," + entry("b", "2", "4,12"), 12), "the data before it ends at 8"},
                   {file(a + "," + entry("b", "1", "12,16"), 16), "the data before it ends at 8"},
                   {file(entry("a", "3", "0,8"), 8), "needs 12 bytes"},
                   {file(entry("a", "-2", "0,8"), 8), "negative"},
                   {file(entry("a", "4294967296,4294967296", "0,0"), 0), "limit of 2^56"},
                   {file(entry("a", "0,4294967296,4294967296", "0,0"), 0), "limit of 2^56"},
                   {file(entry("a", "1,1,1,1,1,1,1,1,1", "0,4"), 4), "more than 8 dimensions"},
                   {file(entry("a", "2", "0"), 8), "two data_offsets"},
                   {file(entry("a", std::string(100000, '['), "0,8"), 8), "a list is out of place"},
                   {file(R"("a":{"dtype":"F8_E4M3"})", 0), "F8_E4M3"},
                   {file(R"("__metadata__":{"a":1})", 0), "a number is out of place"},
                   {file("\"a\"", 0), "not valid JSON"},
                   {"\0\0\0\0\1\0\0\0{}"s, "the limit is 100000000"},
                   {"version https://git-lfs.github.com/spec/v1", "git lfs pull"},
                   {"PK\3\4 and the rest", "torch.save"}});
  expect_every_truncation_refused(parse_safetensors, file(a, 8));
}

TEST(Npy, ReadsEitherByteOrderAndMemoryOrder) {
  const std::pair<const char*, DType> files[] = {{"f4", DType::f32},
                                                 {"f8_big_fortran", DType::f32},
                                                 {"i8_fortran", DType::i64},
                                                 {"u2_big", DType::i32},
                                                 {"u4_version_3", DType::i64}};
  const Tensor counting = arange(24).reshape({2, 3, 4});
  for (const auto& [name, dtype] : files) {
    const fs::path path = fixture("formats/"s + name + ".npy");
    EXPECT_TRUE(same_bits(load_npy(path), counting.to(dtype))) << name;
    const Tensor picked = open_npy(path).rows(std::vector<int64_t>{1, 0}, DType::f32, 2);
    EXPECT_TRUE(same_bits(picked[0], counting[1].to(DType::f32).mul_(0.5))) << name;
    EXPECT_TRUE(throws([&] { open_npy(path).row_range(1, 2, DType::f32); }, {"the array has 2"}));
  }
  EXPECT_TRUE(same_bits(load_npy(fixture("formats/scalar.npy")), full({}, 3)));
}

TEST(Npy, WritesWhatNumPyWrites) {
  const TempDir folder;
  save_npy(folder / "a.npy", arange(24, DType::bf16).reshape({2, 3, 4}));
  EXPECT_EQ(read_file(folder / "a.npy"), read_file(fixture("formats/f4.npy")));
  for (const Tensor& value : {arange(3), zeros({0, 2}, DType::u8), full({}, 2, DType::i32)}) {
    save_npy(folder / "a.npy", value);
    EXPECT_TRUE(same_bits(load_npy(folder / "a.npy"), value));
  }
}

TEST(Npy, RefusesLies) {
  const auto file = [](const std::string& type, const std::string& shape, size_t bytes) {
    return npy_bytes("{'descr': " + type + ", 'fortran_order': False, 'shape': (" + shape + ")}\n",
                     bytes);
  };
  expect_refusals(parse_npy, {{read_file(fixture("formats/objects.npy")), "pickled"},
                              {file("'<f4'", "1000000000000,", 8), "truncated"},
                              {file("'<f4'", "1,", 8), "needs 4 bytes"},
                              {file("'<f4'", "99999999999999999999,", 0), "expected a size"},
                              {file("'<f4'", "4294967296, 4294967296", 0), "limit of 2^56"},
                              {file("'<c8'", "1,", 8), "<c8"},
                              {file("[('a', '<f4')]", "1,", 4), "named fields"},
                              {npy_bytes("{'descr': '<f4'}", 4), "needs descr"},
                              {"\x93NUMPY\2\0\xFF\xFF\xFF\xFF"s, "the limit is 65535"},
                              {"\x93NUMPY\4\0\0\0\0\0"s, "version is 4"},
                              {"PK\3\4", ".npz"}});
  expect_every_truncation_refused(parse_npy, file("'<f4'", "2,", 8));
}

TEST(Idx, ReadsFoldersGzippedOrNot) {
  const TempDir folder;
  const std::string images = idx_bytes(8, {2, 1, 2}, "\x00\x33\x66\xFF"s);
  write_file(folder / "train-images.idx3-ubyte",
             gzipped(images.substr(0, 6)) + gzipped(images.substr(6)));
  EXPECT_TRUE(throws([&] { nn::load_idx_dataset(folder.path(), nn::Split::train); },
                     {"has no train-labels-idx1-ubyte"}));
  write_file(folder / "train-labels-idx1-ubyte.gz", gzipped(idx_bytes(8, {3}, "\1\2\3")));
  EXPECT_TRUE(throws([&] { nn::load_idx_dataset(folder.path(), nn::Split::train); },
                     {"2 images", "3 labels"}));
  write_file(folder / "train-labels-idx1-ubyte", idx_bytes(8, {2}, "\4\5"));

  const auto dataset = nn::load_idx_dataset(folder.path(), nn::Split::train);
  const NamedTensors batch = *dataset->gather(std::vector<int64_t>{1, 0});
  EXPECT_TRUE(same_bits(batch["x"], tensor({0.4f, 1, 0, 0.2f}, {2, 1, 1, 2})));
  EXPECT_TRUE(same_bits(batch["y"], tensor<int64_t>({5, 4})));
  EXPECT_EQ(dataset->fields()[0].values.dtype(), DType::u8);
  EXPECT_FALSE(nn::has_idx_split(folder.path(), nn::Split::test));
  const Bytes shorts = Bytes::copy_of(idx_bytes(0x0B, {2}, "\x01\x02\xFF\xFE"));
  EXPECT_TRUE(same_bits(nn::parse_idx(shorts, "i16").tensor(), tensor<int32_t>({258, -2})));
}

TEST(Idx, RefusesLies) {
  const std::string good = idx_bytes(8, {4}, "abcd");
  std::string bad_checksum = gzipped(good);
  bad_checksum[bad_checksum.size() - 6] ^= 1;
  expect_refusals(nn::parse_idx,
                  {{idx_bytes(8, {60000, 28, 28}, "abc"), "truncated"},
                   {idx_bytes(8, {~0u, ~0u, ~0u}, ""), "limit of 2^56"},
                   {idx_bytes(7, {1}, "a"), "not an IDX file"},
                   {gzipped(idx_bytes(8, {1 << 30}, "abc")), "bytes of gzip can hold"},
                   {gzipped(idx_bytes(8, {3u << 30}, "")) + std::string(4 << 20, 'x'), "2 GiB"},
                   {gzipped(good + "e"), "more than the 4 bytes"},
                   {bad_checksum, "gzip data is damaged"}});
  expect_every_truncation_refused(nn::parse_idx, good);
  expect_every_truncation_refused(nn::parse_idx, gzipped(good));
}

TEST(Files, AnArrayLargerThanMemoryCostsOnlyTheRowsThatAreRead) {
  constexpr int64_t kRows = int64_t{1} << 35;  // 256 GiB of f64, all of it a hole in the file.
  const TempDir folder;
  const std::string header = npy_bytes(
      "{'descr':'<f8','fortran_order':False,'shape':(" + std::to_string(kRows) + ",)}", 0);
  write_file(folder / "x.npy", header);
  std::error_code error;
  fs::resize_file(folder / "x.npy", header.size() + 8 * kRows, error);
  if (error) GTEST_SKIP() << "this file system has no room or no sparse files: " << error.message();
  const nn::TensorDataset dataset({{"x", open_npy(folder / "x.npy")}});
  EXPECT_EQ(dataset.size(), kRows);
  EXPECT_TRUE(same_bits((*dataset.gather(std::vector<int64_t>{0, kRows - 1}))["x"], zeros({2})));
}

TEST(Files, MappedTensorsAreTheCallersOwn) {
  const TempDir folder;
  save_safetensors(folder / "a", {{"x", ones({1 << 19})}});
  const Tensor mapped = load_safetensors(folder / "a").tensors["x"];
  mapped.slice(0, 0, 1).fill_(5);
  EXPECT_EQ(load_safetensors(folder / "a").tensors["x"][0].item(), 1);
  save_safetensors(folder / "a", {});
  EXPECT_EQ(mapped[0].item(), 5);
  EXPECT_EQ(mapped[-1].item(), 1);
}

TEST(Files, AFailedWriteKeepsTheOldFile) {
  const TempDir folder;
  write_file(folder / "a.partial", "left by a killed writer");
  write_file_atomically(folder / "a", "old");

  rlimit usual{};
  getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit full_disk{100, usual.rlim_max};
  const auto handler = signal(SIGXFSZ, SIG_IGN);
  setrlimit(RLIMIT_FSIZE, &full_disk);
  const auto refused = throws([&] { write_file_atomically(folder / "a", std::string(200, 'n')); },
                              {"cannot write", "unchanged"});
  setrlimit(RLIMIT_FSIZE, &usual);
  signal(SIGXFSZ, handler);

  EXPECT_TRUE(refused);
  EXPECT_EQ(read_file(folder / "a"), "old");
  EXPECT_FALSE(fs::exists(folder / "a.partial"));
  EXPECT_TRUE(throws([&] { map_file(folder / "none"); }, {"cannot read", "No such file"}));
  EXPECT_TRUE(throws([&] { map_file(folder.path()); }, {"cannot read", "directory"}));
}

}  // namespace
}  // namespace lockstep::test
