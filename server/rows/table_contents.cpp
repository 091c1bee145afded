#include "server/rows/table_contents.h"

#include <utility>

#include "common/protocol/table_conversion.h"

namespace paceline {

RowStateLayout::RowStateLayout(const wire::TableState& state, std::uint32_t width)
    : version(state.state_version()) {
  const RowOptimizer optimizer = from_wire(state.optimizer());
  shape = state_shape(optimizer, width);
  first = first_state(optimizer);
}

TableContents::TableContents(std::string table_name, std::uint32_t table_key,
                             const TableSpec& table_spec, PartitionRange range)
    : name(std::move(table_name)),
      key(table_key),
      spec(table_spec),
      partitions(range),
      rows(range, spec.width),
      sightings(range, 1),
      evictions(range.end - range.first) {}

}  // namespace paceline
