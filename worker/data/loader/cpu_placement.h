#pragma once

// Which of a host's cores decode for a worker. Each worker works this out alone, by a rule that
// keeps the workers of a host apart.

#include <string>
#include <vector>

namespace paceline {

// A worker and its neighbours on one host.
struct HostShare {
  std::vector<int> allowed;  // the CPUs that the worker may run on, ascending
  int cores = 1;             // of them that its quota allows
  int workers = 1;
  int servers = 0;
  int local_rank = 0;             // among those workers
  std::vector<std::string> gpus;  // the worker's, by PCI address such as 0000:3B:00.0
};

struct DecodingCores {
  int count = 1;
  std::vector<int> cpus;  // to stay on; none: wherever the system likes
};

// Call it before a program starts any thread. It sets hwloc's variables, so that hwloc prints
// nothing and loads none of the host's plugins, which would bring in OpenCL, X11 and more.
void configure_hwloc();

// An even share of the cores that the servers leave. On a host with several NUMA nodes, those are
// cores beside the worker's GPUs. Without GPUs, no topology is read. Tests describe a host in
// `topology_xml`, in hwloc's format.
DecodingCores choose_decoding_cores(const HostShare& share, const std::string& topology_xml = {});

// Keeps the calling thread on `cpus` while it lasts. With none, or if the system refuses, the
// thread stays where it may be: this is only about speed.
class ThreadBinding {
 public:
  explicit ThreadBinding(const std::vector<int>& cpus);
  ~ThreadBinding();
  ThreadBinding(const ThreadBinding&) = delete;
  ThreadBinding& operator=(const ThreadBinding&) = delete;

 private:
  std::vector<int> before_;
};

}  // namespace paceline
