#pragma once

// What the doctor has found, and how it reads. Nothing here touches a host.

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/base/clock.h"

namespace paceline {

// What could not be measured is absent.
struct HostReport {
  std::string name;
  std::string address;
  std::optional<int> gpus;
  std::optional<int> cores;
  std::optional<std::uint64_t> memory;  // bytes that are free
  std::optional<Seconds> round_trip;    // the median, to other hosts
  std::optional<double> sends;          // bytes a second
  std::optional<double> receives;
  std::optional<double> decodes;  // images a second
  std::string data;
  // A job would fail for a problem, and be slower or other than meant for a warning. Lines after
  // the first are advice.
  std::vector<std::string> problems;
  std::vector<std::string> warnings;
};

struct DoctorReport {
  std::vector<HostReport> hosts;
  HostReport job;  // what belongs to no one host
  std::vector<std::string> notes;

  std::size_t count_problems() const;
};

// Adds what shows only beside the other hosts: other data, and a slow link or loader.
void compare_hosts(std::vector<HostReport>& hosts);

// A table, then what to fix.
std::string to_page(const DoctorReport& report);
std::string to_json(const DoctorReport& report);

}  // namespace paceline
