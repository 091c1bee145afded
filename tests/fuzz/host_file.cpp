// Any bytes are refused, or give hosts that ssh cannot mistake for options and that can be placed.

#include "launcher/hosts/host_file.h"

#include "common/base/error.h"
#include "launcher/hosts/placement.h"

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace paceline;
  HostList list;
  try {
    list = parse_hosts({reinterpret_cast<const char*>(data), size}, "hosts");
  } catch (const Error&) {
    return 0;
  }
  for (const Host& host : list.hosts) {
    const std::string both = host.user + host.name;
    invariant(!host.name.empty() && !host.name.starts_with('-') && !both.starts_with('-'),
              "an option got through");
    invariant(both.find_first_of(" \t\r\n'\"\\$`;&|<>()*?!") == std::string::npos,
              "a shell could read a host");
    const Host again = parse_hosts(host.label(), "label").hosts.front();
    invariant(again.name == host.name && again.port == host.port, "a label does not read back");
  }
  std::size_t workers = 0;
  for (const HostPlan& plan : place(list, 9, static_cast<int>(size % 3)))
    workers += plan.workers.size();
  invariant(workers == 9, "a worker was lost");
  return 0;
}
