#pragma once

// Tables, ids and gradients for tests that drive the protocol's cores directly.

#include <array>
#include <cstdint>
#include <memory>
#include <vector>

#include "common/base/random.h"
#include "common/protocol/table_conversion.h"
#include "common/table/row_order.h"
#include "common/table/rows.h"
#include "worker/kvstore/exchange/table_batch.h"

namespace paceline::test {

struct ToyTable {
  TableSpec spec;
  RowOptimizer optimizer;
  std::vector<std::uint64_t> ids;  // that are ever used, in order
  std::size_t draws = 0;           // in a batch
};

// The first `count` ids in every `stride`th partition.
inline std::vector<std::uint64_t> crowded_ids(std::size_t count, std::uint32_t stride) {
  std::vector<std::uint64_t> ids;
  for (std::uint64_t id = 0; ids.size() < count; ++id) {
    if (partition_of(id) % stride == 0) ids.push_back(id);
  }
  return find_distinct(ids).ids;
}

// Column w of this one counts the pushes in which worker w named the row.
inline constexpr std::uint32_t kCountsTable = 0;
inline constexpr std::uint32_t kEvictingTable = 1;

// The last is so wide that a shard's share takes several pieces.
inline const std::array<ToyTable, 3>& toy_tables() {
  static const std::array<ToyTable, 3> tables{
      ToyTable{{.rows = 1000, .width = 8}, {.learning_rate = 1}, crowded_ids(12, 1), 4},
      ToyTable{{.width = 4, .admit_after = 2, .memory_limit = 400'000},
               {.rule = RowRule::kRowwiseAdagrad, .learning_rate = 0.1},
               crowded_ids(90, 400),
               20},
      ToyTable{{.width = 5000},
               {.rule = RowRule::kSparseAdam, .learning_rate = 0.1},
               crowded_ids(7, 900),
               5}};
  return tables;
}

inline constexpr std::uint32_t kDenseKey = 3;
inline constexpr std::size_t kDenseElements = 10;

// The tables, and then the dense key.
inline wire::Declaration toy_declaration(int servers) {
  wire::Declaration message;
  ChunkLayout layout(servers);
  for (std::size_t number = 0; number <= toy_tables().size(); ++number) {
    const bool is_table = number < toy_tables().size();
    wire::Key& key = *message.add_keys();
    key.set_name("key" + std::to_string(number));
    key.add_shape(is_table ? 0 : kDenseElements);
    layout.add_key(key.shape(0));
    if (is_table) *key.mutable_table() = to_wire(toy_tables()[number].spec);
  }
  message.set_layout(layout.fingerprint());
  return message;
}

inline TableChange toy_restart(std::uint32_t table) {
  TableChange change{.rows = std::make_shared<Rows>()};
  change.terms.set_table(table);
  *change.terms.mutable_write()->mutable_restart() = to_wire(
      FirstRows{.kind = table == kCountsTable ? FirstRows::Kind::kZeros : FirstRows::Kind::kNormal,
                .seed = table});
  return change;
}

// Now and then it is empty.
inline std::vector<std::uint64_t> toy_batch(std::uint32_t table, int worker, std::uint64_t step) {
  const ToyTable& toy = toy_tables()[table];
  Random random(derive_seed(derive_seed(table, worker), step));
  std::vector<std::uint64_t> ids(random.below(6) == 0 ? 0 : toy.draws);
  for (std::uint64_t& id : ids) id = toy.ids[random.below(toy.ids.size())];
  return find_distinct(ids).ids;
}

inline TableFetch toy_fetch(std::uint32_t table, std::vector<std::uint64_t> ids, bool training) {
  TableFetch fetch{.table = table, .training = training, .target = std::make_shared<FetchedRows>()};
  fetch.target->rows.values.resize(ids.size() * toy_tables()[table].spec.width);
  fetch.target->rows.ids = std::move(ids);
  return fetch;
}

// The gradient depends on the rows, so a stale one changes the result.
inline TableChange toy_push(std::uint32_t table, int worker, Rows rows) {
  const ToyTable& toy = toy_tables()[table];
  for (std::size_t i = 0; i < rows.values.size(); ++i) {
    const bool is_own = std::cmp_equal(i % toy.spec.width, worker);
    rows.values[i] = (table == kCountsTable ? 0 : rows.values[i]) - (is_own ? 1.0F : 0.0F);
  }
  TableChange change{.rows = std::make_shared<Rows>(std::move(rows))};
  change.terms.set_table(table);
  change.terms.set_weight(1);
  *change.terms.mutable_push() = to_wire(toy.optimizer);
  return change;
}

}  // namespace paceline::test
