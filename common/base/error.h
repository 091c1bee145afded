#pragma once

#include <fmt/core.h>

#include <cerrno>
#include <string>
#include <system_error>
#include <utility>

#include "common/base/error_types.h"

namespace paceline {

// The bodies of the functions below, which thousands of callers would otherwise each compile.
template <typename E>
[[noreturn, gnu::noinline]] void throw_formatted(fmt::string_view format, fmt::format_args args) {
  throw E(fmt::vformat(format, args));
}
[[noreturn]] void throw_errno(fmt::string_view format, fmt::format_args args);
[[noreturn]] void throw_internal_error(const char* what);

// Throws `E` with a formatted message.
template <typename E = Error, typename... Args>
[[noreturn]] void fail(fmt::format_string<Args...> format, Args&&... args) {
  throw_formatted<E>(format, fmt::make_format_args(args...));
}

// Throws Error with a formatted message, followed by the meaning of errno.
template <typename... Args>
[[noreturn]] void fail_errno(fmt::format_string<Args...> format, Args&&... args) {
  throw_errno(format, fmt::make_format_args(args...));
}

// What to tell the user about an exception.
inline std::string explain(const std::exception& error) {
  return dynamic_cast<const std::bad_alloc*>(&error) != nullptr ? "out of memory" : error.what();
}

// Throws std::logic_error unless `holds`. For bugs of ours, never for bad input or a lost peer.
inline void invariant(bool holds, const char* what) {
  if (!holds) throw_internal_error(what);
}

}  // namespace paceline
