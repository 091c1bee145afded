#pragma once

#include <string>
#include <vector>

#include "common/base/clock.h"

namespace paceline {

// The numeric address of each name, or "" if it has none or the answer takes more than `timeout`.
// A name may well be only an alias of ssh's, so a name server that is down must not hold up a job.
std::vector<std::string> look_up_names(const std::vector<std::string>& names, Seconds timeout);

}  // namespace paceline
