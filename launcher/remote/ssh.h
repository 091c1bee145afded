#pragma once

// The command lines of ssh and rsync, and their quoting.

#include <filesystem>
#include <span>
#include <string>

#include "launcher/hosts/host_file.h"
#include "launcher/hosts/launch_config.h"
#include "launcher/process/child.h"

namespace paceline {

// Such a host needs no sshd.
bool is_this_machine(const Host& host, const LaunchConfig& config);

// Runs `words` on `host`.
Command ssh_command_for(const Host& host, const LaunchConfig& config,
                        const std::vector<std::string>& words);

// Where hosts find this machine's file: in their --sync-dst-dir if it is copied there.
std::filesystem::path path_on_hosts(const std::filesystem::path& path, const LaunchConfig& config);

// Copies the working directory to the host's --sync-dst-dir, without run directories or the secret.
Command copy_command_for(const Host& host, const LaunchConfig& config);

// One line that sh, csh and fish all split into `words`. Those have no newline.
std::string join_for_shell(std::span<const std::string> words);

}  // namespace paceline
