// Runs every row of the op table on each of its cases.
#include "tests/ops/table.h"

#include <cmath>
#include <sstream>

#include "lockstep/autograd/autograd.h"
#include "lockstep/autograd/ops.h"
#include "lockstep/kernels/detail/backend.h"
#include "lockstep/kernels/portable.h"
#include "lockstep/tensor/safetensors.h"
#include "tests/ops/device.h"
#include "tests/support/expect.h"
#include "tests/support/files.h"

namespace lockstep::test {
namespace {

const Safetensors& recorded() {
  static const Safetensors file = load_safetensors(fixture("ops.safetensors"));
  return file;
}

std::vector<std::string> split(const std::string& text, char separator) {
  std::vector<std::string> parts;
  std::istringstream stream(text);
  for (std::string part; std::getline(stream, part, separator);) {
    if (!part.empty()) parts.push_back(part);
  }
  return parts;
}

// These four mirror make_ops.py.
int64_t pattern(int64_t i, int64_t salt) {
  return (i * 37 + i / 101 * (i / 101 + salt) + salt * 11) % 101;
}

float pattern_float(int64_t i, int salt) {
  return static_cast<float>((static_cast<double>(pattern(i, salt)) - 49.75 + salt % 2 * 0.5) / 31);
}

Tensor make_input(const std::string& kind, const Shape& shape, int salt) {
  const int64_t limit = std::atoi(kind.c_str() + 1);
  const Tensor result = empty(shape);
  for (int64_t i = 0; i < result.numel(); ++i) {
    const int64_t whole = pattern(i, salt);
    float& value = result.data<float>()[i];
    switch (kind[0]) {
      case 'i':
        value = static_cast<float>(whole % limit);
        break;
      case 'l':
        value = static_cast<float>(whole % 4 == 0 ? -100 : whole % limit);
        break;
      case 'k':
        value = whole % 7 == 6 ? NAN : static_cast<float>(whole % 7 - 2) / 2;
        break;
      case 'm':
        value = whole % 3 != 0 ? 1 : 0;
        break;
      case 'p':
        value = static_cast<float>(static_cast<double>(whole + 15) / 31);
        break;
      case 'u':
        value = static_cast<float>(static_cast<double>(whole + 15) / 131);
        break;
      default:
        value = pattern_float(i, salt);
    }
  }
  return result.to(limit > 0 ? DType::i64 : kind == "m" ? DType::u8 : DType::f32);
}

std::vector<float> digest(const Tensor& tensor) {
  const std::vector<float> flat = tensor.to(DType::f32).to_vector();
  const int64_t count = tensor.numel(), picks = std::min<int64_t>(count, 24);
  std::vector<float> numbers{static_cast<float>(tensor.dim())};
  for (int64_t size : tensor.shape()) numbers.push_back(static_cast<float>(size));
  for (int64_t i = 0; i < picks; ++i)
    numbers.push_back(flat[i * (count - 1) / std::max<int64_t>(picks - 1, 1)]);
  double total = 0;
  for (int64_t i = 0; i < count; ++i) total += double{flat[i]} * pattern_float(i, 9);
  numbers.push_back(static_cast<float>(total / std::sqrt(std::max<int64_t>(count, 1))));
  return numbers;
}

enum class Layout { dense, misaligned, scattered };

// The same values, laid out otherwise in memory.
Tensor placed(const Tensor& values, Device device, Layout layout) {
  if (layout == Layout::dense) return values.to(device);
  const int64_t count = values.numel(), step = layout == Layout::scattered ? 2 : 1;
  const Tensor memory =
      zeros({step * count + 1}, values.dtype(), device).slice(0, 1, step * count + 1, step);
  if (layout == Layout::misaligned || values.dim() < 2)
    return memory.reshape(values.shape()).copy_(values);
  return memory.reshape(values.transpose(0, -1).shape()).transpose(0, -1).copy_(values);
}

struct Case {
  const OpRow& row;
  std::string spec;

