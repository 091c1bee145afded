#pragma once

#include <span>
#include <string>
#include <vector>

#include "launcher/doctor/doctor_report.h"
#include "launcher/doctor/probe_runner.h"

namespace paceline {

// A host whose probe listens.
struct ListeningHost {
  std::size_t index = 0;  // in the plan, or ProbeRunner::kHere
  HostReport* report = nullptr;
  std::string loopback;  // equal for hosts with no link between them
  std::vector<wire::ProbeAddress> ports;
};

// Has each host connect to the others' ports, and measures its link, into its report. The first
// is the scheduler's. `common` holds what all probes share.
void check_links(std::span<const ListeningHost> hosts, const wire::ProbeRequest& common,
                 ProbeRunner& runner, Seconds timeout);

}  // namespace paceline
