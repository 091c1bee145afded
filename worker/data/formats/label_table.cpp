#include "worker/data/formats/label_table.h"

#include <algorithm>
#include <boost/spirit/home/x3/char.hpp>
#include <boost/spirit/home/x3/core.hpp>
#include <boost/spirit/home/x3/operator.hpp>
#include <span>
#include <tuple>
#include <utility>

#include "common/base/error.h"
#include "common/base/text.h"
#include "worker/data/formats/text_file.h"
#include "worker/data/image/image_format.h"

namespace paceline {
namespace {

using TableFields = std::vector<std::string>;

// The separator and the header are told from so many lines.
constexpr std::size_t kTellingLines = 50;
constexpr std::size_t kMostTitleRows = 10;
constexpr int kMostLinesInRow = 100;
constexpr std::size_t kMostRowBytes = 1 << 20;

bool ends_like_image(std::string_view field) {
  return field.find('.') != std::string_view::npos && has_image_extension(field);
}

bool names_an_image(const TableFields& fields) {
  return std::ranges::any_of(fields, ends_like_image);
}

bool spells_number(std::string_view field) { return to_number(field).has_value(); }

// Nothing if a quote is still open at the end.
std::optional<TableFields> split_at(std::string_view line, char separator) {
  namespace x3 = boost::spirit::x3;
  const auto quoted = '"' >> *(~x3::char_('"') | ('"' >> x3::char_('"'))) >> '"';
  TableFields fields;
  for (std::size_t start = 0; start <= line.size();) {
    start = std::min(line.find_first_not_of(' ', start), line.size());
    std::string text;
    const auto* after = line.begin() + start;
    const bool in_quotes = line.substr(start).starts_with('"');
    if (in_quotes && !x3::parse(after, line.end(), quoted, text)) return std::nullopt;
    const std::size_t closed = after - line.begin();
    const std::size_t end = std::min(line.find(separator, closed), line.size());
    const bool whole = in_quotes && trimmed(line.substr(closed, end - closed)).empty();
    fields.emplace_back(trimmed(whole ? text : line.substr(start, end - start)));
    start = end + 1;
  }
  while (!fields.empty() && fields.back().empty()) fields.pop_back();
  return fields;
}

// Paths and class names may have spaces of their own. A path ends with its file's ending, and
// starts the line or else follows the labels.
TableFields split_at_spaces(std::string_view line) {
  std::vector<std::string_view> words;
  while (!trimmed(line).empty()) words.push_back(take_word(line));
  const auto image = std::ranges::find_if(words, ends_like_image);
  if (image == words.end()) return {words.begin(), words.end()};
  const auto joined = [](auto first, auto last) {
    return std::string(first->begin(), last->end());
  };
  if (image + 1 == words.end()) {
    auto first = std::find_if_not(words.begin(), image, spells_number);
    if (first == words.begin() && first != image) ++first;
    TableFields fields(words.begin(), first);
    fields.push_back(joined(first, image));
    return fields;
  }
  TableFields fields = {joined(words.begin(), image)};
  if (std::none_of(image + 1, words.end(), spells_number) && !subset_named(words.back())) {
    fields.push_back(joined(image + 1, words.end() - 1));
  } else {
    fields.insert(fields.end(), image + 1, words.end());
  }
  return fields;
}

// Tabs and spaces may stand for each other.
std::optional<TableFields> split_row(std::string_view line, char separator) {
  if (separator != ' ' && separator != '\t') return split_at(line, separator);
  if (trimmed(line).find('\t') != std::string_view::npos) return split_at(line, '\t');
  if (trimmed(line).starts_with('"') || line.find(" \"") != std::string_view::npos) {
    return split_at(trimmed(line), ' ');
  }
  return split_at_spaces(line);
}

// The one that sets an image's name apart in most lines, or else splits most.
char choose_separator(std::span<const std::string_view> lines) {
  char best = ' ';
  std::pair<int, int> best_score;
  for (const char separator : {'\t', ';', '|', ',', ' '}) {
    std::pair<int, int> score;
    for (const std::string_view line : lines) {
      if (line.size() > kMostRowBytes || line.find(separator) == std::string_view::npos) continue;
      const std::optional<TableFields> fields = split_row(line, separator);
      if (!fields || fields->size() < 2) continue;
      // Spaces would also find "a.jpg" in "a.jpg , cat", or in "cat, a.jpg".
      const bool padding = separator == ' ' && best_score.first > 0;
      score.first += names_an_image(*fields) && !padding ? 1 : 0;
      ++score.second;
    }
    if (score > best_score) std::tie(best, best_score) = std::pair(separator, score);
  }
  return best;
}

bool is_comment_line(std::string_view line) { return line.starts_with("# "); }

LabelTable read_table_rows(const InputFile& file) {
  TextFile text(file);
  std::vector<std::string_view> lines;
  std::vector<std::uint64_t> numbers;
  while (const std::optional<std::string_view> line = text.next_untrimmed_line()) {
    if (is_comment_line(*line)) continue;
    lines.push_back(*line);
    numbers.push_back(text.line_number());
  }
  const char separator =
      choose_separator(std::span(lines).first(std::min(lines.size(), kTellingLines)));

  std::vector<LabelTable::Row> rows;
  for (std::size_t next = 0; next < lines.size();) {
    const std::uint64_t number = numbers[next];
    std::string row;
    std::optional<TableFields> fields;
    for (int count = 0; !fields; ++count) {
      if (next == lines.size() || count == kMostLinesInRow) {
        fail("line {} of {} opens a quote that is not closed within {} lines", number,
             file.path().native(), kMostLinesInRow);
      }
      row.append(count > 0 ? "\n" : "").append(lines[next++]);
      if (row.size() > kMostRowBytes) {
        fail("line {} of {} is beyond the limit of 1 MiB for a row", number, file.path().native());
      }
      fields = split_row(row, separator);
    }
    if (fields->size() > kMostLabelColumns) {
      fail("line {} of {} has {} columns, and the limit is {}.\nKeep those of the image and label.",
           number, file.path().native(), fields->size(), kMostLabelColumns);
    }
    if (!fields->empty()) rows.push_back({number, *std::move(fields)});
  }
  return {.path = file.path(), .separator = separator, .rows = std::move(rows)};
}

// Those of a table whose columns have no names: 0, 1, 2 and so on.
bool is_pandas_header(const TableFields& fields) {
  const std::size_t first = fields.front().empty() ? 1 : 0;
  for (std::size_t column = first; column < fields.size(); ++column) {
    if (fields[column] != std::to_string(column - first)) return false;
  }
  return true;
}

// A class comes again further down its column, and the name of a column does not.
bool shares_a_field(const TableFields& fields, std::span<const LabelTable::Row> rows) {
  return std::ranges::any_of(rows, [&](const LabelTable::Row& row) {
    for (std::size_t column = 0; column < std::min(fields.size(), row.fields.size()); ++column) {
      if (!fields[column].empty() && row[column] == fields[column]) return row.fields != fields;
    }
    return false;
  });
}

std::optional<std::size_t> find_header(std::span<const LabelTable::Row> rows) {
  bool first_wide = true;
  for (std::size_t row = 0; row < std::min(rows.size(), kMostTitleRows); ++row) {
    const TableFields& fields = rows[row].fields;
    if (names_an_image(fields)) break;
    if (fields.size() < 2) continue;
    const bool image = std::ranges::any_of(fields, image_column_rank);
    const bool label = std::ranges::any_of(fields, is_label_column);
    if (image && label) return row;
    const bool first = std::exchange(first_wide, false);
    const bool words = std::ranges::none_of(fields, spells_number) && !shares_a_field(fields, rows);
    if (first && words && (image || label)) return row;
    if (row + 1 == rows.size()) break;
    const TableFields& below = rows[row + 1].fields;
    if (names_an_image(below) && (words || is_pandas_header(fields))) return row;
    if (first && words && std::ranges::any_of(below, spells_number)) return row;
  }
  return std::nullopt;
}

bool is_compound(std::string_view name, std::initializer_list<std::string_view> stems,
                 std::initializer_list<std::string_view> endings) {
  return std::ranges::any_of(stems, [&](std::string_view stem) {
    return name.starts_with(stem) &&
           std::ranges::find(endings, name.substr(stem.size())) != endings.end();
  });
}

}  // namespace

std::string LabelTable::location(const Row& row) const {
  return fmt::format("line {} of {}", row.line, path);
}

LabelTable read_label_table(const InputFile& file) {
  LabelTable table = read_table_rows(file);
  if (const std::optional<std::size_t> header = find_header(table.rows)) {
    table.header = table.rows[*header].fields;
    table.rows.erase(table.rows.begin(), table.rows.begin() + static_cast<std::ptrdiff_t>(*header));
    // Files that were joined have it several times.
    std::erase_if(table.rows,
                  [&](const LabelTable::Row& row) { return row.fields == table.header; });
  } else {
    // Several tabs may line the columns up.
    for (LabelTable::Row& row : table.rows) std::erase(row.fields, "");
  }
  if (table.rows.empty()) fail("{} lists no images", table.path);
  return table;
}

std::string plain_column_name(std::string_view name) {
  std::string plain = lower_case(std::string(name));
  std::erase_if(plain, [](char letter) {
    return std::string_view(" _-.:#()").find(letter) != std::string_view::npos;
  });
  return plain;
}

int image_column_rank(std::string_view name) {
  const std::string plain = plain_column_name(name);
  if (is_compound(plain, {"", "image", "img", "file", "imagefile"}, {"path", "paths"})) return 3;
  if (plain == "fname" || is_compound(plain, {"image", "img", "file", "photo", "picture"},
                                      {"", "s", "id", "name", "names", "file", "filename"})) {
    return 2;
  }
  return plain == "id" || plain == "idcode" || plain == "name" ? 1 : 0;
}

bool is_label_column(std::string_view name) {
  const std::string plain = plain_column_name(name);
  return plain.ends_with("label") || plain.ends_with("labels") ||
         is_compound(plain, {"label", "class", "category", "target", "tag"},
                     {"", "s", "es", "id", "idx", "index", "name", "number", "1", "2", "3"});
}

std::optional<Subset> subset_named(std::string_view word) {
  const std::string lower = lower_case(std::string(word));
  if (lower == "train" || lower == "training") return Subset::kTraining;
  if (lower == "val" || lower == "valid" || lower == "validation" || lower == "dev") {
    return Subset::kValidation;
  }
  if (lower == "test" || lower == "testing") return Subset::kTest;
  return std::nullopt;
}

}  // namespace paceline
