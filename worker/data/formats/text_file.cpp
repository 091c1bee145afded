#include "worker/data/formats/text_file.h"

#include <utf8proc.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <cstdlib>
#include <memory>

#include "common/base/error.h"
#include "common/base/text.h"

namespace paceline {
namespace {

constexpr std::string_view kBlanks = " \t";

std::string normalised(std::string_view text, int options) {
  utf8proc_uint8_t* result = nullptr;
  const utf8proc_ssize_t size =
      utf8proc_map(reinterpret_cast<const utf8proc_uint8_t*>(text.data()), std::ssize(text),
                   &result, static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<utf8proc_uint8_t, void (*)(void*)> owner(result, std::free);
  return size < 0 ? std::string(text) : std::string(result, result + size);
}

}  // namespace

TextFile::TextFile(const InputFile& file) : path_(file.path()) {
  constexpr std::uint64_t kLimit = std::uint64_t{4} << 30;
  if (file.size() > kLimit) fail("{} is beyond the limit of 4 GiB for a list", path_);
  text_.resize(file.size());
  file.read(0, std::as_writable_bytes(std::span(text_)));
  require_text(text_, path_);
}

std::optional<std::string_view> TextFile::next_line() {
  const std::optional<std::string_view> line = next_untrimmed_line();
  return line ? std::optional(trimmed(*line)) : std::nullopt;
}

std::optional<std::string_view> TextFile::next_untrimmed_line() {
  while (at_ < text_.size()) {
    const std::string_view rest = std::string_view(text_).substr(at_);
    std::string_view line(rest.begin(), std::ranges::find_if(rest, [](char letter) {
                            return letter == '\n' || letter == '\r';
                          }));
    at_ += line.size() + (rest.substr(line.size()).starts_with("\r\n") ? 2 : 1);
    ++number_;
    // Files that were joined have a mark at the start of each.
    if (line.starts_with(kByteOrderMark)) line.remove_prefix(kByteOrderMark.size());
    if (!trimmed(line).empty()) return line;
  }
  return std::nullopt;
}

std::string TextFile::location() const { return fmt::format("line {} of {}", number_, path_); }

std::string_view trimmed(std::string_view text) {
  text.remove_prefix(std::min(text.find_first_not_of(kBlanks), text.size()));
  return text.substr(0, text.find_last_not_of(kBlanks) + 1);
}

std::string_view take_word(std::string_view& text) {
  text = trimmed(text);
  const std::string_view word = text.substr(0, text.find_first_of(kBlanks));
  text.remove_prefix(word.size());
  return word;
}

std::optional<double> to_number(std::string_view text) {
  if (text.starts_with('+')) text.remove_prefix(1);
  double value = 0;
  const char* const end = text.data() + text.size();
  const std::from_chars_result read = std::from_chars(text.data(), end, value);
  if (read.ec != std::errc() || read.ptr != end || !std::isfinite(value)) return std::nullopt;
  return value;
}

std::string composed_name(std::string_view name) { return normalised(name, UTF8PROC_COMPOSE); }

std::string folded_name(std::string_view name) {
  return normalised(name, UTF8PROC_COMPOSE | UTF8PROC_COMPAT | UTF8PROC_CASEFOLD);
}

}  // namespace paceline
