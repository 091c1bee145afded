#include <fmt/core.h>

#include <numeric>
#include <set>

#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/data/sample_files.h"
#include "worker/data/loader/cpu_placement.h"
#include "worker/data/loader/pool_sizer.h"

namespace paceline::test {
namespace {

int settled(const PoolLimits& limits, const BatchCost& cost) {
  PoolSizer sizer(limits);
  for (int batch = 0; batch < 30; ++batch) sizer.observe(cost);
  return sizer.threads();
}

// Two sockets of 8 cores with 2 threads each, and 2 GPUs on each socket.
struct TwoSockets {
  TwoSockets() {
    write_text(root / "sys/devices/system/node/node0/cpulist", "0-7,16-23\n");
    write_text(root / "sys/devices/system/node/node1/cpulist", "8-15,24-31\n");
    for (int cpu = 0; cpu < 32; ++cpu) {
      write_text(
          root / fmt::format("sys/devices/system/cpu/cpu{}/topology/thread_siblings_list", cpu),
          fmt::format("{},{}\n", cpu % 16, cpu % 16 + 16));
    }
    for (int gpu = 0; gpu < 4; ++gpu)
      add_device(fmt::format("0000:{}a:00.0", gpu), "0x030200", gpu / 2);
    add_device("0000:0a:00.1", "0x040300", 0);  // a GPU's sound
    std::iota(allowed.begin(), allowed.end(), 0);
  }

  void add_device(const std::string& address, const char* kind, int node) const {
    const std::filesystem::path device = root / "sys/bus/pci/devices" / address;
    write_text(device / "vendor", "0x10de\n");
    write_text(device / "class", kind);
    write_text(device / "numa_node", std::to_string(node));
  }

  DecodingCores choose(int workers, int rank, const std::vector<int>& gpus) const {
    HostShare share{allowed, static_cast<int>(allowed.size()), workers, 0, rank};
    for (const int gpu : gpus) share.gpus.push_back(fmt::format("00000000:{}A:00.0", gpu));
    return choose_decoding_cores(share, root.path());
  }

  TempDir root;
  std::vector<int> allowed = std::vector<int>(32);
};

TEST_CASE("the pool takes its cores and more only to cover the waits for reads") {
  CHECK(PoolSizer({64, 2}).threads() == 2);
  CHECK(settled({64, 2}, {Seconds(1), Seconds(0.02), Seconds(0), true}) == 2);
  CHECK(settled({64, 2}, {Seconds(1), Seconds(3), Seconds(0), true}) == 8);
  CHECK(settled({5, 2}, {Seconds(1), Seconds(3), Seconds(0), true}) == 5);
  CHECK(settled({1, 16}, {Seconds(1), Seconds(0), Seconds(0), true}) == 1);
}

TEST_CASE("the pool shrinks to the demand and returns as soon as a batch is late") {
  const BatchCost easy{Seconds(0.14), Seconds(0), Seconds(0.1), false};
  CHECK(settled({64, 16, false}, easy) == 16);
  PoolSizer sizer({64, 16, true});
  for (int batch = 0; batch < 30; ++batch) sizer.observe(easy);
  CHECK(sizer.threads() == 3);
  sizer.observe({easy.working, easy.blocked, easy.interval, true});
  CHECK(sizer.threads() == 16);
}

TEST_CASE("a budget of cores is split among the roles on a host") {
  CHECK(choose_decoding_cores({.cores = 2}).count == 2);
  CHECK(choose_decoding_cores({.cores = 2, .workers = 2, .servers = 2}).count == 1);
  CHECK(choose_decoding_cores({.cores = 2, .workers = 8}).count == 1);
  CHECK(choose_decoding_cores({.cores = 32, .workers = 4, .servers = 8}).count == 7);
}

TEST_CASE_METHOD(TwoSockets, "workers decode on disjoint cores beside their GPUs") {
  using Gpus = std::vector<std::vector<int>>;
  const Gpus layout = GENERATE(Gpus{{0}, {1}, {2}, {3}}, Gpus{{2, 3}, {0, 1}}, Gpus{{3}, {2}},
                               Gpus{{0}, {0}, {3}}, Gpus{{1}});
  std::set<int> taken;
  for (int rank = 0; rank < std::ssize(layout); ++rank) {
    const DecodingCores cores = choose(static_cast<int>(layout.size()), rank, layout[rank]);
    REQUIRE(cores.count >= 5);
    REQUIRE(cores.count <= std::ssize(cores.cpus));
    for (const int cpu : cores.cpus) {
      REQUIRE(cpu % 16 / 8 == layout[rank].front() / 2);
      REQUIRE(taken.insert(cpu).second);
    }
  }
  if (layout.size() * layout.front().size() == 4) CHECK(taken.size() == 32);
}

TEST_CASE_METHOD(TwoSockets, "a worker's share is whole cores within its affinity mask") {
  CHECK(choose(4, 1, {1}).cpus == std::vector{4, 5, 6, 7, 20, 21, 22, 23});
  allowed = {6, 7, 8, 9};
  CHECK(choose(2, 1, {2, 3}).cpus == std::vector{8, 9});
}

TEST_CASE_METHOD(TwoSockets, "decoders are not bound when no allowed core is known to be nearer") {
  add_device("0000:4a:00.0", "0x030000", -1);
  CHECK(choose(1, 0, {4}).cpus.empty());
  CHECK(choose(1, 0, {9}).cpus.empty());
  allowed = {0, 1};
  for (const int gpu : {0, 3}) {
    CHECK(choose(1, 0, {gpu}).cpus.empty());
    CHECK(choose(1, 0, {gpu}).count == 2);
  }
}

}  // namespace
}  // namespace paceline::test
