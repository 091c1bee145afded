#include "common/table/table_spec.h"

#include <fmt/format.h>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/table/memory_limit.h"

namespace paceline {

std::string find_flaw(const TableSpec& spec) {
  if (spec.width == 0 || spec.width > kMostTableWidth) {
    return fmt::format("its width must be from 1 to {}, not {}", kMostTableWidth, spec.width);
  }
  if (spec.rows == 0U) return "it must have at least one row";
  if (spec.admit_after == 0) return "admit_after must be at least 1";
  if (spec.rows && (spec.admit_after != 1 || spec.memory_limit != 0)) {
    return fmt::format("{} is for a table that grows, but this one has {}",
                       spec.admit_after != 1 ? "admit_after" : "memory_limit",
                       format_count(*spec.rows, "row"));
  }
  const std::uint64_t least = least_memory_limit(spec.width);
  if (spec.memory_limit != 0 && spec.memory_limit < least) {
    return fmt::format("memory_limit is {} bytes, but rows of width {} need at least {} ({})",
                       spec.memory_limit, spec.width, least, format_bytes(least));
  }
  return {};
}

void validate(const TableSpec& spec, const std::string& name) {
  const std::string flaw = find_flaw(spec);
  if (!flaw.empty()) fail<UsageError>("table '{}': {}", name, flaw);
}

}  // namespace paceline
