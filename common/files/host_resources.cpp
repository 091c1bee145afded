#include "common/files/host_resources.h"

#include <sched.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <ctime>
#include <fstream>
#include <limits>
#include <optional>
#include <sstream>
#include <string>
#include <thread>
#include <vector>

namespace paceline {
namespace {

namespace fs = std::filesystem;

constexpr std::uint64_t kKiB = 1024;

// Word number `index` of a file as a count. Nothing for "max", "-1" or a missing file.
std::optional<std::uint64_t> read_count(const fs::path& path, int index = 0) {
  std::ifstream file(path);
  std::string word;
  for (int i = 0; i <= index; ++i) {
    if (!(file >> word)) return std::nullopt;
  }
  std::uint64_t count = 0;
  if (std::from_chars(word.data(), word.data() + word.size(), count).ec != std::errc()) {
    return std::nullopt;
  }
  return count;
}

// The count on the line whose first word is `name`.
std::optional<std::uint64_t> read_field(const fs::path& path, std::string_view name) {
  std::ifstream file(path);
  for (std::string line; std::getline(file, line);) {
    std::istringstream words(line);
    std::string first;
    std::uint64_t count = 0;
    if (words >> first >> count && first == name) return count;
  }
  return std::nullopt;
}

// The folders of this process's cgroups and of their ancestors, any of which may set a limit.
// A container sees its own cgroup as the top folder, so the deeper ones need not exist.
std::vector<fs::path> cgroup_folders(const fs::path& root, const std::string& controller) {
  std::vector<fs::path> folders;
  std::ifstream file(root / "proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    std::istringstream fields(line);
    std::string id;
    std::string controllers;  // empty under v2
    std::string group;
    std::getline(fields, id, ':');
    std::getline(fields, controllers, ':');
    std::getline(fields, group);
    fs::path folder = root / "sys/fs/cgroup";
    if (!controllers.empty()) {
      if (("," + controllers + ",").find("," + controller + ",") == std::string::npos) continue;
      folder /= controller;
    }
    folders.push_back(folder);
    for (const fs::path& name : fs::path(group).relative_path()) folders.push_back(folder /= name);
  }
  return folders;
}

int cores_in_affinity_mask() {
  const std::size_t count = allowed_cpus().size();
  return static_cast<int>(count > 0 ? count : std::thread::hardware_concurrency());
}

std::optional<std::uint64_t> cores_in_quota(const fs::path& group) {
  auto quota = read_count(group / "cpu.max");
  auto period = read_count(group / "cpu.max", 1);
  if (!period) {
    quota = read_count(group / "cpu.cfs_quota_us");
    period = read_count(group / "cpu.cfs_period_us");
  }
  if (!quota || !period || *period == 0) return std::nullopt;
  return (*quota + *period - 1) / *period;
}

std::uint64_t room(std::uint64_t limit, std::uint64_t used) {
  return limit - std::min(limit, used);
}

struct MemoryFiles {
  const char* limit;
  const char* usage;
  std::array<const char*, 2> cache_fields;  // of memory.stat
};

constexpr std::array<MemoryFiles, 2> kMemoryFiles = {{
    {"memory.max", "memory.current", {"active_file", "inactive_file"}},
    {"memory.limit_in_bytes",
     "memory.usage_in_bytes",
     {"total_active_file", "total_inactive_file"}},
}};

std::optional<std::uint64_t> room_in_cgroup(const fs::path& group) {
  for (const MemoryFiles& files : kMemoryFiles) {
    const auto limit = read_count(group / files.limit);
    if (!limit) continue;
    std::uint64_t used = read_count(group / files.usage).value_or(0);
    for (const char* field : files.cache_fields) {
      used -= std::min(used, read_field(group / "memory.stat", field).value_or(0));
    }
    return room(*limit, used);
  }
  return std::nullopt;
}

std::uint64_t status_bytes(const fs::path& root, std::string_view field) {
  return read_field(root / "proc/self/status", field).value_or(0) * kKiB;
}

}  // namespace

std::vector<int> allowed_cpus() {
  std::array<cpu_set_t, 16> mask{};  // one set ends at 1,024 CPUs
  std::vector<int> cpus;
  if (::sched_getaffinity(0, sizeof(mask), mask.data()) != 0) return cpus;
  for (int cpu = 0; cpu < std::ssize(mask) * CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET_S(cpu, sizeof(mask), mask.data())) cpus.push_back(cpu);
  }
  return cpus;
}

int available_cores(const fs::path& root) {
  std::uint64_t cores = cores_in_affinity_mask();
  for (const fs::path& group : cgroup_folders(root, "cpu")) {
    cores = std::min(cores, cores_in_quota(group).value_or(cores));
  }
  return std::max(1, static_cast<int>(cores));
}

std::uint64_t available_memory(const fs::path& root) {
  std::uint64_t bytes = std::numeric_limits<std::uint64_t>::max();
  if (const auto kib = read_field(root / "proc/meminfo", "MemAvailable:")) bytes = *kib * kKiB;
  for (const fs::path& group : cgroup_folders(root, "memory")) {
    bytes = std::min(bytes, room_in_cgroup(group).value_or(bytes));
  }
  rlimit limit{};
  if (::getrlimit(RLIMIT_AS, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY) {
    bytes = std::min(bytes, room(limit.rlim_cur, status_bytes(root, "VmSize:")));
  }
  return bytes;
}

std::uint64_t resident_bytes(const fs::path& root) { return status_bytes(root, "VmRSS:"); }

std::uint64_t peak_resident_bytes(const fs::path& root) { return status_bytes(root, "VmHWM:"); }

Seconds thread_cpu_time() {
  timespec time{};
  ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &time);
  return std::chrono::seconds(time.tv_sec) + std::chrono::nanoseconds(time.tv_nsec);
}

std::uint64_t thread_sleeps() {
  rusage usage{};
  ::getrusage(RUSAGE_THREAD, &usage);
  return usage.ru_nvcsw;
}

}  // namespace paceline
