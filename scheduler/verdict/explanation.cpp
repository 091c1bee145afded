#include "scheduler/verdict/explanation.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "common/base/units.h"

namespace paceline::verdict {

std::string Facts::speed(double rate) const {
  return format_figure(rate) + (breakdown.counts_samples ? " samples/s" : " steps/s");
}

std::string Facts::phrase(const std::string& name, double amount) const {
  static const std::map<std::string, std::string> general{
      {"async", "a store of type `dist_async`"},
      {"wire-dtype", "bfloat16 as the store's wire type"},
      {"local-steps", "{} local steps and the wire type int4, if the program can take them"},
      {"min-workers", "`--min-workers`"},
      {"transport", "the store's shared memory turned on"},
      {"prefetch", "the next batch's rows fetched ahead"},
      {"staleness", "the bound on staleness"},
      {"overlap", ""},
      {"loader", "a loader that keeps up"},
      {"threads", "{} threads in the loader"},
      {"pack", "images resized to {}"},
      {"cache", "a cache of {} GB"}};
  std::string text = (job.phrases.contains(name) ? job.phrases : general).at(name);
  for (std::size_t at = 0; (at = text.find("{}", at)) != text.npos;) {
    text.replace(at, 2, fmt::format("{:g}", amount));
  }
  return text;
}

std::string format_figure(double value) {
  if (!(value > 0) || !std::isfinite(value)) return "0";
  const int place = static_cast<int>(std::floor(std::log10(value))) - 2;
  const double unit = std::pow(10.0, place);
  std::string text = fmt::format("{:.{}f}", std::round(value / unit) * unit, std::max(-place, 0));
  for (auto at = std::ssize(text) - 3; place >= 0 && at > 0; at -= 3) text.insert(at, ",");
  return text;
}

std::string format_percent(double share) { return fmt::format("{:.0f}%", 100 * share); }

std::string format_time(double seconds) {
  return seconds < 1 ? format_figure(seconds * 1000) + " ms" : format_figure(seconds) + " s";
}

std::string name_members(const char* role, const std::vector<int>& ranks,
                         const std::map<int, Location>& members) {
  constexpr std::size_t kMostNamed = 4;
  std::vector<std::string> names;
  for (const int rank : ranks) {
    if (names.size() == kMostNamed) {
      names.push_back(fmt::format("{} more", ranks.size() - kMostNamed));
      break;
    }
    names.push_back(fmt::format("{} ({})", rank, members.at(rank).host));
  }
  return fmt::format("{}{} {}", role, ranks.size() == 1 ? "" : "s", format_list(names));
}

}  // namespace paceline::verdict
