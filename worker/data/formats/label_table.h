#pragma once

// The rows and fields of a label file, before they have a meaning.

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "common/files/input_file.h"

namespace paceline {

inline constexpr std::size_t kMostLabelColumns = 4096;

struct LabelTable {
  struct Row {
    std::uint64_t line = 0;
    std::vector<std::string> fields;  // at least one, and the last is not empty

    std::string_view operator[](std::size_t column) const {
      return column < fields.size() ? std::string_view(fields[column]) : std::string_view();
    }
  };

  std::string path;
  char separator = ',';
  std::vector<std::string> header;  // none if the file has none; no field is empty then
  std::vector<Row> rows;            // never none

  // Such as "line 3 of train.csv".
  std::string location(const Row& row) const;
};

// Tabs, semicolons, bars, commas or spaces part the fields, whichever the first lines show. Fields
// may be quoted as in CSV. Empty rows, lines that start with "# ", and titles above a header are
// dropped. Throws Error.
LabelTable read_label_table(const InputFile& file);

// What the names of columns say, in any case and with any punctuation.

// 3 for the likes of "image_path", 2 for "filename" or "image_id", 1 for "id", and otherwise 0.
int image_column_rank(std::string_view name);
// Such as "label", "class_id" or "fine_label".
bool is_label_column(std::string_view name);
// "Class ID" becomes "classid".
std::string plain_column_name(std::string_view name);

enum class Subset : std::uint8_t { kTraining, kValidation, kTest };

// For words such as "train", "Valid" or "test".
std::optional<Subset> subset_named(std::string_view word);

}  // namespace paceline
