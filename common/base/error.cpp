#include "common/base/error.h"

namespace paceline {

void throw_errno(fmt::string_view format, fmt::format_args args) {
  const std::string reason = std::generic_category().message(errno);
  throw Error(fmt::vformat(format, args) + ": " + reason);
}

void throw_internal_error(const char* what) {
  throw std::logic_error(std::string("internal error: ") + what);
}

}  // namespace paceline
