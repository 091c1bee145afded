#pragma once

// Names come from files, users and other hosts, and must not steer the terminal that shows them.

#include <string>
#include <string_view>

namespace paceline {

// With control characters, marks that turn the direction of text, and bytes that are no UTF-8
// spelled out, as in \x1b and \u202e. Line ends and tabs stay. JSON keeps its meaning.
std::string printable_lines(std::string_view text);

// The same for one name or line, which then cannot forge others either.
std::string printable(std::string_view text);

// Without the codes that colour a program's output, for where that output is quoted.
std::string without_colours(std::string_view text);

}  // namespace paceline
