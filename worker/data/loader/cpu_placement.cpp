#include "worker/data/loader/cpu_placement.h"

#include <fmt/core.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <fstream>
#include <map>
#include <sstream>

#include "common/base/text.h"
#include "common/files/host_resources.h"
#include "worker/range.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

constexpr const char* kPciDevices = "sys/bus/pci/devices";

std::string first_word(const fs::path& path) {
  std::string word;
  std::ifstream(path) >> word;
  return word;
}

// Those of `allowed` that are in a list such as 0-15,32-47.
std::vector<int> cpus_in(const std::string& list, const std::vector<int>& allowed) {
  std::vector<int> cpus;
  std::istringstream ranges(list);
  for (std::string range; std::getline(ranges, range, ',');) {
    int low = 0;
    int high = -1;
    if (std::sscanf(range.c_str(), "%d-%d", &low, &high) == 1) high = low;
    std::ranges::copy_if(allowed, std::back_inserter(cpus),
                         [&](int cpu) { return cpu >= low && cpu <= high; });
  }
  return cpus;
}

// As sysfs spells it. Some drivers' tools give the domain eight digits.
std::string normal_address(const std::string& address) {
  constexpr std::size_t kLength = std::string_view("0000:00:00.0").size();
  return lower_case(address.substr(std::max(address.size(), kLength) - kLength));
}

// The addresses of the host's NVIDIA GPUs, and of any others in `own`, by NUMA node.
std::map<std::string, std::vector<std::string>> gpus_by_node(const std::vector<std::string>& own,
                                                             const fs::path& root) {
  std::map<std::string, std::vector<std::string>> gpus;
  std::error_code error;
  for (fs::directory_iterator at(root / kPciDevices, error); !error && at != end(at);
       at.increment(error)) {
    const fs::path& device = at->path();
    const std::string address = device.filename();
    if (std::ranges::find(own, address) != own.end() ||
        (first_word(device / "vendor") == "0x10de" &&
         first_word(device / "class").starts_with("0x03"))) {
      gpus[first_word(device / "numa_node")].push_back(address);
    }
  }
  for (auto& [node, addresses] : gpus) std::ranges::sort(addresses);
  return gpus;
}

// The threads of one core come together, so that a slice holds whole cores.
std::vector<int> cpus_of_node(const std::string& node, const std::vector<int>& allowed,
                              const fs::path& root) {
  const fs::path system = root / "sys/devices/system";
  std::vector<int> cpus;
  const std::vector<int> local =
      cpus_in(first_word(system / ("node/node" + node) / "cpulist"), allowed);
  for (const int cpu : local) {
    std::vector<int> core = cpus_in(
        first_word(system / fmt::format("cpu/cpu{}/topology/thread_siblings_list", cpu)), local);
    if (core.empty()) core = {cpu};
    if (core.front() == cpu) cpus.insert(cpus.end(), core.begin(), core.end());
  }
  return cpus;
}

// None if there is nothing to choose, or too little is known.
std::vector<int> cpus_beside_gpus(const HostShare& share, const fs::path& root) {
  std::vector<std::string> own;
  for (const std::string& address : share.gpus) own.push_back(normal_address(address));
  const auto nodes = gpus_by_node(own, root);
  std::size_t host_gpus = 0;
  for (const auto& [node, addresses] : nodes) host_gpus += addresses.size();
  // If the workers divide all the GPUs among them, each GPU brings its share of its node.
  // Otherwise any worker may have a GPU on any node.
  const bool by_gpu = own.size() * share.workers == host_gpus;

  std::vector<int> chosen;
  for (const auto& [node, addresses] : nodes) {
    const std::vector<int> cpus = cpus_of_node(node, share.allowed, root);
    for (int i = 0; i < std::ssize(addresses); ++i) {
      if (std::ranges::find(own, addresses[i]) == own.end()) continue;
      const Range slice = by_gpu ? slice_of({0, cpus.size()}, static_cast<int>(addresses.size()), i)
                                 : slice_of({0, cpus.size()}, share.workers, share.rank);
      if (slice.size() == 0 || cpus.size() == share.allowed.size()) return {};
      chosen.insert(chosen.end(), cpus.data() + slice.begin, cpus.data() + slice.end);
      if (!by_gpu) break;
    }
  }
  std::ranges::sort(chosen);
  return chosen;
}

void bind_thread(const std::vector<int>& cpus) {
  std::array<cpu_set_t, 16> mask{};
  for (const int cpu : cpus) CPU_SET_S(cpu, sizeof(mask), mask.data());
  if (!cpus.empty()) ::sched_setaffinity(0, sizeof(mask), mask.data());
}

}  // namespace

DecodingCores choose_decoding_cores(const HostShare& share, const fs::path& root) {
  // A server works in bursts, and is given half a core.
  DecodingCores cores{std::max((share.cores - share.servers / 2) / share.workers, 1)};
  if (!share.gpus.empty()) cores.cpus = cpus_beside_gpus(share, root);
  if (!cores.cpus.empty()) cores.count = std::min(cores.count, static_cast<int>(cores.cpus.size()));
  return cores;
}

ThreadBinding::ThreadBinding(const std::vector<int>& cpus) {
  if (!cpus.empty()) before_ = allowed_cpus();
  bind_thread(cpus);
}

ThreadBinding::~ThreadBinding() { bind_thread(before_); }

}  // namespace paceline
