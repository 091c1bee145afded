#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "common/base/error_types.h"

namespace paceline {

// Throws `E` with a formatted message.
template <typename E = Error, typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw E(fmt::format(format, std::forward<Args>(args)...));
}

// Throws Error with a formatted message, followed by the meaning of errno.
template <typename... Args>
[[noreturn]] void fail_errno(fmt::format_string<Args...> format, Args&&... args) {
  const std::string reason = std::generic_category().message(errno);
  throw Error(fmt::format(format, std::forward<Args>(args)...) + ": " + reason);
}

// What to tell the user about an exception.
inline std::string explain(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "out of memory" : error.what();
}

// Throws std::logic_error unless `holds`. For bugs of ours, never for bad input or a lost peer.
inline void invariant(bool holds, const char* what) {
  if (!holds) throw std::logic_error(std::string("internal error: ") + what);
}

}  // namespace paceline
