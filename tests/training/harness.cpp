#include "tests/training/harness.h"

#include <cstdlib>
#include <sstream>

namespace lockstep::test {
namespace {

constexpr const char* kSharedFolderVariable = "TRAINING_TEST_FOLDER";

nn::Linear& add_seeded_linear(nn::Module& owner, const char* name, int64_t in, int64_t out) {
  manual_seed(static_cast<uint64_t>(in));
  return owner.add<nn::Linear>(name, in, out);
}

testing::AssertionResult each_close(const nn::Module& model, const nn::Module& reference,
                                    Tensor (Tensor::*part)() const) {
  const NamedTensors wanted = reference.named_parameters();
  for (const auto& [name, value] : model.named_parameters()) {
    const Tensor actual = (value.*part)(), expected = (wanted[name].*part)();
    if (actual.defined() != expected.defined()) {
      return testing::AssertionFailure() << name << " is defined on one side only";
    }
    if (!actual.defined()) continue;
    if (testing::AssertionResult result = close(actual, expected); !result)
      return result << " in " << name;
  }
  return testing::AssertionSuccess();
}

}  // namespace

void on_ranks([[maybe_unused]] const std::vector<int>& world_sizes,
              const std::function<void(Group)>& body, [[maybe_unused]] const Env& env) {
  if (std::getenv(kSharedFolderVariable) != nullptr) {
    body(dist::init_process_group({.device = "cpu"}));
    return;
  }
#ifdef _WIN32
  FAIL() << "on Windows this program is only a rank; ./dev windows starts the jobs";
#else
  const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
  const std::string filter =
      std::string("--gtest_filter=") + test.test_suite_name() + "." + test.name();
  const TempDir folder;
  Env variables = env;
  variables[kSharedFolderVariable] = folder.path();
  for (int world_size : world_sizes) {
    Ranks ranks(world_size, {program("training_test"), filter}, variables);
    int rank = 0;
    for (const Outcome& outcome : ranks.wait()) {
      EXPECT_TRUE(outcome.code == 0 && contains(outcome.out, {"[  PASSED  ] 1 test"}))
          << "rank " << rank << " of " << world_size << ": " << outcome;
      ++rank;
    }
  }
#endif
}

std::filesystem::path shared_folder() { return std::getenv(kSharedFolderVariable); }

testing::AssertionResult same_as_in_first_job(Group group, const std::string& name,
                                              const std::string& bytes) {
  const std::filesystem::path path = shared_folder() / name;
  if (group.rank() == 0 && !exists(path)) write_file(path, bytes);
  group.barrier();
  if (read_file(path) == bytes) return testing::AssertionSuccess();
  return testing::AssertionFailure() << name << " differs from the first job's";
}

Net::Net(double dropout)
    : fc1(add_seeded_linear(*this, "fc1", 6, 9)),
      fc2(add_seeded_linear(*this, "fc2", 9, 3)),
      drop(add<nn::Dropout>("drop", dropout)) {}

dist::Loss Net::loss(const nn::Batch& batch) {
  return {cross_entropy((*this)(batch["x"]), batch["y"]), static_cast<double>(batch.rows)};
}

nn::Batch net_rows(int64_t count, uint64_t seed) {
  Generator random(seed);
  return {{{"x", randn({count, 6}, random)},
           {"y", randint(0, 3, {count}, random)},
           {"row", arange(count)}},
          count,
          0,
          count};
}

std::shared_ptr<const nn::Dataset> as_dataset(const nn::Batch& rows) {
  std::vector<nn::TensorDataset::Field> fields;
  for (const auto& [name, value] : rows) fields.push_back({name, value});
  return std::make_shared<nn::TensorDataset>(fields);
}

nn::Batch rows_of(const nn::Batch& all, int64_t begin, int64_t end) {
  nn::Batch part{{}, end - begin, begin, all.rows};
  for (const auto& [name, value] : all) part.set(name, value.slice(0, begin, end));
  return part;
}

nn::Batch share_of(const nn::Batch& all, Group group) {
  const auto [first, rows] = nn::Shard{group.rank(), group.world_size()}.share_of(all.rows);
  return rows_of(all, first, first + rows);
}

testing::AssertionResult same_weights(const nn::Module& model, const nn::Module& reference) {
  return each_close(model, reference, &Tensor::detach);
}

testing::AssertionResult same_gradients(const nn::Module& model, const nn::Module& reference) {
  return each_close(model, reference, &Tensor::grad);
}

#ifndef _WIN32
Args train_command(const std::string& words, const std::filesystem::path& out, const Args& more) {
  Args command{program("lockstep"), "train", "--device", "cpu", "--out", out};
  std::istringstream stream(words);
  for (std::string word; stream >> word;) command.push_back(word);
  command.insert(command.end(), more.begin(), more.end());
  return command;
}
#endif

double json_value(const std::string& json, const std::string& key) {
  const size_t at = json.find('"' + key + "\": ");
  if (at == std::string::npos) throw Error("no " + key + " in " + json);
  return std::stod(json.substr(at + key.size() + 4));
}

}  // namespace lockstep::test
