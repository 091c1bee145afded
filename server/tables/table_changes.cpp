#include "server/tables/table_changes.h"

#include <cmath>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/table_conversion.h"
#include "common/tensor/update_kernels.h"

namespace paceline {
namespace {

RowsView rows_in(const RowsView& rows, PartitionRange partitions, std::size_t width) {
  const auto [first, count] = run_of(rows.ids, partitions);
  return {rows.ids.subspan(first, count), rows.values.subspan(first * width, count * width)};
}

// Each thread sums some of the partitions.
Rows sum_in_team(std::span<const WeightedRows> addends, const StoredTable& table, float divisor,
                 ThreadTeam& team) {
  const std::size_t width = table.spec().width;
  std::size_t bytes = 0;
  for (const WeightedRows& addend : addends) bytes += addend.rows.values.size_bytes();
  if (team.size() == 1 || bytes < team.usual_bytes()) return sum_rows(addends, width, divisor);
  std::vector<Rows> parts(team.size());
  const auto bound = [&, all = table.partitions()](std::size_t part) {
    return static_cast<std::uint32_t>(all.first + (all.end - all.first) * part / parts.size());
  };
  team.run(parts.size(), bytes, [&](std::size_t part, int /*thread*/) {
    std::vector<WeightedRows> runs;
    runs.reserve(addends.size());
    for (const WeightedRows& addend : addends)
      runs.push_back({rows_in(addend.rows, {bound(part), bound(part + 1)}, width), addend.weight});
    parts[part] = sum_rows(runs, width, divisor);
  });
  Rows sum;
  std::size_t rows = 0;
  for (const Rows& part : parts) rows += part.ids.size();
  sum.ids.reserve(rows);
  sum.values.reserve(rows * width);
  for (const Rows& part : parts) {
    sum.ids.insert(sum.ids.end(), part.ids.begin(), part.ids.end());
    sum.values.insert(sum.values.end(), part.values.begin(), part.values.end());
  }
  return sum;
}

void require_agreement(std::span<const WorkerChange> round, const std::string& name) {
  const wire::RowChange& first = round.front().change.terms;
  for (const auto& [rank, change] : round.subspan(1)) {
    if (from_wire(change.terms.push()) == from_wire(first.push()) &&
        change.terms.divisor() == first.divisor()) {
      continue;
    }
    fail(
        "workers {} and {} pushed to table '{}' with different optimizers or learning rates.\n"
        "  In sync mode all workers must set the same at each step.",
        round.front().rank, rank, name);
  }
}

}  // namespace

void check_change(const WholeChange& change, const StoredTable& table) {
  const wire::RowChange& terms = change.terms;
  if (terms.has_push()) validate(from_wire(terms.push()), table.name());
  const std::size_t width = terms.has_write()
                                ? table.width_of(terms.write().array(), terms.write().optimizer())
                                : table.spec().width;
  if (change.rows.values.size() != change.rows.ids.size() * width)
    fail("the rows of table '{}' do not have its width", table.name());
  if (!std::isfinite(terms.weight()) || terms.weight() < 0 ||
      !wire::RowChange::Divisor_IsValid(terms.divisor())) {
    fail("a push to table '{}' has a weight or a divisor that makes no sense", table.name());
  }
  table.check(change.rows.ids);
}

WholeChange combine(std::vector<WorkerChange> turn, const StoredTable& table, ThreadTeam& team) {
  WholeChange& first = turn.front().change;
  WholeChange combined;
  combined.terms.set_table(first.terms.table());
  if (first.terms.has_write()) {
    *combined.terms.mutable_write() = first.terms.write();
    combined.rows = std::move(first.rows);
    return combined;
  }
  require_agreement(turn, table.name());
  std::vector<WeightedRows> addends;
  double weights = 0;
  for (const auto& [rank, change] : turn) {
    if (change.terms.weight() == 0) continue;
    addends.push_back({change.rows.view(), static_cast<float>(change.terms.weight())});
    weights += change.terms.weight();
  }
  if (addends.empty()) return combined;
  double divisor = 1;
  if (first.terms.divisor() == wire::RowChange::WEIGHTS) divisor = weights;
  if (first.terms.divisor() == wire::RowChange::WORKERS) divisor = static_cast<double>(turn.size());
  *combined.terms.mutable_push() = first.terms.push();
  combined.rows = sum_in_team(addends, table, static_cast<float>(divisor), team);
  if (!all_finite(combined.rows.values)) {
    fail(
        "the sum of the workers' gradients for table '{}' is not finite.\n  Training has "
        "diverged: lower the learning rate.",
        table.name());
  }
  return combined;
}

}  // namespace paceline
