#include "common/program/printable.h"

#include <fmt/core.h>
#include <utf8.h>

#include <cstdint>

namespace paceline {
namespace {

bool steers_terminal(std::uint32_t code) {
  const auto within = [code](std::uint32_t first, std::uint32_t last) {
    return code >= first && code <= last;
  };
  // C0; DEL and C1; then Unicode's Bidi_Control, with the separators of lines and paragraphs.
  return code < 0x20 || within(0x7F, 0x9F) || code == 0x061C || within(0x200E, 0x200F) ||
         within(0x2028, 0x202E) || within(0x2066, 0x2069);
}

std::string spell_out_controls(std::string_view text, bool keeps_layout) {
  std::string shown;
  const char* const end = text.data() + text.size();
  for (const char* at = text.data(); at != end;) {
    for (const char* const invalid = utf8::find_invalid(at, end); at != invalid;) {
      const char* const letter = at;
      const std::uint32_t code = utf8::unchecked::next(at);
      if (!steers_terminal(code) || (keeps_layout && (code == '\n' || code == '\t'))) {
        shown.append(letter, at);
      } else {
        shown += code < 0x20 ? fmt::format("\\x{:02x}", code) : fmt::format("\\u{:04x}", code);
      }
    }
    if (at != end) shown += fmt::format("\\x{:02x}", static_cast<unsigned char>(*at++));
  }
  return shown;
}

}  // namespace

std::string printable_lines(std::string_view text) { return spell_out_controls(text, true); }

std::string printable(std::string_view text) { return spell_out_controls(text, false); }

std::string without_colours(std::string_view text) {
  std::string plain;
  while (!text.empty()) {
    const std::size_t end =
        text.starts_with("\x1b[") ? text.find_first_not_of("0123456789;:", 2) : text.size();
    const bool colour = end < text.size() && text[end] == 'm';
    if (!colour) plain += text.front();
    text.remove_prefix(colour ? end + 1 : 1);
  }
  return plain;
}

}  // namespace paceline
