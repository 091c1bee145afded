#pragma once

// Numbers as the page shows them. Each gives an empty text for a figure that is not known.

#include <string>
#include <string_view>

namespace paceline::report {

// Such as "12,345".
std::string whole(double number);

// Such as "1 worker" or "1,024 workers".
std::string counted(double number, std::string_view noun);

// At least three digits, such as "0.0312", "61.5" or "12,345".
std::string rounded(double number);

// Such as "0.25", "1,500" or "2.5M", in the unit that suits an axis which reaches `largest`.
std::string brief(double number, double largest);

std::string percent(double fraction, int decimals = 0);
std::string size_text(double bytes);
std::string bit_rate(double bits_per_second);

// Such as "12.3 ms", "4.56 s" or "2h 05m".
std::string time_text(double seconds);

// A length from 0% to 100%, whatever `fraction` is.
std::string css_percent(double fraction);

}  // namespace paceline::report
