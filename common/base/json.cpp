#include "common/base/json.h"

#include <array>
#include <cstdint>
#include <fstream>
#include <vector>

namespace paceline {
namespace {

// Gives `test` the letters that are in no string, in order, until it holds for one.
template <typename Test>
bool any_outside_strings(std::string_view text, Test test) {
  bool quoted = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const char letter = text[at];
    if (letter == '\\') ++at;
    if (letter == '"') quoted = !quoted;
    if (!quoted && test(letter)) return true;
  }
  return false;
}

// An object keeps its fields in order, so the parser compares each name with all before it.
bool has_too_wide_objects(std::string_view text) {
  std::uint64_t comparisons_left = 60'000'000 + 16 * std::uint64_t{text.size()};
  std::vector<std::uint64_t> fields;  // so far, of each open object
  return any_outside_strings(text, [&](char letter) {
    if (letter == '{') fields.push_back(0);
    if (fields.empty()) return false;
    if (letter == '}') fields.pop_back();
    if (letter != ':') return false;
    if (fields.back() > comparisons_left) return true;
    comparisons_left -= fields.back()++;
    return false;
  });
}

// Null if nothing speaks against parsing it.
const char* limit_exceeded_by(std::string_view text) {
  constexpr int kDeepest = 64;
  if (nests_deeper_than(kDeepest, text)) return "it is nested more than 64 deep";
  return has_too_wide_objects(text) ? "its objects have too many fields" : nullptr;
}

}  // namespace

Json parse_json(std::string_view text) {
  constexpr int kLimitError = 599;  // beyond the library's own numbers
  if (const char* limit = limit_exceeded_by(text))
    throw Json::other_error::create(kLimitError, limit, nullptr);
  return Json::parse(text);
}

Json try_parse_json(std::string_view text) {
  return Json::parse(limit_exceeded_by(text) == nullptr ? text : "", nullptr, false);
}

Json read_json(const std::filesystem::path& path) {
  constexpr std::size_t kLongest = std::size_t{64} << 20;
  std::ifstream file(path);
  std::string text;
  for (std::array<char, 1 << 16> block{}; file && text.size() <= kLongest;) {
    text.append(block.data(), file.read(block.data(), block.size()).gcount());
  }
  if (text.size() > kLongest) text.clear();
  return try_parse_json(text);
}

std::string to_line(const Json& json) {
  return json.dump(-1, ' ', false, Json::error_handler_t::replace);
}

std::string to_text(const Json& json, int indent) {
  return json.dump(indent, ' ', false, Json::error_handler_t::replace) + "\n";
}

bool nests_deeper_than(int deepest, std::string_view text) {
  int depth = 0;
  return any_outside_strings(text, [&](char letter) {
    if (letter == ']' || letter == '}') --depth;
    return (letter == '[' || letter == '{') && ++depth > deepest;
  });
}

Json blank_summary(int workers, int servers) {
  return {{"status", "failed"},
          {"error", nullptr},
          {"workers", workers},
          {"servers", servers},
          {"steps", 0},
          {"samples", 0},
          {"restarts", 0},
          {"samples_per_sec", nullptr},
          {"step_ms", nullptr},
          {"val_accuracy", nullptr},
          {"val_samples", 0},
          {"skipped_samples", 0},
          {"bottleneck", nullptr},
          {"local_steps", nullptr},
          {"failovers", 0}};
}

}  // namespace paceline
