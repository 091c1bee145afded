#pragma once

#include <optional>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "launcher/hosts/launch_config.h"

namespace paceline {

struct DoctorConfig {
  LaunchConfig job;    // its workers and command may be absent
  double seconds = 1;  // for each measurement
  bool as_json = false;

  // Whether the command is paceline-worker, whose flags we know.
  bool knows_command() const;
  // The last value that the command gives `flag`, or "".
  std::string value_of(const std::string& flag) const;
};

// Takes all that `paceline launch` does. Returns nothing if it printed the help. Throws UsageError.
std::optional<DoctorConfig> parse_doctor_flags(const std::vector<std::string>& arguments);

}  // namespace paceline