  Inputs inputs(Device device, Layout layout) const {
    Inputs result;
    for (const std::string& input : split(spec, ' ')) {
      const size_t colon = input.find(':');
      Shape shape;
      for (const std::string& size : split(input.substr(colon + 1), ','))
        shape.push_back(std::stoi(size));
      const Tensor values =
          make_input(input.substr(0, colon), shape, static_cast<int>(result.size()));
      result.push_back(
          placed(values, device, layout).requires_grad_(input.find_first_of("fpuk") == 0));
    }
    return result;
  }

  // The output, and then each gradient, averaged over the passes.
  std::vector<Tensor> run(Device device, Layout layout = Layout::dense, int passes = 1) const {
    const Inputs given = inputs(device, layout);
    Tensor output;
    for (int pass = 0; pass < passes; ++pass) {
      output = row.function(given);
      if (output.requires_grad())
        output.backward(placed(make_input("c", output.shape(), 7), device, layout));
    }
    std::vector<Tensor> results{output.detach()};
    for (const Tensor& input : given) {
      if (input.requires_grad()) results.push_back(input.grad().div_(passes));
    }
    return results;
  }
};

// Rounding errors go with the size of a tensor's values as a whole, not with each element's.
void expect_near(const std::vector<float>& got, const float* want, const char* what,
                 const OpRow& row) {
  const double tolerance = row.keeps_bf16 ? 2e-2 : 2e-5;
  double largest = 1;
  for (size_t i = 0; i < got.size(); ++i) {
    if (std::isfinite(want[i])) largest = std::max<double>(largest, std::abs(want[i]));
  }
  for (size_t i = 0; i < got.size(); ++i) {
    if (got[i] == want[i] || (std::isnan(got[i]) && std::isnan(want[i]))) continue;
    if (!(std::abs(got[i] - want[i]) <= tolerance * largest))
      FAIL() << what << ": number " << i << " is " << got[i] << ", not " << want[i];
  }
}

void expect_recorded(const std::vector<Tensor>& results, const Tensor& expected, const OpRow& row) {
  const std::vector<float> want = expected.to_vector();
  size_t at = 0;
  for (const Tensor& result : results) {
    std::vector<float> got = digest(result);
    ASSERT_LE(at + got.size(), want.size());
    const auto header = got.begin() + 1 + result.dim();
    ASSERT_TRUE(std::equal(got.begin(), header, &want[at]))
        << "shape " << to_string(result.shape());
    expect_near({header, got.end()}, &want[at + 1 + result.dim()], at == 0 ? "output" : "gradient",
                row);
    at += got.size();
  }
  EXPECT_EQ(at, want.size());
}

class OpTable : public testing::TestWithParam<size_t> {
 protected:
  void TearDown() override { kernels::use_cpu_variant(variant_); }

  void check_against_pytorch(const Case& item, const Tensor& expected) const {
    expect_recorded(item.run(device_), expected, item.row);
    SCOPED_TRACE("not contiguous, and accumulating");
    expect_recorded(item.run(device_, Layout::scattered, 2), expected, item.row);
  }

  void check_bits_repeat(const Case& item) const {
    set_num_threads(1);
    const std::vector<Tensor> first = item.run(device_);
    set_num_threads(3);
    const std::vector<Tensor> second = item.run(device_, Layout::misaligned);
    for (size_t i = 0; i < first.size(); ++i)
      EXPECT_TRUE(same_bits(second[i], first[i])) << "result " << i;
  }

  void check_against_cpu(const Case& item) const {
    const std::vector<Tensor> got = item.run(device_), want = item.run(Device::cpu);
    for (size_t i = 0; i < got.size(); ++i) {
      expect_near(got[i].to(DType::f32).to_vector(), want[i].to(DType::f32).to_vector().data(),
                  "against the CPU", item.row);
    }
  }

  void check_gradient(const Case& item) const {
    const Inputs given = item.inputs(device_, Layout::scattered);
    int64_t elements = 0;
    for (const Tensor& input : given) elements += input.numel();
    // The pattern repeats after 101 values, and a tie has no derivative.
    const bool has_ties = elements > 101 && std::string_view(item.row.name).starts_with("m");
    if (!item.row.is_smooth || has_ties || elements > (device_ == Device::cpu ? 400 : 30)) return;
    // Nor has NaN, which is the variance of one element.
    if (const Tensor y = item.row.function(given); y.requires_grad() && !std::isnan(sum(y).item()))
      autograd::gradcheck(item.row.function, given, {.step = 4e-3});
  }

