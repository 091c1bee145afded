#pragma once

// Heavy: include it from source files only.

#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace paceline {

using Json = nlohmann::ordered_json;

// Ends with a newline. Paths and messages need not be valid UTF-8. A negative `indent` gives one
// line.
inline std::string to_text(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace) + "\n";
}

// Ask before parsing what others wrote: copying or printing deep JSON would overflow the stack. The
// parser's own callback could tell the depth, but makes it take quadratic time over a list.
inline bool nests_deeper_than(int deepest, std::string_view text) {
  int depth = 0;
  bool quoted = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '\\') ++at;
    if (letter == '"') quoted = !quoted;
    if (quoted) continue;
    if (letter == ']' || letter == '}') --depth;
    if ((letter == '[' || letter == '{') && ++depth > deepest) return true;
  }
  return false;
}

// The fields that every summary.json has, before anything is known.
inline Json blank_summary(int workers, int servers) {
  return {{"status", "failed"},   {"error", nullptr},
          {"workers", workers},   {"servers", servers},
          {"steps", 0},           {"samples", 0},
          {"restarts", 0},        {"samples_per_sec", nullptr},
          {"step_ms", nullptr},   {"val_accuracy", nullptr},
          {"val_samples", 0},     {"skipped_samples", 0},
          {"bottleneck", nullptr}};
}

}  // namespace paceline
