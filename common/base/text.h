#pragma once

#include <string>

namespace paceline {

bool is_utf8(const std::string& text);

}  // namespace paceline
