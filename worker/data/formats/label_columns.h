#pragma once

#include <cstddef>
#include <optional>

#include "worker/data/formats/label_table.h"

namespace paceline {

// What the columns of a label file mean.
struct LabelColumns {
  std::size_t image = 0;
  std::size_t label = 0;
  std::optional<std::size_t> class_name;  // beside a label that is a number
  std::optional<std::size_t> subset;
};

// By the header's names, or else by what the columns hold. Throws Error where that leaves a doubt,
// and for a row that does not fit the others.
LabelColumns find_label_columns(const LabelTable& table);

// What a row says in the column of subsets; nothing if that is no subset.
std::optional<Subset> subset_of(const LabelTable& table, const LabelTable::Row& row,
                                std::size_t column);

}  // namespace paceline
