// The readers of arrays and tables, on damaged files.
#include <cmath>

#include "apps/data/table/encode.h"
#include "lockstep/nn/data/idx.h"
#include "lockstep/nn/data/loader.h"
#include "lockstep/tensor/npy.h"
#include "lockstep/tensor/safetensors.h"
#include "tests/data/files.h"
#include "tests/support/expect.h"
#include "tests/support/files.h"
#include "tests/support/fuzz.h"

namespace lockstep::test {
namespace {

using namespace std::string_literals;

void use_array(const StoredArray& array) {
  EXPECT_EQ(array.tensor().clone().shape(), array.shape());
  if (!array.shape().empty() && array.shape()[0] > 0)
    array.row_range(array.shape()[0] - 1, 1, DType::f32);
}

TEST(Fuzz, Safetensors) {
  const Texts words = {"{",
                       "}",
                       "[",
                       "]",
                       ",",
                       "\"",
                       "null",
                       "-1",
                       "1e9",
                       "0,",
                       "U64",
                       "\\u0000",
                       "\"shape\":[],",
                       "18446744073709551615",
                       "4294967296,",
                       "\xFF\xFF\xFF\xFF"};
  const auto read = [](const Bytes& file) {
    const Safetensors contents = parse_safetensors(file, "fuzz");
    const Bytes again = Bytes::copy_of(serialize_safetensors(contents.tensors, contents.metadata));
    EXPECT_EQ(parse_safetensors(again, "again").tensors.size(), contents.tensors.size());
  };
  fuzz({read_file(fixture("formats/dtypes.safetensors")),
        read_file(fixture("formats/pair.safetensors"))},
       words, read);
}

TEST(Fuzz, Npy) {
  Texts seeds;
  for (const char* name : {"f4", "f8_big_fortran", "u2_big", "scalar", "u4_version_3"})
    seeds.push_back(read_file(fixture("formats/"s + name + ".npy")));
  seeds.push_back(npy_bytes("{'descr':'<u8','fortran_order':True,'shape':(0,999999999,3)}", 0));
  fuzz(seeds,
       {"'", "(", ")", ",", "True ", "0, ", "u8", "f2", "b1", ">", "L", "9999999999", "\xFF\xFF"},
       [](const Bytes& file) { use_array(parse_npy(file, "fuzz")); });
}

TEST(Fuzz, Idx) {
  const std::string images = idx_bytes(8, {3, 4, 5}, std::string(60, '7'));
  const auto read = [](const Bytes& file) {
    // Damage before compression gets past gzip's checksum.
    const bool compress = file.size() % 8 == 0 && !file.view().starts_with("\x1F");
    use_array(
        nn::parse_idx(compress ? Bytes::copy_of(gzipped(std::string(file.view()))) : file, "fuzz"));
  };
  fuzz({images, gzipped(images), idx_bytes(0x0E, {2, 2}, std::string(32, '1')),
        idx_bytes(0x0B, {0, 1 << 30}, "")},
       {"\0"s, "\0\0\0\0"s, "\0\0\0\1"s, "\xFF\xFF\xFF\xFF", "\x09", "\x0C", "\x0D", "\x1F\x8B"},
       read);
}

void use_table(const Bytes& file) {
  using namespace apps::table;
  Notices notices;
  const Table table(file, "fuzz", {"y"}, notices);
  const TrainingData data = learn_table(table, "y", {}, 0, notices);
  const Schema saved = Schema::from_json(data.schema.to_json(), "schema");
  for (const auto& dataset : {data.train, encode_table(table, saved, false, "auto", notices)})
    for (const nn::Batch& batch : nn::DataLoader(dataset, {.batch_size = 100}))
      for (float value : batch["x"].to_vector()) ASSERT_TRUE(std::isfinite(value));
}

TEST(Fuzz, Csv) {
  const Texts seeds = {
      "a,b,c,y\n1.5,x,2024-01-31,p\n2,\"é,\"\"z\",31 Jan 2024,q\n,x,,p\n-3e2,ß,2/13/2024 1:30,q\n"
      "4,x,2024-03-01T10:00:00+01:00,p\n",
      "Title\r\n\r\nA;B;Y\r\n1,5;$5;0,1\r\n1.234,5;$6;7\r\n(2);($7);NA\r\n3;$8;9\r\n",
      "\xFF\xFE"
      "a\0\t\0y\0\n\0"
      "1\0\t\0=\xD8\0\xDE\n\0"
      "2\0\t\0q\0\n\0"
      "3\0\t\0q\0\n\0"s};
  fuzz(seeds, {",",        ";",   "\t",    "\"",      "\n",     "\r",     " ",      ".",
               "-",        "e99", "e-320", "\0"s,     "\u00A0", "\u0308", "\u200B", "\xEF\xBB\xBF",
               "\xE2\x88", "−",   "１",    "sep=;\n", "Total",  "NaN",    "%"},
       use_table);
}

}  // namespace
}  // namespace lockstep::test
