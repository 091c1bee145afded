#pragma once

// What an agent finds on its host, and how it fits the launcher's orders to that.

#include <string>

#include "launcher/process/child.h"
#include "proto/agent.pb.h"

namespace paceline {

// Those that CUDA would find here, without loading the driver, which takes seconds.
std::size_t count_gpus();

// All but the key.
wire::Hello describe_this_host();

// A TCP socket that is bound to a free port and does not listen. While it is open the system hands
// that port to nobody else, and a member can still listen on it. Empty if there is no port to have.
FileDescriptor reserve_port();

// Returns a warning if it had to stay where it is.
std::string enter_directory(const std::string& directory);

// A process with GPUs finds its own in PACELINE_GPUS, numbered among those that it sees. Throws
// Error if there is no such program.
Command command_for(const wire::Assignment::Process& process, const std::string& search_path);

}  // namespace paceline
