#pragma once

#include <sys/types.h>

#include <string>

#include "launcher/nodes/rendezvous.h"

namespace paceline {

// Serves a Rendezvous from a child, which goes on while the launcher is suspended or busy, and dies
// with it. Only peers with the secret get beyond the handshake.
class RendezvousProcess {
 public:
  // Must be made while this process has no thread that holds a lock.
  RendezvousProcess(FileDescriptor listener, const std::string& secret,
                    const Rendezvous::Config& config);
  RendezvousProcess(const RendezvousProcess&) = delete;
  RendezvousProcess& operator=(const RendezvousProcess&) = delete;
  // Gives it a moment to tell the nodes how the job has ended.
  ~RendezvousProcess();

 private:
  pid_t pid_;
};

}  // namespace paceline
