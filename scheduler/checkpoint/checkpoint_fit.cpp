#include "scheduler/checkpoint/checkpoint_fit.h"

#include <fmt/core.h>

#include <map>

#include "common/base/json.h"

namespace paceline {
namespace {

constexpr int kDeepest = 32;

std::string brief(const Json& value) {
  if (value.is_array() && (value.size() > 8 || (!value.empty() && value[0].is_structured()))) {
    return fmt::format("a list of {}", value.size());
  }
  return fmt::format("{:.100}", to_line(value));
}

// A field that only one has is passed over, since a later release may describe more.
std::string difference(const std::string& path, const Json& saved, const Json& current) {
  std::string found;
  if (saved.is_object() && current.is_object()) {
    for (auto field = saved.begin(); field != saved.end() && found.empty(); ++field) {
      // The first release left photographs on their side, and its runs may go on.
      if (!current.contains(field.key()) || field.key() == "exif_orientation") continue;
      found = difference(path.empty() ? field.key() : path + "." + field.key(), field.value(),
                         current[field.key()]);
    }
  } else if (saved.is_array() && current.is_array() && saved.size() == current.size()) {
    for (std::size_t i = 0; i < saved.size() && found.empty(); ++i) {
      found = difference(fmt::format("{}[{}]", path, i), saved[i], current[i]);
    }
  } else if (saved != current) {
    found = fmt::format("{} is {} there and {} here", path.empty() ? "the description" : path,
                        brief(saved), brief(current));
  }
  return found;
}

Json parse_shallow(const std::string& text) {
  return nests_deeper_than(kDeepest, text) ? Json(Json::value_t::discarded) : try_parse_json(text);
}

}  // namespace

std::string model_difference(const std::string& saved, const std::string& current) {
  if (saved == current || saved.empty() || current.empty()) return "";
  const Json before = parse_shallow(saved);
  const Json now = parse_shallow(current);
  if (before.is_discarded() || now.is_discarded()) return "their descriptions differ";
  return difference("", before, now);
}

std::vector<std::string> changed_settings(const NamedValues& saved, const NamedValues& current) {
  std::vector<std::string> changes;
  using ByName = std::map<std::string, std::string>;
  const ByName saved_by_name(saved.begin(), saved.end());
  const ByName current_by_name(current.begin(), current.end());
  for (const auto& [name, before] : saved) {
    const auto now = current_by_name.find(name);
    if (now == current_by_name.end()) {
      changes.push_back(fmt::format("{} was \"{}\", and is no longer set", name, before));
    } else if (to_text(before, -1) != to_text(now->second, -1)) {
      // Compared as a manifest holds them, with bytes that are not UTF-8 replaced.
      changes.push_back(fmt::format("{} was \"{}\", and is now \"{}\"", name, before, now->second));
    }
  }
  for (const auto& [name, now] : current) {
    // That the data has a hash now, and had none in the first release, is no change.
    if (!saved_by_name.contains(name) && !name.ends_with(" hash"))
      changes.push_back(fmt::format("{} was not set, and is now \"{}\"", name, now));
  }
  return changes;
}

}  // namespace paceline
