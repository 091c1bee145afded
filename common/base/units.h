#pragma once

// Quantities as people read them.

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/base/clock.h"

namespace paceline {

// Such as "102.2 MB", in powers of 1000.
std::string format_bytes(std::uint64_t bytes);

// Such as "42s", "3m 07s" or "2h 05m".
std::string format_duration(Seconds duration);

// Such as "1 worker", "2 workers" or "3 classes".
std::string format_count(std::uint64_t count, std::string_view noun);

// Such as "a, b and c".
std::string format_list(const std::vector<std::string>& parts);

}  // namespace paceline
