#include "lockstep/nn/data/loader.h"

#include <algorithm>
#include <numeric>

#include "lockstep/autograd/autograd.h"
#include "lockstep/kernels/detail/activity.h"
#include "lockstep/nn/data/detail/permutation.h"
#include "lockstep/nn/data/detail/prefetcher.h"
#include "lockstep/tensor/detail/raw.h"

namespace lockstep::nn {
namespace {

constexpr int kMostLoaderWorkers = 1024, kDeepestPrefetch = 1024;

// What the seed is used for. Each use gets its own key.
enum LoaderSalt : uint64_t { kOrderSalt = 0x6F72646572, kSampleSalt = 0x73616D706C65 };

void require_valid_shard(const Shard& shard) {
  LOCKSTEP_REQUIRE(shard.index >= 0 && shard.index < shard.count,
                   "DataLoader: there is no shard {} of {}", shard.index, shard.count);
  LOCKSTEP_REQUIRE(shard.micro_batch >= (shard.aligned ? 1 : 0),
                   "DataLoader: micro_batch is {}, but must be positive", shard.micro_batch);
  LOCKSTEP_REQUIRE(shard.granule > 0 && shard.micro_batch % shard.granule == 0,
                   "DataLoader: granule is {}, but must be positive and divide micro_batch, {}",
                   shard.granule, shard.micro_batch);
  if (shard.weights.empty()) return;
  LOCKSTEP_REQUIRE(std::ssize(shard.weights) == shard.count,
                   "DataLoader: there are {} weights for {} shards", shard.weights.size(),
                   shard.count);
  const auto [least, most] = std::minmax_element(shard.weights.begin(), shard.weights.end());
  LOCKSTEP_REQUIRE(
      *least >= 0 && *most > 0 && *most <= Shard::kMostWeight,
      "DataLoader: the weights range from {} to {}, but must be 0 to {}, and not all 0", *least,
      *most, Shard::kMostWeight);
}

void require_on_host(const NamedTensors& tensors) {
  for (const auto& [name, value] : tensors)
    LOCKSTEP_REQUIRE(value.device() == Device::cpu,
                     "DataLoader: the dataset gave \"{}\" on the GPU, but loading uses host memory "
                     "only. Keep the dataset on the CPU; batches are moved when they are used.",
                     name);
}

int64_t count_pieces(int64_t rows, int64_t piece) { return rows / piece + (rows % piece != 0); }

// Each shard gets the whole units of its part. Those left over go, one by one, to the shard that
// would finish first with one more, if its weight were its speed.
std::vector<int64_t> deal_units(int64_t units, const std::vector<int64_t>& weights) {
  const int64_t total = std::accumulate(weights.begin(), weights.end(), int64_t{0});
  const int64_t rounds = units / total, rest = units % total;  // Apart, so that nothing overflows.
  std::vector<int64_t> dealt;
  for (int64_t weight : weights) dealt.push_back(rest * weight / total);
  for (int64_t n = std::accumulate(dealt.begin(), dealt.end(), int64_t{0}); n < rest; ++n) {
    size_t best = 0;
    for (size_t i = 1; i < weights.size(); ++i) {
      if ((dealt[i] + 1) * weights[best] < (dealt[best] + 1) * weights[i]) best = i;
    }
    ++dealt[best];
  }
  for (size_t i = 0; i < weights.size(); ++i) dealt[i] += rounds * weights[i];
  return dealt;
}

}  // namespace

Shard::Range Shard::share_of(int64_t global_rows) const {
  require_valid_shard(*this);
  const int64_t unit = aligned ? micro_batch : granule, units = count_pieces(global_rows, unit);
  const std::vector<int64_t> dealt = weights.empty() ? weights : deal_units(units, weights);
  const auto start_of = [&](int64_t shard) {
    const int64_t before = dealt.empty()
                               ? units / count * shard + std::min(shard, units % count)
                               : std::accumulate(dealt.begin(), dealt.begin() + shard, int64_t{0});
    return std::min(global_rows, before * unit);
  };
  return {start_of(index), start_of(index + 1) - start_of(index)};
}

struct DataLoader::State {
  std::shared_ptr<const Dataset> dataset;
  LoaderOptions options;
  int64_t samples = 0, batches_per_epoch = 0, position = 0;
  int64_t prefetched_piece = 0;
  std::unique_ptr<detail::Prefetcher> prefetcher;  // Last, so that its threads stop first.

  // The share of the next batch, in pieces of at most `piece` rows; in one piece if that is 0.
  std::vector<Batch> take(int64_t piece) {
    const activity::PhaseScope phase(activity::Phase::loading);
    const int64_t taken = position++;
    if (options.workers == 0) return load(taken, piece);
    if (!prefetcher || piece != prefetched_piece) {
      prefetcher.reset();
      prefetched_piece = piece;
      prefetcher = std::make_unique<detail::Prefetcher>(
          [this, piece](int64_t ahead) { return load(ahead, piece); }, taken, options.workers,
          options.workers * options.prefetch);
    }
    return prefetcher->take();
  }

