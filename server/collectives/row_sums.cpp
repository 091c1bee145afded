#include "server/collectives/row_sums.h"

#include <algorithm>
#include <memory>
#include <optional>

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
  const float divisor = first.mean() ? static_cast<float>(terms.size()) : 1;
  const auto sum = std::make_shared<const Rows>(sum_rows(addends, width, divisor));
  answer.header.mutable_ids()->Add(sum->ids.begin(), sum->ids.end());
  answer.payloads = frames_over(sum->values, sum);
  return answer;
}

}  // namespace paceline
