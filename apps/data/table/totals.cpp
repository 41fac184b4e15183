#include "apps/data/table/totals.h"

#include <algorithm>
#include <cmath>

namespace lockstep::apps::table {
namespace {

// A sum of few or of signed numbers may be chance, and then takes a second column.
enum Evidence : uint8_t { kNoEvidence, kSomeEvidence, kProof };
constexpr int64_t kAddendsOfProof = 5;

Evidence evidence_of_total(const Table& table, int64_t total_row, size_t column, int convention,
                           int copies) {
  const Value cell = table.value(total_row, column);
  if (cell.kind != Value::Kind::number || !cell.readings[convention]) return kNoEvidence;
  const double total = *cell.readings[convention], size = std::abs(total);
  double sum = 0, largest = 0;
  int64_t addends = 0;
  bool one_sign = true;
  for (int64_t row = 0; row < table.rows(); ++row) {
    const Value value = table.value(row, column);
    if (row == total_row || value.kind == Value::Kind::missing) continue;
    if (value.kind != Value::Kind::number || !value.readings[convention]) return kNoEvidence;
    const double addend = *value.readings[convention];
    largest = std::max(largest, std::abs(addend));
    if (largest >= size) return kNoEvidence;  // Ends the search early in most columns.
    sum += addend;
    addends += addend != 0;
    one_sign &= addend * total >= 0;
  }
  // Spreadsheets save rounded cells. But in 1, 2, 4, 8, ... each number is nearly such a sum.
  const double tolerance = size > 2.5 * largest ? 1e-3 : 1e-9;
  if (addends < 3 || std::abs(sum / copies - total) > tolerance * size) return kNoEvidence;
  return one_sign && copies == 1 && addends >= kAddendsOfProof ? kProof : kSomeEvidence;
}

}  // namespace

bool holds_totals(const Table& table, int64_t row, int copies) {
  int evidence = 0;
  for (size_t column = 0; column < table.columns() && evidence < kProof; ++column)
    evidence += std::max(evidence_of_total(table, row, column, 0, copies),
                         evidence_of_total(table, row, column, 1, copies));
  return evidence >= kProof;
}

}  // namespace lockstep::apps::table
