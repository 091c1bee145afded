#include "common/base/json.h"

#include <fstream>
#include <sstream>

namespace paceline {

Json parse_json(std::string_view text) { return Json::parse(text); }

Json try_parse_json(std::string_view text) { return Json::parse(text, nullptr, false); }

Json read_json(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return try_parse_json(text.view());
}

std::string to_line(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string to_text(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace) + "\n";
}

bool nests_deeper_than(int deepest, std::string_view text) {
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

Json blank_summary(int workers, int servers) {
  return {{"status", "failed"},   {"error", nullptr},
          {"workers", workers},   {"servers", servers},
          {"steps", 0},           {"samples", 0},
          {"restarts", 0},        {"samples_per_sec", nullptr},
          {"step_ms", nullptr},   {"val_accuracy", nullptr},
          {"val_samples", 0},     {"skipped_samples", 0},
          {"bottleneck", nullptr}};
}

}  // namespace paceline
