#pragma once

#include <gtest/gtest.h>

#include <chrono>
#include <cstdio>
#include <cstdlib>
#include <functional>
#include <string>
#include <vector>

#include "lockstep/kernels/error.h"
#include "lockstep/tensor/file.h"
#include "lockstep/tensor/random.h"

// Damages good files at random. A reader must give data that can be used, or an InputError.
// LOCKSTEP_FUZZ_SECONDS=60 gives each reader that long; LOCKSTEP_FUZZ_SEED picks other damage.
namespace lockstep::test {

using Texts = std::vector<std::string>;

inline void damage(std::string& file, const Texts& words, Generator& random) {
  const size_t at = random.next() % (file.size() + 1), length = 1 + random.next() % 8;
  const std::string& word = words[random.next() % words.size()];
  switch (random.next() % 8) {
    case 0:
      return void(file.replace(at, 1, 1, static_cast<char>(random.next())));
    case 1:
      return void(file.erase(at, length));
    case 2:
      return void(file.insert(at, file.substr(random.next() % (file.size() + 1), 4 * length)));
    case 3:
      return file.resize(random.next() % 4 == 0 ? at : file.size());
    case 4:
      return void(file.replace(at, word.size(), word));
    case 5:
      return void(file.insert(at, word));
    default:  // Changes a size, an offset or a value, and leaves the syntax whole.
      if (const size_t digit = file.find_first_of("0123456789", at); digit != file.npos)
        file[digit] = static_cast<char>('0' + random.next() % 10);
  }
}

inline uint64_t fuzz_setting(const char* name) {
  const char* text = std::getenv(name);
  return text == nullptr ? 0 : std::strtoull(text, nullptr, 10);
}

inline void fuzz(const Texts& seeds, const Texts& words,
                 const std::function<void(const Bytes&)>& read, int64_t least_files = 3000) {
  using Clock = std::chrono::steady_clock;
  const auto end = Clock::now() + std::chrono::seconds(fuzz_setting("LOCKSTEP_FUZZ_SECONDS"));
  Generator random(fuzz_setting("LOCKSTEP_FUZZ_SEED"));
  int64_t tried = 0, accepted = 0;
  for (; tried < least_files || Clock::now() < end; ++tried) {
    std::string file = seeds[random.next() % seeds.size()];
    for (uint64_t count = 1 + random.next() % 4; count > 0; --count) damage(file, words, random);
    try {
      read(Bytes::copy_of(file));
      ++accepted;
    } catch (const InputError&) {
    } catch (const std::exception& error) {
      FAIL() << error.what() << " for " << testing::PrintToString(file);
    }
  }
  EXPECT_GT(accepted, tried / 100) << "too few files get past the first checks to test the rest";
  EXPECT_LT(accepted, tried);
  std::printf("%s files, of which %s were read\n", std::to_string(tried).c_str(),
              std::to_string(accepted).c_str());
}

}  // namespace lockstep::test
