#pragma once

#include <string>
#include <string_view>

namespace paceline {

bool is_utf8(std::string_view text);

// Throws Error, which names `file` and tells how to convert it, unless `bytes` is UTF-8 with no
// control character but white space. Returns it without a byte-order mark.
std::string_view require_text(std::string_view bytes, std::string_view file);

// With ASCII letters in lower case.
std::string lower_case(std::string text);

}  // namespace paceline
