#include "server/rows/row_scanner.h"

#include <algorithm>
#include <cstddef>
#include <span>
#include <utility>

#include "server/rows/frame_builder.h"
#include "server/rows/record_lists.h"

namespace paceline {

Packet<wire::RowAnswer> RowScanner::scan(const TableContents& table, const wire::RowScan& scan) {
  Packet<wire::RowAnswer> answer;
  answer.header.set_version(table.version());
  answer.header.set_steps(table.state.steps());
  answer.header.set_rows_held(table.rows.size());

  const std::size_t width = table.spec.width;
  std::size_t wanted = std::min<std::uint64_t>(scan.most_rows(), table.rows.size());
  FrameBuilder frame(wanted * width);
  std::uint32_t partition = std::max(partition_at(scan.first_place()), table.partitions.first);
  for (; wanted > 0 && partition < table.partitions.end; ++partition) {
    if (partition_ != partition) {
      rows_ = in_row_order(list_records(table.rows, partition));
      partition_ = partition;
    }
    const auto next = std::ranges::lower_bound(rows_, scan.first_place(), {},
                                               [](Record row) { return place_of(row.id()); });
    const std::span rest(next, rows_.end());
    const std::size_t count = std::min(wanted, rest.size());
    for_each_prefetched(rest.first(count), width, [&](Record row) {
      answer.header.add_ids(row.id());
      frame.append(row.body(), width);
    });
    wanted -= count;
    if (count == rest.size()) forget();
  }
  if (!frame.empty()) answer.payloads.push_back(std::move(frame).finish());
  return answer;
}

void RowScanner::forget() {
  partition_.reset();
  rows_ = std::vector<Record>();
}

}  // namespace paceline
