#pragma once

#include <span>
#include <string>
#include <vector>

#include "launcher/doctor/doctor_report.h"
#include "launcher/doctor/probe_runner.h"

namespace paceline {

// A host whose probe listens.
struct Station {
  std::size_t post = 0;
  HostCheckup* checkup = nullptr;
  std::string loopback;  // equal for stations with no link between them
  std::vector<wire::ProbeAddress> ports;
};

// Has each host connect to the others' ports, and measures its link, into its checkup. The first
// station is the scheduler's. `common` holds what all probes share.
void survey_links(std::span<const Station> stations, const wire::Probe& common,
                  Expedition& expedition, Seconds timeout);

}  // namespace paceline
