#include "worker/data/formats/label_columns.h"

#include <algorithm>
#include <span>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/base/units.h"
#include "worker/data/formats/text_file.h"
#include "worker/data/image/image_format.h"

namespace paceline {
namespace {

class ColumnFinder {
 public:
  explicit ColumnFinder(const LabelTable& table)
      : table_(table), first_rows_(table.rows.data(), std::min(table.rows.size(), kTellingRows)) {}

  LabelColumns run() {
    find_filled_columns();
    LabelColumns columns{.image = take(find_image())};
    check_row_widths(columns.image);
    if (const std::optional<std::size_t> subset = find_subset()) columns.subset = take(*subset);
    keep_possible_labels();
    if (open_.empty() || (open_.size() == 1 && open_[0] < columns.image && counts_rows(open_[0]) &&
                          table_.rows.size() >= kTooManyForChance)) {
      fail("{} has no column of labels.\nEach line needs an image and its class, as in: a.jpg,cat",
           table_.path);
    }
    if (open_.size() == 2 && holds_numbers(open_[1])) std::swap(open_[0], open_[1]);
    if (open_.size() == 2 && holds_numbers(open_[0]) && !holds_numbers(open_[1]) &&
        go_together(open_[0], open_[1])) {
      columns.class_name = take(open_[1]);
    }
    if (open_.size() > 1) {
      std::ranges::sort(open_);
      fail(
          "{} has several columns that may be the label: {}.\nAn image has one class. Call its "
          "column 'label' in a header, and remove any other that is named like a label.",
          table_.path, describe(open_));
    }
    columns.label = open_.front();
    return columns;
  }

 private:
  using Columns = std::vector<std::size_t>;

  static constexpr std::size_t kTellingRows = 100;
  static constexpr std::size_t kTooManyForChance = 10;

  std::string_view name(std::size_t column) const {
    return column < table_.header.size() ? std::string_view(table_.header[column]) : "";
  }

  std::string describe(const Columns& columns) const {
    constexpr std::size_t kMostNamed = 8;
    std::vector<std::string> parts;
    for (const std::size_t column : columns) {
      if (parts.size() == kMostNamed) {
        parts.push_back(fmt::format("{} more", columns.size() - kMostNamed));
        break;
      }
      parts.push_back(name(column).empty() ? fmt::format("column {}", column + 1)
                                           : fmt::format("'{:.40}'", name(column)));
    }
    return format_list(parts);
  }

  std::size_t take(std::size_t column) {
    std::erase(open_, column);
    return column;
  }

  template <typename Test>
  Columns open_where(Test test) const {
    Columns columns = open_;
    std::erase_if(columns, [&](std::size_t column) { return !test(column); });
    return columns;
  }

  template <typename Test>
  bool mostly(std::size_t column, Test test) const {
    const auto passes = [&](const LabelTable::Row& row) { return test(row[column]); };
    return 2 * std::ranges::count_if(first_rows_, passes) > std::ssize(first_rows_);
  }

  bool holds_numbers(std::size_t column) const {
    return mostly(column, [](std::string_view field) { return to_number(field).has_value(); });
  }

  bool never_repeats(std::size_t column) const {
    std::unordered_set<std::string_view> seen;
    return std::ranges::all_of(first_rows_,
                               [&](const auto& row) { return seen.insert(row[column]).second; });
  }

  bool counts_rows(std::size_t column) const {
    double next = first_rows_.front()[column] == "1" ? 1 : 0;
    return !is_label_column(name(column)) && std::ranges::all_of(first_rows_, [&](const auto& row) {
      return to_number(row[column]) == next++;
    });
  }

  // Whether each value of one column always comes with the same of the other.
  bool go_together(std::size_t first, std::size_t second) const {
    std::unordered_map<std::string_view, std::string_view> there;
    std::unordered_map<std::string_view, std::string_view> back;
    return std::ranges::all_of(table_.rows, [&](const LabelTable::Row& row) {
      return there.emplace(row[first], row[second]).first->second == row[second] &&
             back.emplace(row[second], row[first]).first->second == row[first];
    });
  }

  // A column of labels stays even if it is empty, so that no other is taken for it.
  void find_filled_columns() {
    std::vector<bool> filled(kMostLabelColumns);
    for (const LabelTable::Row& row : table_.rows) {
      for (std::size_t column = 0; column < row.fields.size(); ++column) {
        if (!row[column].empty()) filled[column] = true;
      }
    }
    for (std::size_t column = 0; column < filled.size(); ++column) {
      if (filled[column] || is_label_column(name(column))) open_.push_back(column);
    }
  }

