#include "worker/data/formats/label_file.h"

#include <algorithm>
#include <array>
#include <boost/algorithm/string/classification.hpp>
#include <boost/algorithm/string/split.hpp>
#include <climits>
#include <cmath>
#include <limits>
#include <map>
#include <set>
#include <unordered_map>
#include <unordered_set>
#include <utility>

#include "common/base/error.h"
#include "common/base/text.h"
#include "worker/data/formats/file_scan.h"
#include "worker/data/formats/label_columns.h"
#include "worker/data/formats/text_file.h"
#include "worker/data/image/image_format.h"

namespace paceline {
namespace {

using LabelRow = LabelTable::Row;

bool is_whole_below(double value, double limit) {
  return value >= 0 && value < limit && value == std::floor(value);
}

std::int32_t numbered_label(const LabelTable& table, const LabelRow& row, std::size_t column) {
  const std::optional<double> label = to_number(row[column]);
  if (!label || !is_whole_below(*label, kLabelLimit)) {
    fail(
        "{} has the label '{:.100}', where a whole number between 0 and {} is needed.\nRemove a "
        "row that has no class. For classes that are not numbered so, write names in every row.",
        table.location(row), row[column], kLabelLimit - 1);
  }
  return static_cast<std::int32_t>(*label);
}

std::string listed_path(const LabelTable& table, const LabelRow& row, std::size_t column) {
  if (row[column].size() >= PATH_MAX || row[column].find('\n') != std::string_view::npos) {
    fail("{} has a path of several lines, or of over {} bytes. A quote may be missing.",
         table.location(row), PATH_MAX - 1);
  }
  return std::string(row[column]);
}

// im2rec's: a key, one number or more, and a path.
bool has_keys(const LabelTable& table) {
  const std::vector<std::string>& fields = table.rows.front().fields;
  const bool named_so = lower_case(std::filesystem::path(table.path).extension()) == ".lst";
  if (!table.header.empty() || !to_number(fields.front())) return false;
  if (named_so) return true;
  return fields.size() >= 3 && has_image_extension(fields.back()) &&
         std::all_of(fields.begin(), fields.end() - 1,
                     [](const std::string& field) { return to_number(field).has_value(); });
}

LabelFile read_keyed_rows(const LabelTable& table) {
  constexpr double kKeyLimit = 0x1p53;
  LabelFile file{.has_keys = true};
  std::unordered_set<std::uint64_t> keys;
  for (const LabelRow& row : table.rows) {
    if (row.fields.size() < 3) {
      fail("{} is not a key, a label and a path with tabs between them", table.location(row));
    }
    const std::optional<double> key = to_number(row[0]);
    if (!key || !is_whole_below(*key, kKeyLimit)) {
      fail("{} starts with '{:.100}', where a whole number must be its key", table.location(row),
           row[0]);
    }
    ListedImage image{.line = row.line,
                      .path = listed_path(table, row, row.fields.size() - 1),
                      .label = numbered_label(table, row, 1),
                      .key = static_cast<std::uint64_t>(*key)};
    if (!keys.insert(image.key).second) {
      fail("{} repeats the key {}, which is the first number of a line in a .lst",
           table.location(row), image.key);
    }
    for (std::size_t column = 2; column + 1 < row.fields.size(); ++column) {
      const std::optional<double> label = to_number(row[column]);
      if (!label || std::abs(*label) > std::numeric_limits<float>::max()) {
        fail("{} has '{:.100}' for a label, which is no float32", table.location(row), row[column]);
      }
      image.more_labels.push_back(static_cast<float>(*label));
    }
    file.images.push_back(std::move(image));
  }
  return file;
}

// The different texts in the column of labels.
class LabelTexts {
 public:
  LabelTexts(const LabelTable& table, std::size_t column) : table_(table), column_(column) {
    for (const LabelRow& row : table.rows) {
      ++uses_.try_emplace(row[column], Use{&row}).first->second.rows;
    }
    for (const auto& [text, use] : uses_) numbered_rows_ += to_number(text) ? use.rows : 0;
    for (const auto& [text, use] : uses_) check(text, use);
  }

  bool are_numbers() const { return numbered_rows_ == table_.rows.size(); }

  // In the order of their bytes.
  std::vector<std::string> names() const {
    if (uses_.size() > kLabelLimit) fail("{} has over {} classes", table_.path, kLabelLimit);
    check_repeats();
    std::vector<std::string> names;
    std::unordered_map<std::string, const LabelRow*> spellings;
    for (const auto& [text, use] : uses_) {
      std::string plain = folded_name(text.substr(0, text.find_last_not_of('.') + 1));
      std::ranges::replace(plain, '_', ' ');
      const auto [other, is_new] = spellings.emplace(std::move(plain), use.first);
      // Letters are classes in both cases.
      const auto starts_letter = [](unsigned char byte) { return (byte & 0xC0) != 0x80; };
      if (!is_new && std::ranges::count_if(text, starts_letter) > 1) {
        fail(
            "{} has the class '{}', and line {} has '{}'.\nThey differ only in letter case or in "
            "punctuation. Spell one class in one way, and give two classes different names.",
            table_.location(*use.first), text, other->second->line, (*other->second)[column_]);
      }
      names.emplace_back(text);
    }
    return names;
  }

 private:
  struct Use {
    const LabelRow* first = nullptr;
    std::uint64_t rows = 0;
  };

