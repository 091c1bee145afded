#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launcher/hosts/launch_config.h"

namespace paceline {

struct DoctorConfig {
  LaunchConfig job;    // its workers and command may be absent
  double seconds = 1;  // for each measurement
  bool as_json = false;

  // The last value that the command gives `flag`, or "". Only paceline-worker's flags are known.
  std::string value_of(const std::string& flag) const;
};

// Takes all that `paceline launch` does. Returns nothing if it printed the help. Throws UsageError.
std::optional<DoctorConfig> parse_doctor_flags(const std::vector<std::string>& arguments);

}  // namespace paceline
