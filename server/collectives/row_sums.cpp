#include "server/collectives/row_sums.h"

#include <algorithm>
#include <memory>
#include <optional>

#include "common/base/error.h"
#include "common/protocol/byte_frames.h"
#include "common/table/row_order.h"
#include "common/table/rows.h"

namespace paceline {
namespace {

std::span<const std::uint64_t> ids_in(const wire::SummedRows& rows) {
  return {rows.ids().data(), static_cast<std::size_t>(rows.ids_size())};
}

std::optional<std::uint64_t> lowest_cut(std::span<const RowTerm> terms) {
  std::optional<std::uint64_t> lowest;
  for (const RowTerm& term : terms) {
    const std::uint64_t cut = term.rows->cut();
    if (term.rows->left_out() > 0) lowest = std::min(lowest.value_or(cut), cut);
  }
  return lowest;
}

// Each worker's ids are among the sum's, and in their order.
void note_only_givers(std::span<const RowTerm> terms, wire::SummedRows& sum) {
  constexpr std::uint32_t kNobody = ~std::uint32_t{0};
  sum.mutable_only_from()->Resize(sum.ids_size(), kNobody);
  for (const RowTerm& term : terms) {
    auto own = term.rows->ids().begin();
    for (int row = 0; row < sum.ids_size() && own != term.rows->ids().end(); ++row) {
      if (sum.ids(row) != *own) continue;
      sum.set_only_from(row, sum.only_from(row) == kNobody ? term.rank + 1 : 0);
      ++own;
    }
  }
}

}  // namespace

bool is_row_request(const wire::Collective& request, std::span<const Payload> frames) {
  const wire::SummedRows& rows = request.rows();
  const std::span<const std::uint64_t> ids = ids_in(rows);
  return !request.partial() && rows.width() > 0 && (request.piece() == 0 || rows.left_out() == 0) &&
         frames_hold(frames, ids.size() * rows.width() * sizeof(float)) && is_in_row_order(ids);
}

Packet<wire::SummedRows> sum_row_terms(std::span<const RowTerm> terms) {
  const wire::SummedRows& first = *terms.front().rows;
  const std::size_t width = first.width();
  const std::optional<std::uint64_t> cut = lowest_cut(terms);
  Packet<wire::SummedRows> answer;
  answer.header.set_cut(cut.value_or(0));
  std::vector<std::vector<float>> values(terms.size());
  std::vector<WeightedRows> addends;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    std::span<const std::uint64_t> ids = ids_in(*terms[i].rows);
    const std::uint64_t all = ids.size() + terms[i].rows->left_out();
    if (cut) ids = ids.first(std::ranges::lower_bound(ids, *cut, {}, place_of) - ids.begin());
    answer.header.set_left_out(std::max(answer.header.left_out(), all - ids.size()));
    if (ids.empty()) continue;
    values[i].resize(ids.size() * width);
    copy_from_frames(terms[i].frames, std::as_writable_bytes(std::span(values[i])));
    addends.push_back({{ids, values[i]}});
  }
  answer.header.set_width(first.width());
  answer.header.set_divisor(first.mean() ? terms.size() : 1);
  const auto divisor = static_cast<float>(answer.header.divisor());
  const auto sum = std::make_shared<const Rows>(sum_rows(addends, width, divisor));
  answer.header.mutable_ids()->Add(sum->ids.begin(), sum->ids.end());
  note_only_givers(terms, answer.header);
  answer.payloads = frames_over(sum->values, sum);
  return answer;
}

Packet<wire::SummedRows> rows_for_worker(std::uint32_t rank, const wire::SummedRows& sum,
                                         std::span<const Payload> frames) {
  const std::size_t width = sum.width();
  const std::size_t count = ids_in(sum).size() * width;
  if (sum.only_from_size() != sum.ids_size() || !frames_hold(frames, count * sizeof(float))) {
    fail("a primary sent a malformed sum of rows");
  }
  Packet<wire::SummedRows> answer;
  answer.header.set_left_out(sum.left_out());
  answer.header.set_cut(sum.cut());
  answer.header.set_divisor(sum.divisor());
  const auto values = std::make_shared<std::vector<float>>(count);
  copy_from_frames(frames, std::as_writable_bytes(std::span(*values)));
  std::size_t kept = 0;
  for (int row = 0; row < sum.ids_size(); ++row) {
    if (sum.only_from(row) == rank + 1) continue;
    answer.header.add_ids(sum.ids(row));
    const float* first = values->data() + static_cast<std::size_t>(row) * width;
    if (first != values->data() + kept) std::copy(first, first + width, values->data() + kept);
    kept += width;
  }
  answer.payloads = frames_over(std::span(*values).first(kept), values);
  return answer;
}

}  // namespace paceline
