#pragma once

// What this process may really use, which in a container or a batch job is less than the machine
// has. `root` is where proc/ and sys/ are looked up; tests pass a mock.

#include <cstdint>
#include <filesystem>
#include <vector>

#include "common/base/clock.h"

namespace paceline {

// The CPUs in the calling thread's affinity mask, in ascending order. None if the system does not
// tell.
std::vector<int> allowed_cpus();

// Their number, capped by the cgroup (v1 or v2) quota rounded up. At least 1.
int available_cores(const std::filesystem::path& root = "/");

// Bytes that can still be allocated without swapping or being killed: the least of MemAvailable,
// the room under the cgroup's limits (page cache counts as room) and the room under RLIMIT_AS.
std::uint64_t available_memory(const std::filesystem::path& root = "/");

// This process's resident set now, and at its highest. 0 if the system does not tell.
std::uint64_t resident_bytes(const std::filesystem::path& root = "/");
std::uint64_t peak_resident_bytes(const std::filesystem::path& root = "/");

// The processor time that the calling thread has used, and how often it has had to sleep.
Seconds thread_cpu_time();
std::uint64_t thread_sleeps();

}  // namespace paceline
