#include <thread>

#include "apps/data/text/mapped_tokens.h"
#include "apps/data/text/text_data.h"
#include "apps/data/text/words.h"
#include "apps/models/language/folder.h"
#include "lockstep/tensor/npy.h"
#include "tests/gpt/fixture.h"

namespace lockstep::apps {
namespace {

using namespace test;
using Tokens = std::vector<int32_t>;

Tokenizer tiny_tokenizer() { return *read_language_settings(tiny_gpt()).tokenizer; }

Tokens word_lengths(std::string_view text) {
  Tokens lengths;
  split_words(text, [&](std::string_view word) { lengths.push_back(std::ssize(word)); });
  return lengths;
}

std::string round_trip(const Tokenizer& tokenizer, std::string_view text) {
  std::string decoded;
  for (const int32_t token : tokenizer.encode(text)) decoded += tokenizer.decode(token);
  return decoded;
}

TEST(Tokenizer, MatchesTransformersOnMixedScriptsEmojiAndWhiteSpace) {
  const Tokenizer tokenizer = tiny_tokenizer();
  const Safetensors answers = gpt_answers();
  int samples = 0;
  for (const auto& [name, text] : answers.metadata) {
    if (!name.starts_with("sample")) continue;
    EXPECT_EQ(word_lengths(text), answers.tensors[name + ".words"].to_vector<int32_t>()) << text;
    EXPECT_EQ(tokenizer.encode(text), answers.tensors[name + ".tokens"].to_vector<int32_t>())
        << text;
    ++samples;
  }
  EXPECT_EQ(samples, 10);
}

TEST(Tokenizer, AnyBytesDecodeToThemselves) {
  const Tokenizer tokenizer = tiny_tokenizer();
  const std::string pool = read_file(gpt_text()) + "\xC0\x80\xED\xA0\x80\xF4\x90\x80\x80\xFF";
  Generator random(1);
  std::string text;
  for (int piece = 0; piece < 5000; ++piece) {
    text += pool.substr(random.next() % pool.size(), random.next() % 12);
  }
  EXPECT_TRUE(round_trip(tokenizer, text) == text);
  EXPECT_TRUE(tokenizer.encode("").empty());
  EXPECT_EQ(word_lengths("ab\xFF\xE7\x92 cd\xE7"), (Tokens{2, 1, 1, 1, 3, 1}));
}

// Each of these would take minutes if anything were quadratic.
TEST(Tokenizer, TakesVeryLongWords) {
  const Tokenizer tokenizer = tiny_tokenizer();
  for (const std::string_view unit : {"the", " ", "\xFF", "<|endoftext"}) {
    std::string text;
    while (text.size() < 300'000) text += unit;
    EXPECT_TRUE(round_trip(tokenizer, text) == text) << unit;
  }
  std::string wide;
  while (wide.size() < kMaxWordBytes) wide += "環";
  EXPECT_EQ(word_lengths(wide), (Tokens{kMaxWordBytes - 1, 3}));
}

TEST(Tokenizer, MergesByRankThenFromTheLeft) {
  Vocabulary vocabulary = Vocabulary::of_bytes();
  vocabulary.tokens.insert(vocabulary.tokens.end(), {"bc", "ab", "aa"});
  vocabulary.merges = {{'b', 'c'}, {'a', 'b'}, {'a', 'a'}};
  vocabulary.added = {{259, "<a>"}, {260, "<a>>"}};
  const Tokenizer tokenizer(vocabulary);
  EXPECT_EQ(tokenizer.encode("abc"), (Tokens{'a', 256}));
  EXPECT_EQ(tokenizer.encode("aaa"), (Tokens{258, 'a'}));
  EXPECT_EQ(tokenizer.encode("a<a>>a<a>"), (Tokens{'a', 260, 'a', 259}));
  EXPECT_TRUE(throws([&] { tokenizer.decode(261); }, {"261", "outside"}));
  vocabulary.merges.push_back({'x', 'y'});
  EXPECT_TRUE(throws([&] { Tokenizer{vocabulary}; }, {"merge 4"}));
}

TEST(TextData, RanksThatTokenizeAtOnceAllGetTheTokensAndLeaveNoFile) {
  const Tokenizer tokenizer = tiny_tokenizer();
  std::string text;
  while (text.size() < 700'000) text += read_file(gpt_text());
  const Tokens expected = tokenizer.encode(text);
  const TempDir scratch;
  const std::string outer = std::filesystem::temp_directory_path();
  setenv("TMPDIR", scratch.path().c_str(), 1);
  std::vector<std::thread> ranks;
  for (int rank = 0; rank < 3; ++rank) {
    ranks.emplace_back([&] {
      EXPECT_TRUE(mapped_tokens(text, tokenizer).tensor().to_vector<int32_t>() == expected);
    });
  }
  for (std::thread& rank : ranks) rank.join();
  EXPECT_TRUE(std::filesystem::is_empty(scratch.path()));
  setenv("TMPDIR", (scratch / "absent").c_str(), 1);
  EXPECT_TRUE(throws([&] { mapped_tokens("text", tokenizer); }, {"absent", "TMPDIR"}));
  setenv("TMPDIR", outer.c_str(), 1);
}

TEST(TextData, EachTokenIsATargetOnceAndTheTailIsHeldOut) {
  TokenWindows train({"counting", arange(103), 103}, /*context=*/5);
  const TokenWindows tail = train.hold_out_tail();
  EXPECT_EQ(train.size(), 18);
  EXPECT_EQ(tail.size(), 2);
  Generator random;
  int64_t next = 0;
  for (const TokenWindows& part : {train, tail}) {
    for (int64_t index = 0; index < part.size(); ++index, next += 5) {
      EXPECT_TRUE(same_bits(part.get(index, random)["x"], arange(5) + next));
      EXPECT_TRUE(same_bits(part.get(index, random)["y"], arange(5) + (next + 1)));
    }
  }
  EXPECT_NE(train.fingerprint(), tail.fingerprint());
  EXPECT_EQ(TokenWindows({"long", arange(10'000), 10'000}, 1).hold_out_tail().size(), 256);
}

TEST(TextData, RefusesWhatIsNoSequenceOfTokens) {
  const TempDir folder;
  const std::string file = folder / "tokens.npy";
  const auto open = [&](const Tensor& tokens) {
    save_npy(file, tokens);
    return open_tokens(file, Tokenizer(), 4);
  };
  EXPECT_EQ(open(tensor<int32_t>({5, 700, 2})).vocabulary, 701);
  EXPECT_TRUE(throws([&] { open(tensor<int64_t>({5, 1, -3})); }, {"-3 at index 2"}));
  EXPECT_TRUE(throws([&] { open(ones({9})); }, {"f32 [9]", "integers"}));
  EXPECT_TRUE(throws([&] { open(arange(6).reshape({2, 3})); }, {"[2, 3]"}));
  EXPECT_TRUE(throws([&] { TokenWindows(open(arange(8)), 4, 2); }, {"8 tokens", "at least 9"}));
  EXPECT_TRUE(throws([&] { open_tokens(folder.path(), Tokenizer(), 4); }, {"is a folder"}));
  EXPECT_TRUE(throws([&] { open_tokens(gpt_text(), std::nullopt, 4); }, {"no tokenizer"}));
}

}  // namespace
}  // namespace lockstep::apps
