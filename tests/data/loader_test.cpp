#include "lockstep/nn/data/loader.h"

#include <algorithm>
#include <atomic>
#include <map>
#include <thread>

#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/detail/backend.h"
#include "tests/support/expect.h"

namespace lockstep::test {
namespace {

using Ids = std::vector<int64_t>;

std::shared_ptr<const nn::Dataset> numbered(int64_t count) {
  return std::make_shared<nn::TensorDataset>(nn::TensorDataset({{"id", arange(count)}}));
}

std::shared_ptr<const nn::Dataset> with_noise(int64_t count) {
  return nn::transformed(numbered(count), [](nn::Sample sample, Generator& random) {
    sample.set("noise", rand({2}, random));
    return sample;
  });
}

Ids epoch_of(nn::DataLoader& loader) {
  Ids ids;
  for (const nn::Batch& batch : loader)
    for (int64_t id : batch["id"].to_vector<int64_t>()) ids.push_back(id);
  return ids;
}

TEST(Loader, VisitsEverySampleOnceInANewOrderEachEpoch) {
  for (int64_t count : {1, 2, 3, 50, 256, 257, 1025}) {
    nn::DataLoader loader(numbered(count), {.batch_size = 7, .seed = 3});
    nn::DataLoader other_seed(numbered(count), {.batch_size = 7, .seed = 4});
    nn::DataLoader other_size(numbered(count), {.batch_size = 100, .seed = 3});
    Ids first = epoch_of(loader), second = epoch_of(loader);
    EXPECT_EQ(loader.epoch(), 2);
    EXPECT_EQ(first, epoch_of(other_size));
    EXPECT_TRUE(count < 50 || (first != second && first != epoch_of(other_seed)));
    for (Ids* ids : {&first, &second}) {
      std::sort(ids->begin(), ids->end());
      EXPECT_EQ(*ids, arange(count).to_vector<int64_t>());
    }
  }
}

TEST(Loader, AllOrdersAreEquallyLikely) {
  nn::DataLoader loader(numbered(4), {.batch_size = 4});
  std::map<Ids, int> counts;
  for (int epoch = 0; epoch < 2400; ++epoch) ++counts[epoch_of(loader)];
  double chi_squared = 0;
  for (const auto& [order, count] : counts) chi_squared += (count - 100) * (count - 100) / 100.0;
  EXPECT_EQ(counts.size(), 24u);
  EXPECT_LT(chi_squared, 50);  // The 99.9th percentile, at 23 degrees of freedom.
}

// Checkpoints store only a position, so the order is part of their format.
TEST(Loader, TheOrderNeverChanges) {
  nn::DataLoader loader(numbered(1000), {.batch_size = 5, .seed = 1});
  loader.seek(203);
  EXPECT_EQ(loader.next()["id"].to_vector<int64_t>(), (Ids{757, 167, 703, 335, 39}));
}

TEST(Loader, CanKeepTheFileOrderAndDropTheShortBatch) {
  nn::DataLoader loader(numbered(5), {.batch_size = 2, .shuffle = false, .drop_last = true});
  EXPECT_EQ(epoch_of(loader), (Ids{0, 1, 2, 3}));
  nn::DataLoader part(nn::subset(numbered(9), {8, 2, 5}), {.batch_size = 2, .shuffle = false});
  EXPECT_EQ(epoch_of(part), (Ids{8, 2, 5}));
}

void expect_shares_make_up(const nn::Batch& whole, int64_t position, nn::Shard shard) {
  int64_t next_row = 0;
  for (shard.index = 0; shard.index < shard.count; ++shard.index) {
    nn::DataLoader loader(with_noise(23), {.batch_size = 10, .shard = shard});
    loader.seek(position);
    for (const nn::Batch& piece : loader.next_micro_batches()) {
      ASSERT_EQ(piece.first_row, next_row);
      EXPECT_EQ(piece.global_rows, whole.rows);
      EXPECT_LE(piece.rows, shard.micro_batch);
      EXPECT_TRUE(!shard.aligned || piece.rows == 0 || piece.first_row % shard.micro_batch == 0);
      for (const auto& [name, value] : whole)
        EXPECT_TRUE(same_bits(piece[name], value.slice(0, next_row, next_row + piece.rows)));
      next_row += piece.rows;
    }
  }
  EXPECT_EQ(next_row, whole.rows);
}

TEST(Loader, SharesAreTheGlobalBatchWithTheSameRandomNumbers) {
  nn::DataLoader alone(with_noise(23), {.batch_size = 10});
  for (int64_t position = 0; position < 5; ++position) {
    const nn::Batch whole = alone.next();
    for (int count : {1, 2, 3, 4, 12})
      for (bool aligned : {false, true})
        expect_shares_make_up(whole, position, {0, count, 3, aligned});
  }
}

std::vector<int64_t> rows_of_shares(nn::Shard shard, int64_t global_rows) {
  std::vector<int64_t> rows;
  for (shard.index = 0; shard.index < shard.count; ++shard.index)
    rows.push_back(shard.share_of(global_rows).rows);
  return rows;
}

TEST(Loader, WeightsAndTheGranuleDecideTheCut) {
  using Rows = std::vector<int64_t>;
  EXPECT_EQ(rows_of_shares({.count = 2, .weights = {3, 1}}, 64), (Rows{48, 16}));
  EXPECT_EQ(rows_of_shares({.count = 3, .weights = {0, 1, 2}}, 10), (Rows{0, 3, 7}));
  EXPECT_EQ(rows_of_shares({0, 2, 8, true, {100, 290}}, 61), (Rows{16, 45}));
  EXPECT_EQ(rows_of_shares({.count = 3, .granule = 4}, 18), (Rows{8, 8, 2}));
  for (int64_t rows = 0; rows < 40; ++rows) {
    EXPECT_EQ(rows_of_shares({.count = 3, .weights = {7, 7, 7}}, rows),
              rows_of_shares({.count = 3}, rows));
  }
  nn::DataLoader alone(with_noise(23), {.batch_size = 10});
  for (int64_t position = 0; position < 3; ++position)
    expect_shares_make_up(alone.next(), position, {0, 3, 4, position == 1, {5, 0, 2}, 2});

  const auto refused = [](const nn::Shard& shard, const char* words) {
    return throws([&] { shard.share_of(8); }, {words});
  };
  EXPECT_TRUE(refused({.count = 2, .weights = {1}}, "1 weights for 2 shards"));
  EXPECT_TRUE(refused({.count = 2, .weights = {0, 0}}, "not all 0"));
  EXPECT_TRUE(refused({.count = 2, .weights = {-1, 2}}, "from -1 to 2"));
  EXPECT_TRUE(refused({.micro_batch = 6, .granule = 4}, "divide micro_batch"));
}

TEST(Loader, EachSampleGetsNewRandomNumbersEachEpoch) {
  nn::DataLoader loader(with_noise(2), {.batch_size = 2, .shuffle = false});
  const Tensor first = loader.next()["noise"];
  EXPECT_FALSE(same_bits(first[0], first[1]));
  EXPECT_FALSE(same_bits(first, loader.next()["noise"]));
}

TEST(Loader, WorkersChangeNothing) {
  nn::DataLoader inline_loader(with_noise(23), {.batch_size = 4});
  nn::DataLoader threaded(with_noise(23), {.batch_size = 4, .workers = 4});
  for (int step = 0; step < 60; ++step) {
    for (nn::DataLoader* loader : {&inline_loader, &threaded}) {
      if (step % 20 == 19) loader->seek(step / 3);
      if (step == 30) loader->set_shard({1, 2, 1});
    }
    const auto take = [&](nn::DataLoader& loader) {
      return step % 7 == 0 ? loader.next_micro_batches().back() : loader.next();
    };
    ASSERT_TRUE(same_bits(take(threaded)["noise"], take(inline_loader)["noise"])) << step;
  }
}

TEST(Loader, WorkersAreThreadsThatMayNotUseTheGpu) {
  const auto caller = std::this_thread::get_id();
  std::atomic<int> elsewhere = 0, unguarded = 0;
  const auto watched = nn::transformed(numbered(8), [&](nn::Sample sample, Generator&) {
    elsewhere += std::this_thread::get_id() != caller;
    unguarded += !kernels::HostOnlyScope::active();
    return sample;
  });
  nn::DataLoader loader(watched, {.batch_size = 2, .workers = 4});
  epoch_of(loader);
  EXPECT_GE(elsewhere, 8);
  EXPECT_EQ(unguarded, 0);
  EXPECT_FALSE(kernels::HostOnlyScope::active());

  const auto on_gpu = nn::transformed(numbered(8), [](const nn::Sample&, Generator&) {
    return nn::Sample{{"x", from_blob(nullptr, {0}, DType::f32, Device::cuda)}};
  });
  EXPECT_TRUE(throws([&] { nn::DataLoader(on_gpu, {.workers = 1}).next(); }, {"\"x\" on the GPU"}));
}

TEST(Loader, AnErrorArrivesWithItsBatch) {
  const auto faulty = nn::transformed(numbered(4), [](nn::Sample sample, Generator&) {
    if (sample["id"].item<int>() == 1) throw InputError("sample 1 is unreadable");
    return sample;
  });
  for (int workers : {0, 3}) {
    nn::DataLoader loader(faulty, {.shuffle = false, .workers = workers});
    EXPECT_EQ(loader.next()["id"].item<int>(), 0);
    EXPECT_THROW(loader.next(), InputError);
    EXPECT_EQ(loader.next()["id"].item<int>(), 2);
  }
}

TEST(Loader, RefusesBadOptions) {
  EXPECT_TRUE(throws([] { nn::DataLoader(numbered(0), {}); }, {"no samples"}));
  EXPECT_TRUE(throws([] { nn::DataLoader(numbered(3), {.batch_size = 0}); }, {"batch_size"}));
  EXPECT_TRUE(throws([] { nn::DataLoader(numbered(3), {.shard = {2, 2}}); }, {"shard 2 of 2"}));
  EXPECT_TRUE(throws([] { nn::DataLoader(numbered(3), {.batch_size = 4, .drop_last = true}); },
                     {"leaves no batch"}));
  EXPECT_TRUE(throws([] { nn::subset(numbered(3), {3}); }, {"sample 3 of a dataset of 3"}));
  EXPECT_TRUE(throws([] { nn::TensorDataset({{"x", zeros({3})}, {"y", zeros({4})}}); },
                     {"3 rows", "has 4"}));
}

// From here to the end of load_sentences, docs/data.md quotes this code.
struct Sentences : nn::Dataset {
  std::vector<std::vector<int64_t>> tokens;