  std::size_t find_image() const {
    Columns columns = open_where([&](std::size_t column) {
      return mostly(column, [](std::string_view field) { return has_image_extension(field); });
    });
    const bool have_endings = !columns.empty();
    if (!have_endings) {
      columns = open_where([&](std::size_t column) { return !is_label_column(name(column)); });
    }
    const auto rank = [&](std::size_t column) { return image_column_rank(name(column)); };
    const int best = columns.empty() ? 0 : rank(std::ranges::max(columns, {}, rank));
    std::erase_if(columns, [&](std::size_t column) { return rank(column) < best; });
    if (columns.size() == 1) return columns.front();
    if (have_endings || best > 0) {
      fail("{} has several columns that may be the image: {}.\nCall the right one 'path'.",
           table_.path, describe(columns));
    }
    if (columns.size() == 3 && counts_rows(columns[0])) columns.erase(columns.begin());
    if (columns.size() != 2) {
      fail(
          "{} has no column of image files, among {}.\nCall that column 'path' in a header. "
          "Pixels in a table are not read: save them as images first.",
          table_.path, format_count(open_.size(), "column"));
    }
    return !never_repeats(columns[0]) && never_repeats(columns[1]) ? columns[1] : columns[0];
  }

  // Under a header a row may leave out its last fields, unless a space in a name could hide one.
  void check_row_widths(std::size_t image) const {
    const bool has_header = !table_.header.empty();
    const auto width_of = [](const LabelTable::Row& row) { return row.fields.size(); };
    std::vector<std::size_t> widths(first_rows_.size());
    std::ranges::transform(first_rows_, widths.begin(), width_of);
    std::ranges::sort(widths);
    const std::size_t width = has_header ? table_.header.size() : widths[widths.size() / 2];
    for (const LabelTable::Row& row : table_.rows) {
      if (width_of(row) > width) {
        fail(
            "{} has {}, and {} {}.\nAn image has one label, and a field with a separator in it "
            "needs double quotes.",
            table_.location(row), format_count(width_of(row), "field"),
            has_header ? "the header" : "other lines", width);
      }
      if ((!has_header || table_.separator == ' ') && width_of(row) < width) {
        fail("{} has only {} of {} fields: '{:.100}' lacks its image or its label",
             table_.location(row), width_of(row), width, row[0]);
      }
      if (row[image].empty()) fail("{} names no image", table_.location(row));
    }
  }

  // The only other column is the label, even if the classes are train and test.
  std::optional<std::size_t> find_subset() const {
    if (open_.size() < 2) return std::nullopt;
    const Columns columns = open_where([&](std::size_t column) {
      if (is_label_column(name(column))) return false;
      const std::string plain = plain_column_name(name(column));
      const auto differs = [&](const auto& row) { return row[column] != table_.rows[0][column]; };
      if (plain == "split" || plain == "subset" || plain == "set" || plain == "partition" ||
          plain == "usage") {
        return std::ranges::any_of(table_.rows, differs);
      }
      const auto tells = [&](const auto& row) {
        return subset_of(table_, row, column).has_value();
      };
      return std::ranges::all_of(first_rows_, tells) && std::ranges::any_of(table_.rows, differs);
    });
    if (columns.size() > 1) {
      fail("{} has several columns that split its rows: {}.\nKeep one of them.", table_.path,
           describe(columns));
    }
    return columns.empty() ? std::nullopt : std::optional(columns.front());
  }

  void keep_possible_labels() {
    const auto narrow = [&](auto test) {
      if (Columns columns = open_where(test); !columns.empty()) open_ = std::move(columns);
    };
    narrow([&](std::size_t column) { return is_label_column(name(column)); });
    narrow([&](std::size_t column) {
      const std::string plain = plain_column_name(name(column));
      return plain == "breed" || plain == "species" || plain == "diagnosis" || plain == "dx";
    });
    // Ids, and the index that pandas writes first, which may have been shuffled.
    narrow([&](std::size_t column) {
      const std::string plain = plain_column_name(name(column));
      const bool unnamed = plain.empty() || plain.starts_with("unnamed") || plain == "index";
      const bool is_id = plain == "id" || (unnamed && column == 0 && holds_numbers(column));
      return !(is_id && never_repeats(column));
    });
    narrow([&](std::size_t column) {
      return !subset_of(table_, table_.rows[0], column) || holds_numbers(column) ||
             !mostly(column, [&](auto field) { return field == table_.rows[0][column]; });
    });
    // Tiny ImageNet has a class's name and then the corners of a box.
    if (table_.header.empty() && open_ == Columns{1, 2, 3, 4, 5} &&
        open_where([&](std::size_t column) { return holds_numbers(column); }) ==
            Columns{2, 3, 4, 5}) {
      open_ = {1};
    }
  }

  const LabelTable& table_;
  std::span<const LabelTable::Row> first_rows_;
  Columns open_;  // those that have no meaning yet
};

}  // namespace

LabelColumns find_label_columns(const LabelTable& table) { return ColumnFinder(table).run(); }

std::optional<Subset> subset_of(const LabelTable& table, const LabelTable::Row& row,
                                std::size_t column) {
  std::string name = column < table.header.size() ? plain_column_name(table.header[column]) : "";
  // A header may ask a question, as fastai's is_valid and CUB's is_training_image do.
  if (name.starts_with("is")) name.erase(0, 2);
  if (name.ends_with("image")) name.erase(name.size() - 5);
  const std::optional<Subset> asked = subset_named(name);
  if (!asked) return subset_named(row[column]);
  const std::string answer = lower_case(std::string(row[column]));
  if (answer == "true" || answer == "1") return asked;
  if (answer != "false" && answer != "0") return std::nullopt;
  return asked == Subset::kTraining ? Subset::kValidation : Subset::kTraining;
}

}  // namespace paceline
