#include "scheduler/report/figures.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "common/base/units.h"

namespace paceline::report {
namespace {

constexpr double kLargestInFull = 1e15;

}  // namespace

std::string whole(double number) {
  if (!std::isfinite(number)) return "";
  if (std::abs(number) >= kLargestInFull) return fmt::format("{:.3g}", number);
  std::string digits = std::to_string(std::llround(std::abs(number)));
  for (auto place = std::ssize(digits) - 3; place > 0; place -= 3) digits.insert(place, ",");
  return (number <= -0.5 ? "-" : "") + digits;
}

std::string counted(double number, std::string_view noun) {
  if (!std::isfinite(number)) return "";
  return fmt::format("{} {}{}", whole(number), noun, number == 1 ? "" : "s");
}

std::string rounded(double number) {
  if (!std::isfinite(number)) return "";
  return std::abs(number) >= 99.95 || number == 0 ? whole(number) : fmt::format("{:#.3g}", number);
}

std::string brief(double number, double largest) {
  if (!std::isfinite(number)) return "";
  const double size = number == 0 ? 0 : std::max(std::abs(number), largest);
  if (size >= 1e9) return fmt::format("{:.4g}", number);
  if (size >= 1e6) return fmt::format("{:.5g}M", number / 1e6);
  if (size >= 1e4) return fmt::format("{:.5g}k", number / 1e3);
  return std::abs(number) >= 1000 && number == std::round(number) ? whole(number)
                                                                  : fmt::format("{:.5g}", number);
}

std::string percent(double fraction, int decimals) {
  if (!(std::abs(fraction) < kLargestInFull)) return "";
  if (decimals == 0 && fraction > 0 && fraction < 0.005) return "<1%";
  return fmt::format("{:.{}f}%", fraction * 100, decimals);
}

std::string size_text(double bytes) {
  return bytes >= 0 && bytes < 1e19 ? format_bytes(static_cast<std::uint64_t>(bytes)) : "";
}

std::string bit_rate(double bits_per_second) {
  if (!std::isfinite(bits_per_second)) return "";
  return bits_per_second >= 999.5e6 ? rounded(bits_per_second / 1e9) + " Gbit/s"
                                    : rounded(bits_per_second / 1e6) + " Mbit/s";
}

std::string time_text(double seconds) {
  if (!(seconds >= 0 && seconds < kLargestInFull)) return "";
  if (seconds < 0.9995) return rounded(seconds * 1000) + " ms";
  return seconds < 60 ? rounded(seconds) + " s" : format_duration(Seconds(seconds));
}

std::string css_percent(double fraction) {
  return fmt::format("{:.2f}%", fraction > 0 ? std::min(fraction, 1.0) * 100 : 0);
}

}  // namespace paceline::report
