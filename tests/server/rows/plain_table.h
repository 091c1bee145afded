#pragma once

// What a table does, said as plainly as possible, to compare StoredTable with.

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "common/protocol/table_conversion.h"
#include "common/table/memory_limit.h"
#include "common/table/row_kernels.h"
#include "common/table/rows.h"

namespace paceline {

// A row, or with a count a sighting.
struct PlainRecord {
  std::uint32_t stamp = 0;
  std::uint32_t count = 0;
  std::vector<float> numbers;  // the values, and then the state if it has begun

  bool operator==(const PlainRecord&) const = default;
};

using PlainRecords = std::map<std::uint64_t, PlainRecord>;

class PlainTable {
 public:
  explicit PlainTable(const TableSpec& spec) : spec_(spec) {}

  void update(const Rows& gradient, const RowOptimizer& optimizer) {
    ++version_;
    const bool assigns = optimizer.rule == RowRule::kAssign;
    if (assigns) records_.clear();
    adopt(optimizer);
    const RowStep step = prepare_row_step(optimizer, ++steps_);
    for (std::size_t i = 0; i < gradient.ids.size(); ++i) {
      PlainRecord& record = records_[gradient.ids[i]];
      record.stamp = version_;
      if (!assigns && record.numbers.empty() && ++record.count < spec_.admit_after) continue;
      float* row = open(gradient.ids[i]);
      update_rows(step, {&row, 1}, {&gradient.values[i * spec_.width], spec_.width}, spec_.width);
    }
    evict();
  }

  void write(const Rows& rows, const wire::RowWrite& write) {
    ++version_;
    if (write.has_restart()) {
      records_.clear();
      first_ = from_wire(write.restart());
      optimizer_ = {.rule = RowRule::kAssign};
      steps_ = 0;
    }
    if (write.array() != wire::ROW_VALUES) {
      adopt(from_wire(write.optimizer()));
      steps_ = write.steps();
    }
    const auto [offset, width] = span_of(write.array());
    for (std::size_t i = 0; i < rows.ids.size(); ++i) {
      std::copy_n(&rows.values[i * width], width, open(rows.ids[i]) + offset);
    }
    evict();
  }

  std::vector<float> read(std::span<const std::uint64_t> ids, wire::RowArray array,
                          bool training) const {
    const auto [offset, width] = span_of(array);
    std::vector<float> all;
    for (const std::uint64_t id : ids) {
      PlainRecord record = records_.contains(id) ? records_.at(id) : PlainRecord();
      if (record.numbers.empty()) {
        record.numbers.resize(spec_.width);
        if (spec_.rows || (training && record.count + 1 == spec_.admit_after)) {
          make_first_row(first_, id, record.numbers);
        }
      }
      begin_state(record);
      all.insert(all.end(), &record.numbers[offset], &record.numbers[offset] + width);
    }
    return all;
  }

  // With the state of every row begun.
  PlainRecords records() const {
    PlainRecords all = records_;
    for (auto& [id, record] : all) {
      if (record.count == 0) begin_state(record);
    }
    return all;
  }

  StateShape shape() const { return state_shape(optimizer_, spec_.width); }
  std::uint64_t steps() const { return steps_; }
  std::uint64_t rows_evicted() const { return rows_evicted_; }

 private:
  std::pair<std::size_t, std::size_t> span_of(wire::RowArray array) const {
    if (array == wire::ROW_VALUES) return {0, spec_.width};
    return {spec_.width + (array - 1) * shape().width, shape().width};
  }

  void begin_state(PlainRecord& row) const {
    row.numbers.resize(spec_.width + shape().values(), first_state(optimizer_));
  }

  float* open(std::uint64_t id) {
    PlainRecord& row = records_[id];
    if (row.numbers.empty()) {
      row.numbers.resize(spec_.width);
      make_first_row(first_, id, row.numbers);
    }
    begin_state(row);
    row.stamp = version_;
    row.count = 0;
    return row.numbers.data();
  }

  void adopt(const RowOptimizer& optimizer) {
    const std::size_t before = shape().values();
    const auto is_sgd = [](RowRule rule) { return rule == RowRule::kSgd || rule == RowRule::kNag; };
    const bool same_rule =
        optimizer.rule == optimizer_.rule || (is_sgd(optimizer.rule) && is_sgd(optimizer_.rule));
    optimizer_ = optimizer;
    if (same_rule && shape().values() == before) return;
    steps_ = 0;
    for (auto& [id, record] : records_) {
      if (record.count == 0) record.numbers.resize(spec_.width);
    }
    if (shape().values() != before) evict();
  }

  void evict() {
    if (spec_.memory_limit == 0) return;
    const std::uint64_t row_bytes = nominal_row_bytes(spec_.width + shape().values());
    std::map<std::uint32_t, std::map<std::uint32_t, std::uint64_t>>
        bytes;  // by partition and stamp
    for (const auto& [id, record] : records_) {
      bytes[partition_of(id)][record.stamp] += record.count > 0 ? kNominalSightingBytes : row_bytes;
    }
    for (const auto& [partition, by_stamp] : bytes) {
      std::uint64_t total = 0;
      for (const auto& [stamp, some] : by_stamp) total += some;
      if (total <= partition_budget(spec_.memory_limit)) continue;
      for (const auto& [stamp, some] : by_stamp) {
        if (stamp == version_ || total <= eviction_target(spec_.memory_limit)) break;
        total -= some;
        drop(partition, stamp);
      }
    }
  }

  void drop(std::uint32_t partition, std::uint32_t stamp) {
    std::erase_if(records_, [&](const auto& each) {
      const bool goes = partition_of(each.first) == partition && each.second.stamp == stamp;
      if (goes && each.second.count == 0) ++rows_evicted_;
      return goes;
    });
  }

  TableSpec spec_;
  FirstRows first_;
  RowOptimizer optimizer_{.rule = RowRule::kAssign};
  std::uint32_t version_ = 0;
  std::uint64_t steps_ = 0;
  std::uint64_t rows_evicted_ = 0;
  PlainRecords records_;
};

}  // namespace paceline