  int64_t size() const override { return std::ssize(tokens); }
  nn::Sample get(int64_t index, Generator&) const override {
    return {{"tokens", tensor(tokens[index])}};
  }
};

NamedTensors pad(const std::vector<nn::Sample>& samples) {
  int64_t longest = 0;
  for (const nn::Sample& sample : samples) longest = std::max(longest, sample["tokens"].size(0));
  const Tensor padded = full({std::ssize(samples), longest}, -100, DType::i64);
  for (int64_t row = 0; row < padded.size(0); ++row) {
    const Tensor& tokens = samples[row]["tokens"];
    padded[row].slice(0, 0, tokens.size(0)).copy_(tokens);
  }
  return {{"tokens", padded}};
}

nn::DataLoader load_sentences(std::shared_ptr<Sentences> sentences, int rank, int world_size) {
  return {sentences, {.batch_size = 64, .shard = {rank, world_size}, .workers = 2, .collate = pad}};
}

TEST(Loader, TakesUsersOwnDatasetsAndCollation) {
  const auto sentences = std::make_shared<Sentences>();
  sentences->tokens = {{1, 2, 3}, {4}};
  const Tensor padded = load_sentences(sentences, 0, 1).next()["tokens"];
  EXPECT_EQ(padded.shape(), (Shape{2, 3}));
  EXPECT_EQ(sum(padded).item<int>(), 10 - 200);
  EXPECT_EQ(load_sentences(sentences, 2, 3).next()["tokens"].size(0), 0);
  EXPECT_TRUE(throws([&] { nn::DataLoader(sentences, {.batch_size = 2}).next(); },
                     {"\"tokens\"", "i64[3]", "i64[1]", "collate"}));

  const uint64_t before = sentences->fingerprint();
  sentences->tokens[1] = {5};
  EXPECT_NE(sentences->fingerprint(), before);
}

TEST(Dataset, FingerprintsSeeOneChangedValue) {
  const auto fingerprint = [](const Tensor& x) {
    return nn::TensorDataset({{"x", x}}).fingerprint();
  };
  const Tensor x = zeros({1000, 100}), changed = x.clone();
  EXPECT_EQ(fingerprint(x), fingerprint(changed));
  changed[777][33].fill_(1);
  EXPECT_NE(fingerprint(x), fingerprint(changed));
  EXPECT_NE(fingerprint(x), fingerprint(x.reshape({100, 1000})));
  EXPECT_NE(nn::subset(numbered(5), {0, 1})->fingerprint(),
            nn::subset(numbered(5), {0, 2})->fingerprint());
}

}  // namespace
}  // namespace lockstep::test
