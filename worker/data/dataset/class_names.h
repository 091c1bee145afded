#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace paceline {

// The names in a text file with one to a line, from class 0 on. They differ, and there is at least
// one. Double quotes around a name keep the blanks at its ends. Throws Error.
std::vector<std::string> read_class_names(const std::filesystem::path& path);

// The text of such a file. Throws Error for a name that read_class_names would not give back.
std::string class_names_text(const std::vector<std::string>& names);

// The numbers that the names spell in digits, if they all do, and no two the same.
std::optional<std::vector<std::int32_t>> class_numbers(const std::vector<std::string>& names);

// Where the class names of a RecordIO file are kept, if it has any.
inline std::filesystem::path class_names_beside(std::filesystem::path records) {
  return records.replace_extension(".classes");
}

// From the .classes files beside `records`, or none if there is no such file. Throws Error unless
// all have one, these agree, and they have a name for `highest_label`.
std::vector<std::string> class_names_of_records(const std::vector<std::filesystem::path>& records,
                                                std::int32_t highest_label);

}  // namespace paceline
