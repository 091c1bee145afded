#pragma once

// What an agent's first message says of its host.

#include <algorithm>
#include <string>
#include <vector>

#include "common/base/error.h"
#include "common/base/version.h"
#include "common/net/interfaces.h"
#include "proto/agent.pb.h"

namespace paceline {

// Throws Error, which calls the host `name`.
inline void require_our_build(const wire::Hello& hello, const std::string& name) {
  if (hello.build() == build_name()) return;
  fail(
      "{} has build {:.40} of Paceline, and this machine has {}.\n  Install the same on every "
      "host, or use --sync-dst-dir.",
      name, hello.build(), build_name());
}

inline std::vector<Interface> interfaces_of(const wire::Hello& hello) {
  std::vector<Interface> interfaces;
  for (const auto& entry : hello.interfaces())
    interfaces.push_back({entry.name(), entry.address()});
  return interfaces;
}

inline int gpus_of(const wire::Hello& hello) {
  return static_cast<int>(std::min(hello.gpus(), 4096U));
}

}  // namespace paceline
