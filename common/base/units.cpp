#include "common/base/units.h"

#include <fmt/core.h>

#include <array>
#include <cmath>

namespace paceline {

std::string format_bytes(std::uint64_t bytes) {
  if (bytes < 1000) return fmt::format("{} B", bytes);
  constexpr std::array kUnits{"kB", "MB", "GB", "TB", "PB", "EB"};
  double size = static_cast<double>(bytes) / 1000;
  std::size_t unit = 0;
  for (; size >= 999.95; ++unit) size /= 1000;
  return fmt::format("{:.1f} {}", size, kUnits[unit]);
}

std::string format_duration(Seconds duration) {
  const auto seconds = std::llround(duration.count());
  if (seconds < 60) return fmt::format("{}s", seconds);
  if (seconds < 3600) return fmt::format("{}m {:02}s", seconds / 60, seconds % 60);
  return fmt::format("{}h {:02}m", seconds / 3600, seconds / 60 % 60);
}

std::string format_count(std::uint64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", count, noun, count == 1 ? "" : noun.ends_with('s') ? "es" : "s");
}

std::string format_list(const std::vector<std::string>& parts) {
  std::string text;
  for (const std::string& part : parts) {
    text += (&part == &parts.front() ? "" : &part == &parts.back() ? " and " : ", ") + part;
  }
  return text;
}

}  // namespace paceline
