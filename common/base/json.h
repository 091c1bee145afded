#pragma once

// Heavy: include it from source files only. Parse and print through these functions, so that the
// library's parser and printer are compiled once.

#include <filesystem>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>

namespace paceline {

using Json = nlohmann::ordered_json;

// Throws Json::exception, also for text that is nested more than 64 deep, or whose objects are too
// wide to be read in proportion to its length: one of 10,000 fields is always read.
Json parse_json(std::string_view text);

// A discarded value where parse_json throws.
Json try_parse_json(std::string_view text);

// A discarded value if the file cannot be read, is larger than 64 MiB, or cannot be parsed.
Json read_json(const std::filesystem::path& path);

// One line, without its end. Paths and messages need not be valid UTF-8.
std::string to_line(const Json& json);

// Ends with a newline. A negative `indent` gives one line.
std::string to_text(const Json& json, int indent);

// Ask before parsing what others wrote: copying or printing deep JSON would overflow the stack. The
// parser's own callback could tell the depth, but makes it take quadratic time over a list.
bool nests_deeper_than(int deepest, std::string_view text);

// The fields that every summary.json has, before anything is known.
Json blank_summary(int workers, int servers);

}  // namespace paceline
