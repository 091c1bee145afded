#include "worker/pack/image_list.h"

#include <charconv>
#include <cmath>
#include <optional>
#include <unordered_set>

#include "common/base/error.h"
#include "worker/data/formats/file_scan.h"
#include "worker/data/formats/text_file.h"

namespace paceline {
namespace {

constexpr double kLargestKey = 0x1p53;

std::optional<double> to_number(std::string_view word) {
  double value = 0;
  const auto [end, status] = std::from_chars(word.data(), word.data() + word.size(), value);
  if (status != std::errc() || end != word.data() + word.size()) return std::nullopt;
  return value;
}

// Spreadsheets quote a field, and double the quotes inside it.
std::string unquoted(std::string_view field) {
  if (field.size() < 2 || field.front() != '"' || field.back() != '"') return std::string(field);
  std::string text;
  for (std::size_t i = 1; i + 1 < field.size(); i += field[i] == '"' ? 2 : 1) text += field[i];
  return text;
}

// Tabs part the fields. In a line without any, spaces do, up to the first word that is no number.
std::vector<std::string> split_fields(std::string_view line) {
  std::vector<std::string> fields;
  if (line.find('\t') != std::string_view::npos) {
    for (std::size_t tab = 0; (tab = line.find('\t')) != std::string_view::npos;) {
      fields.push_back(unquoted(trimmed(line.substr(0, tab))));
      line = trimmed(line.substr(tab));
    }
  } else {
    for (std::string_view rest = line; to_number(take_word(rest)) && !rest.empty();) {
      fields.emplace_back(take_word(line));
    }
  }
  fields.push_back(unquoted(trimmed(line)));
  return fields;
}

bool is_whole(double value, double limit) {
  return value >= 0 && value < limit && value == std::floor(value);
}

ListedImage parse_line(std::string_view line, const TextFile& text) {
  std::vector<std::string> fields = split_fields(line);
  if (fields.size() < 3) {
    fail("{} is not a key, a label and a path with tabs between them", text.location());
  }
  const std::optional<double> key = to_number(fields.front());
  if (!key || !is_whole(*key, kLargestKey)) {
    fail("{} starts with '{}', where a whole number must be its key", text.location(),
         fields.front());
  }
  ListedImage image{.key = static_cast<std::uint64_t>(*key), .path = std::move(fields.back())};
  for (std::size_t i = 1; i + 1 < fields.size(); ++i) {
    const std::optional<double> label = to_number(fields[i]);
    if (!label) fail("{} has '{}' for a label, which is no number", text.location(), fields[i]);
    if (i == 1 && !is_whole(*label, kLabelLimit)) {
      fail(
          "{} has label {}; a label is a whole number between 0 and {}, which float32 holds "
          "exactly",
          text.location(), fields[i], kLabelLimit - 1);
    }
    image.labels.push_back(static_cast<float>(*label));
  }
  return image;
}

}  // namespace

std::vector<ListedImage> read_image_list(const std::filesystem::path& path) {
  TextFile text{InputFile(path)};
  std::vector<ListedImage> images;
  std::unordered_set<std::uint64_t> keys;
  while (const std::optional<std::string_view> line = text.next_line()) {
    const ListedImage& image = images.emplace_back(parse_line(*line, text));
    if (!keys.insert(image.key).second) fail("{} repeats the key {}", text.location(), image.key);
  }
  if (images.empty()) fail("{} lists no images", path.native());
  return images;
}

}  // namespace paceline