  // A pure function of its arguments, which is why workers and resuming cannot change a batch.
  std::vector<Batch> load(int64_t batch, int64_t piece) const {
    const kernels::HostOnlyScope host_only;
    const NoGrad no_grad;
    const uint64_t epoch_key = kernels::derive_key(options.seed, batch / batches_per_epoch);
    const detail::Permutation order(samples, kernels::derive_key(epoch_key, kOrderSalt));
    const uint64_t sample_key = kernels::derive_key(epoch_key, kSampleSalt);
    const int64_t start = batch % batches_per_epoch * options.batch_size;
    const int64_t global_rows = std::min(options.batch_size, samples - start);

    const auto load_rows = [&](int64_t first, int64_t rows) {
      std::vector<int64_t> indices(rows);
      for (int64_t i = 0; i < rows; ++i)
        indices[i] = options.shuffle ? order(start + first + i) : start + first + i;
      return Batch{collect(indices, sample_key), rows, first, global_rows};
    };

    const Shard::Range share = options.shard.share_of(global_rows);
    if (share.rows == 0) return {Batch{emptied(load_rows(0, 1)), 0, share.first, global_rows}};
    if (piece == 0 || piece > share.rows) piece = share.rows;
    std::vector<Batch> pieces;
    for (int64_t done = 0; done < share.rows; done += piece)
      pieces.push_back(load_rows(share.first + done, std::min(piece, share.rows - done)));
    return pieces;
  }

  NamedTensors collect(const std::vector<int64_t>& indices, uint64_t sample_key) const {
    std::optional<NamedTensors> batch;
    if (!options.collate) batch = dataset->gather(indices);
    if (!batch) {
      std::vector<Sample> loaded;
      loaded.reserve(indices.size());
      for (int64_t index : indices) {
        Generator random(sample_key, index);
        require_on_host(loaded.emplace_back(dataset->get(index, random)));
      }
      batch = options.collate ? options.collate(loaded) : stack_samples(loaded);
    }
    require_on_host(*batch);
    return std::move(*batch);
  }

  // An empty share borrows its names, dtypes and shapes from a real sample.
  static NamedTensors emptied(const NamedTensors& batch) {
    NamedTensors none;
    for (const auto& [name, value] : batch)
      none.set(name, value.dim() == 0 ? value : raw::slice(value, 0, 0, 0));
    return none;
  }
};

DataLoader::DataLoader(std::shared_ptr<const Dataset> dataset, LoaderOptions options) {
  LOCKSTEP_REQUIRE(dataset, "DataLoader: the dataset is null");
  LOCKSTEP_REQUIRE(options.batch_size > 0, "DataLoader: batch_size is {}, but must be positive",
                   options.batch_size);
  LOCKSTEP_REQUIRE(options.workers >= 0 && options.workers <= kMostLoaderWorkers,
                   "DataLoader: workers is {}, but must be 0 to {}", options.workers,
                   kMostLoaderWorkers);
  LOCKSTEP_REQUIRE(options.prefetch > 0 && options.prefetch <= kDeepestPrefetch,
                   "DataLoader: prefetch is {}, but must be 1 to {}", options.prefetch,
                   kDeepestPrefetch);
  require_valid_shard(options.shard);
  const int64_t samples = dataset->size();
  if (samples <= 0) fail<InputError>("DataLoader: the dataset has no samples");
  const int64_t batches =
      options.drop_last ? samples / options.batch_size : count_pieces(samples, options.batch_size);
  LOCKSTEP_REQUIRE(batches > 0, "DataLoader: drop_last leaves no batch of {} from {} samples",
                   options.batch_size, samples);
  state_ = std::make_unique<State>(State{std::move(dataset), std::move(options), samples, batches});
}

DataLoader::~DataLoader() = default;
DataLoader::DataLoader(DataLoader&&) noexcept = default;
DataLoader& DataLoader::operator=(DataLoader&&) noexcept = default;

const Dataset& DataLoader::dataset() const { return *state_->dataset; }
const LoaderOptions& DataLoader::options() const { return state_->options; }
int64_t DataLoader::batches_per_epoch() const { return state_->batches_per_epoch; }
int64_t DataLoader::position() const { return state_->position; }

void DataLoader::set_shard(const Shard& shard) {
  require_valid_shard(shard);
  state_->prefetcher.reset();
  state_->options.shard = shard;
}

void DataLoader::seek(int64_t position) {
  LOCKSTEP_REQUIRE(position >= 0, "DataLoader: cannot seek to batch {}", position);
  if (position != state_->position) state_->prefetcher.reset();
  state_->position = position;
}

Batch DataLoader::next() { return std::move(state_->take(0).front()); }

std::vector<Batch> DataLoader::next_micro_batches() {
  return state_->take(options().shard.micro_batch);
}

DataLoader::Iterator& DataLoader::Iterator::operator++() {
  batch_ = {};  // Its memory can serve the next one.
  if (loader_->position() % loader_->batches_per_epoch() == 0) {
    loader_ = nullptr;
  } else {
    batch_ = loader_->next();
  }
  return *this;
}

}  // namespace lockstep::nn