  const Device device_ = test_device();
  const std::string variant_ = cpu_variant();
};

TEST_P(OpTable, MatchesPyTorchAndFiniteDifferences) {
  const OpRow& row = op_table()[GetParam()];
  const std::vector<std::string> specs = split(recorded().metadata.at(row.name), '|');
  for (size_t index = 0; index < specs.size(); ++index) {
    SCOPED_TRACE(specs[index]);
    const Case item{row, specs[index]};
    const Tensor& expected = recorded().tensors[row.name + ("." + std::to_string(index))];
    if (device_ == Device::cuda) check_against_cpu(item);
    // Every variant up to the best that this processor has.
    for (const std::string variant : {"baseline", "avx2", "avx512"}) {
      if (device_ == Device::cuda && variant != variant_) continue;
      SCOPED_TRACE(variant);
      kernels::use_cpu_variant(variant);
      check_against_pytorch(item, expected);
      check_bits_repeat(item);
      if (variant == variant_) break;
    }
    check_gradient(item);
  }
}

TEST_P(OpTable, GivesTheSameBitsOnEveryCpuVariant) {
  if (device_ != Device::cpu) GTEST_SKIP() << "a GPU has no variants";
  const portable::KernelScope scope;
  // The sign of a NaN is the processor's choice.
  const auto with_plain_nans = [](const Tensor& x) {
    return x.dtype() == DType::f32 ? where(eq(x, x), x.detach(), double{NAN}) : x;
  };
  const OpRow& row = op_table()[GetParam()];
  for (const std::string& spec : split(recorded().metadata.at(row.name), '|')) {
    const Case item{row, spec};
    kernels::use_cpu_variant(variant_);
    const std::vector<Tensor> want = item.run(device_);
    for (const std::string variant : {"baseline", "avx2"}) {
      if (variant == variant_) break;
      kernels::use_cpu_variant(variant);
      const std::vector<Tensor> got = item.run(device_);
      for (size_t i = 0; i < want.size(); ++i) {
        EXPECT_TRUE(same_bits(with_plain_nans(got[i]), with_plain_nans(want[i])))
            << variant << ", " << spec << ", result " << i;
      }
    }
  }
}

// Whatever a fast kernel gives, the next op must take.
TEST_P(OpTable, TakesBf16ActivationsAsTheirF32Values) {
  const OpRow& row = op_table()[GetParam()];
  const Case item{row, split(recorded().metadata.at(row.name), '|').at(0)};
  const Autocast autocast(DType::bf16, DType::bf16);
  std::vector<Tensor> results[2];
  for (const bool widens : {false, true}) {
    const Inputs leaves = item.inputs(device_, Layout::dense);
    Inputs given = leaves;
    for (Tensor& x : given) {
      if (x.requires_grad()) x = x.to(DType::bf16).to(widens ? DType::f32 : DType::bf16);
    }
    const Tensor output = row.function(given);
    results[widens].push_back(output.detach().to(DType::f32));
    if (!output.requires_grad()) continue;
    output.backward(make_input("c", output.shape(), 7).to(device_).to(output.dtype()));
    for (const Tensor& leaf : leaves) {
      if (leaf.requires_grad()) results[widens].push_back(leaf.grad());
    }
  }
  ASSERT_EQ(results[0].size(), results[1].size());
  for (size_t i = 0; i < results[0].size(); ++i)
    EXPECT_TRUE(close(results[0][i], results[1][i], 2e-2)) << "result " << i;
}

INSTANTIATE_TEST_SUITE_P(Ops, OpTable, testing::Range<size_t>(0, op_table().size()),
                         [](const auto& info) { return std::string(op_table()[info.param].name); });

TEST(OpFixture, HasNoOpThatTheTableLacks) {
  EXPECT_EQ(recorded().metadata.size(), op_table().size());
}

}  // namespace
}  // namespace lockstep::test
