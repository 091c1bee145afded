#pragma once

// Files that people take for data sets, and that are not read.

#include <string>
#include <string_view>

#include "common/files/input_file.h"

namespace paceline {

struct ForeignFormat {
  std::string_view what;    // such as "a Parquet file"
  std::string_view way_on;  // sentences
};

// By the file's start, also inside gzip, or else by its name. Null if it is none that is known.
// Throws Error.
const ForeignFormat* foreign_format(const InputFile& file);

// Throws Error, which says what the file is and what to do, if it is of such a format.
void refuse_foreign(const InputFile& file);

}  // namespace paceline
