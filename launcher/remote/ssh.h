#pragma once

// The commands that reach a host. Of the user's they hold only LD_LIBRARY_PATH, which the agent
// needs to start. A member's arguments, its variables and the secret all go to the agent
// afterwards, so no shell can read them.

#include <filesystem>
#include <span>
#include <string>

#include "launcher/hosts/host_file.h"
#include "launcher/hosts/launch_config.h"
#include "launcher/process/child.h"

namespace paceline {

// Starts the agent on `host`. Its program is a name, still to be looked up.
Command agent_command_for(const Host& host, const LaunchConfig& config);

// Copies the working directory to the host's --sync-dst-dir, without run directories or the secret.
Command copy_command_for(const Host& host, const LaunchConfig& config);

// One line that sh, csh and fish all split into `words`. Those have no newline.
std::string join_for_shell(std::span<const std::string> words);

}  // namespace paceline
