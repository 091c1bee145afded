#include "worker/data/loader/cpu_placement.h"

#include <hwloc.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <map>
#include <memory>

#include "common/files/host_resources.h"
#include "worker/range.h"

namespace paceline {
namespace {

using Topology = std::unique_ptr<hwloc_topology, void (*)(hwloc_topology_t)>;

// The whole host with its PCI devices, whatever this process may use of it, so that all its workers
// see the same. Null if it cannot be read.
Topology load_topology(const std::string& xml) {
  hwloc_topology_t host = nullptr;
  Topology owner(hwloc_topology_init(&host) == 0 ? host : nullptr, hwloc_topology_destroy);
  if (!owner) return owner;
  hwloc_topology_set_flags(
      host, HWLOC_TOPOLOGY_FLAG_INCLUDE_DISALLOWED | HWLOC_TOPOLOGY_FLAG_DONT_CHANGE_BINDING);
  hwloc_topology_set_cache_types_filter(host, HWLOC_TYPE_FILTER_KEEP_NONE);
  hwloc_topology_set_type_filter(host, HWLOC_OBJ_PCI_DEVICE, HWLOC_TYPE_FILTER_KEEP_IMPORTANT);
  if (!xml.empty())
    hwloc_topology_set_xmlbuffer(host, xml.c_str(), static_cast<int>(xml.size()) + 1);
  if (hwloc_topology_load(host) != 0) owner.reset();
  return owner;
}

bool is_nvidia_gpu(hwloc_obj_t device) {
  constexpr int kNvidia = 0x10de;
  constexpr int kDisplayClass = 0x03;
  const auto& pci = device->attr->pcidev;
  return pci.vendor_id == kNvidia && pci.class_id >> 8 == kDisplayClass;
}

// Those of `allowed` in `node`. The threads of one core come together, so that a slice holds whole
// cores.
std::vector<int> cpus_in(hwloc_topology_t host, hwloc_obj_t node, const std::vector<int>& allowed) {
  std::vector<int> cpus;
  hwloc_obj_t thread = nullptr;
  while ((thread =
              hwloc_get_next_obj_inside_cpuset_by_type(host, node->cpuset, HWLOC_OBJ_PU, thread))) {
    const auto cpu = static_cast<int>(thread->os_index);
    if (std::ranges::binary_search(allowed, cpu)) cpus.push_back(cpu);
  }
  return cpus;
}

// None if there is nothing to choose, or too little is known.
std::vector<int> cpus_beside_gpus(const HostShare& share, const std::string& topology_xml) {
  const Topology host = load_topology(topology_xml);
  if (!host) return {};
  std::vector<hwloc_obj_t> own;
  for (const std::string& address : share.gpus) {
    own.push_back(hwloc_get_pcidev_by_busidstring(host.get(), address.c_str()));
  }
  const auto is_own = [&](hwloc_obj_t gpu) { return std::ranges::count(own, gpu) > 0; };
  std::map<hwloc_obj_t, std::vector<hwloc_obj_t>> gpus_by_node;
  std::size_t host_gpus = 0;
  for (hwloc_obj_t device = nullptr; (device = hwloc_get_next_pcidev(host.get(), device));) {
    if (!is_own(device) && !is_nvidia_gpu(device)) continue;
    gpus_by_node[hwloc_get_non_io_ancestor_obj(host.get(), device)].push_back(device);
    ++host_gpus;
  }
  // If the workers divide all the GPUs among them, each GPU brings its share of its node.
  // Otherwise any worker may have a GPU on any node.
  const bool by_gpu = own.size() * share.workers == host_gpus;

  std::vector<int> chosen;
  for (const auto& [node, gpus] : gpus_by_node) {
    const std::vector<int> cpus = cpus_in(host.get(), node, share.allowed);
    for (int i = 0; i < std::ssize(gpus); ++i) {
      if (!is_own(gpus[i])) continue;
      const Range slice = by_gpu ? slice_of({0, cpus.size()}, static_cast<int>(gpus.size()), i)
                                 : slice_of({0, cpus.size()}, share.workers, share.local_rank);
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

// NOLINTBEGIN(concurrency-mt-unsafe): there is only one thread yet.
void configure_hwloc() {
  ::setenv("HWLOC_PLUGINS_PATH", "", 1);
  ::setenv("HWLOC_HIDE_ERRORS", "2", 0);
}
// NOLINTEND(concurrency-mt-unsafe)

DecodingCores choose_decoding_cores(const HostShare& share, const std::string& topology_xml) {
  // A server works in bursts, and is given half a core.
  DecodingCores cores{std::max((share.cores - share.servers / 2) / share.workers, 1)};
  if (!share.gpus.empty()) cores.cpus = cpus_beside_gpus(share, topology_xml);
  if (!cores.cpus.empty()) cores.count = std::min(cores.count, static_cast<int>(cores.cpus.size()));
  return cores;
}

ThreadBinding::ThreadBinding(const std::vector<int>& cpus) {
  if (!cpus.empty()) before_ = allowed_cpus();
  bind_thread(cpus);
}

ThreadBinding::~ThreadBinding() { bind_thread(before_); }

}  // namespace paceline
