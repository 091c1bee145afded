#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/program/command_line.h"
#include "launcher/hosts/launch_config.h"

namespace paceline {

// Returns nothing if it printed the help. Throws UsageError.
std::optional<LaunchConfig> parse_launch_flags(const std::vector<std::string>& arguments);

// Whether -n, -H and the like say where the workers run.
enum class Placement : std::uint8_t { kByFlags, kByCaller };

// The same on top of the caller's `flags`, but it asks for no workers and no command.
std::optional<LaunchConfig> parse_job_flags(CommandLine& flags,
                                            const std::vector<std::string>& arguments,
                                            Placement placement = Placement::kByFlags);

}  // namespace paceline
