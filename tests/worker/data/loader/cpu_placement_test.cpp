#include "worker/data/loader/cpu_placement.h"

#include <fmt/core.h>

#include <numeric>
#include <set>

#include "common/files/host_resources.h"
#include "tests/support/catch.h"

namespace paceline::test {
namespace {

// An object in hwloc's XML. The two sets are bit masks.
std::string xml_object(const char* type, int index, unsigned cpus, unsigned nodes,
                       const std::string& inside = "") {
  return fmt::format(
      R"(<object type="{0}" os_index="{1}" cpuset="{2:#x}" complete_cpuset="{2:#x}" )"
      R"(nodeset="{3:#x}" complete_nodeset="{3:#x}">{4}</object>)",
      type, index, cpus, nodes, inside);
}

std::string xml_nvidia_device(int gpu, int function = 0, const char* kind = "0302") {
  return fmt::format(R"(<object type="PCIDev" pci_busid="0000:{}a:00.{}" )"
                     R"(pci_type="{} [10de:2330] [0000:0000] a1"/>)",
                     gpu, function, kind);
}

// Two sockets of 8 cores with 2 threads each, and 2 GPUs on each socket.
struct TwoSockets {
  TwoSockets() {
    configure_hwloc();
    std::iota(allowed.begin(), allowed.end(), 0);
  }

  static std::string socket(int number) {
    const unsigned cpus = 0x00FF'00FFU << 8 * number;
    const unsigned node = 1U << number;
    std::string inside = xml_object("NUMANode", number, cpus, node);
    for (int core = 8 * number; core < 8 * number + 8; ++core) {
      inside += xml_object("Core", core, 0x0001'0001U << core, node,
                           xml_object("PU", core, 1U << core, node) +
                               xml_object("PU", core + 16, 1U << (core + 16), node));
    }
    inside +=
        xml_nvidia_device(2 * number) + xml_nvidia_device(2 * number, 1, "0403");  // its sound
    return xml_object("Package", number, cpus, node, inside + xml_nvidia_device(2 * number + 1));
  }

  DecodingCores choose(int workers, int rank, const std::vector<int>& gpus) const {
    HostShare share{allowed, static_cast<int>(allowed.size()), workers, 0, rank};
    for (const int gpu : gpus) share.gpus.push_back(fmt::format("00000000:{}A:00.0", gpu));
    const std::string machine =
        xml_object("Machine", 0, ~0U, 3, socket(0) + socket(1) + on_no_socket);
    return choose_decoding_cores(share, R"(<topology version="2.0">)" + machine + "</topology>");
  }

  std::vector<int> allowed = std::vector<int>(32);
  std::string on_no_socket;
};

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
  on_no_socket = xml_nvidia_device(4, 0, "0300");
  CHECK(choose(1, 0, {4}).cpus.empty());
  CHECK(choose(1, 0, {9}).cpus.empty());
  allowed = {0, 1};
  for (const int gpu : {0, 3}) {
    CHECK(choose(1, 0, {gpu}).cpus.empty());
    CHECK(choose(1, 0, {gpu}).count == 2);
  }
}

TEST_CASE("reading this host's topology leaves the thread's affinity as it was") {
  configure_hwloc();
  const std::vector<int> before = allowed_cpus();
  const DecodingCores cores = choose_decoding_cores({.allowed = before, .gpus = {"ffff:ff:1f.7"}});
  CHECK((cores.count == 1 && cores.cpus.empty()));
  CHECK(allowed_cpus() == before);
}

}  // namespace
}  // namespace paceline::test
