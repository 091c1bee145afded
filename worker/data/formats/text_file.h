#pragma once

// Lists that people edit and save with any tool: .idx, label files and class names.

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "common/files/input_file.h"

namespace paceline {

inline constexpr std::string_view kByteOrderMark = "\xEF\xBB\xBF";

// The lines of a file of up to 4 GiB. It is UTF-8, with or without a byte-order mark, and may end
// its lines with LF, CRLF or CR.
class TextFile {
 public:
  // Throws Error.
  explicit TextFile(const InputFile& file);

  // The next line that is not blank, without the blanks around it.
  std::optional<std::string_view> next_line();

  // The same with those blanks, where a tab at the start stands for an empty field.
  std::optional<std::string_view> next_untrimmed_line();

  // Of the line last returned, from 1 on.
  std::uint64_t line_number() const { return number_; }

  // Such as "line 3 of train.lst", for the line last returned.
  std::string location() const;

 private:
  std::string path_;
  std::string text_;
  std::size_t at_ = 0;
  std::uint64_t number_ = 0;
};

// Without spaces and tabs at either end.
std::string_view trimmed(std::string_view text);

// Removes the first word from `text`, and returns it.
std::string_view take_word(std::string_view& text);

// The finite number that all of `text` spells, such as 3, +3, 3.0 or 3e0.
std::optional<double> to_number(std::string_view text);

// In Unicode's composed form. What is not UTF-8 stays as it is.
std::string composed_name(std::string_view name);

// Equal for names that differ only in letter case or in Unicode form, as they do between Windows,
// macOS and Linux.
std::string folded_name(std::string_view name);

}  // namespace paceline
