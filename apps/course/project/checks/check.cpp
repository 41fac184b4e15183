#include "checks/check.h"

#include <lockstep/tensor/random.h>

#include <cmath>
#include <iomanip>

namespace course {
namespace {

int64_t bytes_of_kind(const std::vector<Entry>& journal, Entry::Kind kind) {
  int64_t bytes = 0;
  for (const Entry& entry : journal) bytes += entry.kind == kind ? entry.sent.bytes : 0;
  return bytes;
}

}  // namespace

int64_t Outcome::bytes_sent(int rank) const {
  return bytes_of_kind(journals[rank], Entry::message);
}

int64_t Outcome::bytes_in_collectives(int rank) const {
  return bytes_of_kind(journals[rank], Entry::collective);
}

Tensor noise(const Shape& shape, uint64_t seed) {
  Generator generator(seed);
  return randn(shape, generator);
}

std::string difference(const Tensor& found, const Tensor& wanted, double tolerance) {
  if (found.shape() != wanted.shape()) {
    return text("the shape is ", to_string(found.shape()), ", and should be ",
                to_string(wanted.shape()));
  }
  const std::vector<float> a = found.to(DType::f32).to_vector(), b = wanted.to_vector();
  size_t count = 0, first = 0;
  for (size_t i = 0; i < a.size(); ++i) {
    if (std::abs(a[i] - b[i]) <= tolerance * (1 + std::abs(b[i]))) continue;
    if (count++ == 0) first = i;
  }
  if (count == 0) return "";
  return text(count, " of ", a.size(), " numbers differ; number ", first, " is ",
              std::setprecision(tolerance == 0 ? 9 : 5), a[first], ", and should be ", b[first]);
}

void require_own_messages(const Outcome& outcome) {
  for (size_t rank = 0; rank < outcome.journals.size(); ++rank) {
    for (const Entry& entry : outcome.journals[rank]) {
      if (entry.kind != Entry::collective) continue;
      fail(text("Rank ", rank, " calls the library's ", entry.text, " at ", entry.site, "."),
           "that is the function which you are to write. Use only send, recv and exchange.");
    }
  }
}

void require_hops(const Outcome& outcome, int most, const std::string& cause) {
  if (outcome.replay.hops <= most) return;
  fail(text("The result is right, but takes ", outcome.replay.hops, " hops where ", most,
            " will do."),
       cause);
}

void require_bytes(const Outcome& outcome, int rank, int64_t most, const std::string& cause) {
  if (outcome.bytes_sent(rank) <= most) return;
  fail(text("The result is right, but rank ", rank, " sends ", outcome.bytes_sent(rank),
            " bytes where ", most, " will do."),
       cause);
}

}  // namespace course