  void check(std::string_view text, const Use& use) const {
    if (stands_for_nothing(text)) {
      fail("{} has no label{}.\nGive it one, or remove the row.", table_.location(*use.first),
           text.empty() ? "" : fmt::format(", only '{}'", text));
    }
    if (text.find('\n') != std::string_view::npos) {
      fail("{} has a label of several lines. A quote may be missing.", table_.location(*use.first));
    }
    if (is_list(text)) {
      fail(
          "{} has several labels, '{:.100}', and an image has one class.\nIf that is one, write it "
          "as a plain number, or as a name with _ between its words.",
          table_.location(*use.first), text);
    }
    // One slip would turn all numbers into names, and so number the classes anew.
    if (use.rows == 1 && mostly_numbers() && !to_number(text)) {
      fail("{} has the label '{:.100}', and the other lines have numbers",
           table_.location(*use.first), text);
    }
  }

  // Captions, checksums and boxes would each become a class.
  void check_repeats() const {
    constexpr std::size_t kEnoughRows = 50;
    const std::size_t rows = table_.rows.size();
    if (table_.header.empty() || is_label_column(table_.header[column_])) return;
    if (rows < kEnoughRows || 10 * uses_.size() < 9 * rows) return;
    fail(
        "the column '{:.40}' of {} has {} different texts in {} rows, so it seems to hold no "
        "classes.\nCall the column of classes 'label'.",
        table_.header[column_], table_.path, uses_.size(), rows);
  }

  bool mostly_numbers() const { return 2 * numbered_rows_ >= table_.rows.size(); }

  bool stands_for_nothing(std::string_view text) const {
    constexpr std::array kAlways = {"", "NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "NULL", "null"};
    constexpr std::array kAmongNumbers = {"na", "nan", "none", "?", "-"};
    return std::ranges::find(kAlways, text) != kAlways.end() ||
           (mostly_numbers() &&
            std::ranges::find(kAmongNumbers, lower_case(std::string(text))) != kAmongNumbers.end());
  }

  // "pear 2" and "tench, Tinca tinca" are names. "cat dog" is a list if there are cats and dogs.
  bool is_list(std::string_view text) const {
    if (text.size() < 2) return false;
    if (text.find_first_of(";|") != std::string_view::npos) return true;
    if (text.starts_with('[') && text.ends_with(']')) return true;
    const bool commas = text.find(',') != std::string_view::npos;
    std::vector<std::string> parts;
    boost::split(parts, text, boost::is_any_of(commas ? "," : " "), boost::token_compress_on);
    if (parts.size() < 2) return false;
    const auto is_class = [&](const std::string& part) { return uses_.contains(trimmed(part)); };
    const auto is_number = [](const std::string& part) {
      return to_number(trimmed(part)).has_value();
    };
    const bool tags = !table_.header.empty() && plain_column_name(table_.header[column_]) == "tags";
    return tags || std::ranges::all_of(parts, is_class) || std::ranges::all_of(parts, is_number) ||
           (commas && (std::ranges::any_of(parts, is_class) || is_number(parts.front())));
  }

  const LabelTable& table_;
  std::size_t column_;
  std::map<std::string_view, Use> uses_;
  std::uint64_t numbered_rows_ = 0;
};

// In the order of the numbers beside them.
std::vector<std::string> names_of_numbers(const LabelTable& table, const LabelColumns& columns) {
  std::map<std::int32_t, std::string_view> by_label;
  for (const LabelRow& row : table.rows) {
    by_label.emplace(numbered_label(table, row, columns.label), row[*columns.class_name]);
  }
  std::vector<std::string> names;
  names.reserve(by_label.size());
  for (const auto& [label, name] : by_label) names.emplace_back(name);
  return names;
}

LabelFile read_labelled_rows(LabelTable table) {
  const LabelColumns columns = find_label_columns(table);
  // Names say more than the numbers beside them, and those tell only the order.
  const std::size_t column = columns.class_name.value_or(columns.label);
  for (LabelRow& row : table.rows) {
    if (column < row.fields.size()) row.fields[column] = composed_name(row[column]);
  }
  const LabelTexts texts(table, column);
  LabelFile file;
  if (!texts.are_numbers()) file.class_names = texts.names();
  if (columns.class_name) {
    std::vector<std::string> ordered = names_of_numbers(table, columns);
    if (std::set(ordered.begin(), ordered.end()) ==
        std::set(file.class_names.begin(), file.class_names.end())) {
      file.class_names = std::move(ordered);
    }
  }
  std::unordered_map<std::string_view, std::int32_t> labels;
  for (const std::string& name : file.class_names) labels.emplace(name, labels.size());

  for (const LabelRow& row : table.rows) {
    ListedImage image{
        .line = row.line,
        .path = listed_path(table, row, columns.image),
        .label = labels.empty() ? numbered_label(table, row, column) : labels.at(row[column]),
        .key = file.images.size()};
    if (columns.subset) {
      image.subset = subset_of(table, row, *columns.subset);
      if (!image.subset) {
        fail(
            "{} has '{:.100}' in the column that splits the rows.\nWrite train, val or test there, "
            "or remove the column.",
            table.location(row), row[*columns.subset]);
      }
    }
    file.images.push_back(std::move(image));
  }
  return file;
}

}  // namespace

LabelFile read_label_file(const InputFile& file) {
  LabelTable table = read_label_table(file);
  return has_keys(table) ? read_keyed_rows(table) : read_labelled_rows(std::move(table));
}

bool named_like_label_file(const std::filesystem::path& path) {
  constexpr std::array kEndings = {".csv", ".tsv", ".txt", ".lst", ".list"};
  return std::ranges::find(kEndings, lower_case(path.extension())) != kEndings.end();
}

}  // namespace paceline
