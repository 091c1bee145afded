#include "common/protocol/collective.h"

#include <fmt/core.h>

#include "common/base/units.h"

namespace paceline {

std::string name_of(const wire::Collective& call) {
  return fmt::format("{} '{}'",
                     call.kind() == wire::Collective::BROADCAST ? "broadcast" : "all-reduce",
                     call.name());
}

std::string describe(const wire::Collective& call) {
  if (call.kind() == wire::Collective::BROADCAST) {
    return fmt::format("asks for a broadcast of {} from root {}",
                       format_count(call.bytes(), "byte"), call.root());
  }
  if (call.kind() == wire::Collective::ROW_SUM) {
    return fmt::format("asks for the {} of rows of width {}", call.rows().mean() ? "mean" : "sum",
                       call.rows().width());
  }
  const char* result = call.kind() == wire::Collective::SUM   ? "sum"
                       : call.kind() == wire::Collective::MIN ? "min"
                                                              : "max";
  return fmt::format(
      "asks for the {}{} of {}", call.partial() ? "partial " : "", result,
      format_count(call.bytes() / sizeof(double), call.floats() ? "float64 value" : "int64 value"));
}

}  // namespace paceline
