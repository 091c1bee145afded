#include "common/files/host_resources.h"

#include <sched.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <fstream>
#include <thread>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {
namespace {

struct MockHost {
  MockHost() { put("proc/meminfo", "MemTotal: 9000 kB\nMemFree: 10 kB\nMemAvailable: 8000 kB\n"); }

  void put(std::string_view name, std::string_view text) const {
    std::filesystem::create_directories((root / name).parent_path());
    std::ofstream(root / name) << text;
  }

  int cores() const { return available_cores(root.path()); }
  std::uint64_t memory() const { return available_memory(root.path()); }

  TempDir root;
};

TEST_CASE_METHOD(MockHost, "cores follow the affinity mask") {
  int pinned = 0;
  std::thread([&] {
    cpu_set_t mask{};
    CPU_SET(::sched_getcpu(), &mask);
    if (::sched_setaffinity(0, sizeof(mask), &mask) == 0) pinned = cores();
  }).join();
  CHECK(pinned == 1);
}

TEST_CASE_METHOD(MockHost, "cores follow the tightest cgroup v2 quota rounded up") {
  const int unlimited = cores();
  put("proc/self/cgroup", "0::/job/task\n");
  put("sys/fs/cgroup/job/task/cpu.max", "max 100000\n");
  CHECK(cores() == unlimited);
  put("sys/fs/cgroup/job/task/cpu.max", "150000 100000\n");
  CHECK(cores() == std::min(2, unlimited));
  put("sys/fs/cgroup/job/cpu.max", "20000 100000\n");
  CHECK(cores() == 1);
}

TEST_CASE_METHOD(MockHost, "a container's cgroup v1 limits are found at the top folder") {
  const int unlimited = cores();
  put("proc/self/cgroup", "5:cpuset:/x\n4:cpu,cpuacct:/docker/abc\n3:memory:/docker/abc\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_period_us", "100000\n");
  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "-1\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "9223372036854771712\n");
  CHECK(cores() == unlimited);
  CHECK(memory() == 8'192'000);

  put("sys/fs/cgroup/cpu/cpu.cfs_quota_us", "100000\n");
  put("sys/fs/cgroup/memory/memory.limit_in_bytes", "5000\n");
  put("sys/fs/cgroup/memory/memory.usage_in_bytes", "3000\n");
  put("sys/fs/cgroup/memory/memory.stat", "inactive_file 1\ntotal_inactive_file 500\n");
  CHECK(cores() == 1);
  CHECK(memory() == 2500);
}

TEST_CASE_METHOD(MockHost, "memory is the room under the tightest cgroup v2 limit plus its cache") {
  put("proc/self/cgroup", "0::/job/task\n");
  put("sys/fs/cgroup/job/task/memory.max", "max\n");
  CHECK(memory() == 8'192'000);
  put("sys/fs/cgroup/job/memory.max", "10000\n");
  put("sys/fs/cgroup/job/memory.current", "9000\n");
  put("sys/fs/cgroup/job/memory.stat", "anon 2000\ninactive_file 4000\nactive_file 3000\n");
  CHECK(memory() == 8000);
  put("sys/fs/cgroup/job/memory.max", "1000\n");
  CHECK(memory() == 0);
}

TEST_CASE_METHOD(MockHost, "memory is the room under the address-space limit") {
  rlimit before{};
  REQUIRE(::getrlimit(RLIMIT_AS, &before) == 0);
  const rlimit lowered{std::min(before.rlim_max, rlim_t{1} << 46), before.rlim_max};
  put("proc/self/status", "VmSize:\t" + std::to_string(lowered.rlim_cur / 1024 - 3) + " kB\n");
  REQUIRE(::setrlimit(RLIMIT_AS, &lowered) == 0);
  const std::uint64_t room = memory();
  ::setrlimit(RLIMIT_AS, &before);
  CHECK(room == 3072);
}

TEST_CASE("the resident set follows touched memory and the peak remembers it") {
  constexpr std::uint64_t kBytes = 64 << 20;
  const std::uint64_t before = resident_bytes();
  void* block = ::mmap(nullptr, kBytes, PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_POPULATE, -1, 0);
  REQUIRE(block != MAP_FAILED);
  CHECK(resident_bytes() > before + kBytes / 2);
  ::munmap(block, kBytes);
  CHECK(resident_bytes() < before + kBytes / 2);
  CHECK(peak_resident_bytes() > before + kBytes / 2);
}

}  // namespace
}  // namespace paceline::test
