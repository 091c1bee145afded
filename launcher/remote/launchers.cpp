#include "launcher/remote/launchers.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/net/endpoint.h"
#include "common/program/command_line.h"
#include "launcher/process/child.h"

namespace paceline {
namespace {

HostList ask(const std::string& program, const std::vector<std::string>& arguments,
             const LaunchConfig& config) {
  return parse_hosts(output_of({find_program(program), arguments}, Seconds(config.time_to_start())),
                     "the output of " + program);
}

HostList slurm_hosts(const LaunchConfig& config) {
  const std::string nodes = environment_variable("SLURM_JOB_NODELIST");
  if (nodes.empty()) {
    fail<UsageError>("--launcher slurm works inside an allocation. Use it under sbatch or salloc.");
  }
  HostList granted = ask("scontrol", {"show", "hostnames", nodes}, config);
  const std::vector<int> cores =
      parse_slurm_counts(environment_variable("SLURM_JOB_CPUS_PER_NODE"));
  for (std::size_t i = 0; i < std::min(cores.size(), granted.hosts.size()); ++i)
    granted.hosts[i].cores = cores[i];
  if (config.host_file.empty()) return granted;
  HostList listed = read_host_file(config.host_file);
  for (Host& host : listed.hosts) {
    const auto node = std::ranges::find(granted.hosts, host.name, &Host::name);
    if (node == granted.hosts.end())
      fail<UsageError>("{} is not in the allocation, {}", host.name, nodes);
    host.cores = node->cores;
  }
  return listed;
}

HostList mpi_hosts(const LaunchConfig& config) {
  if (!config.host_file.empty()) return read_host_file(config.host_file);
  HostList found = ask("mpirun", {"--pernode", "hostname"}, config);
  // They answer in any order, and ranks should not.
  std::ranges::sort(found.hosts, {}, &Host::name);
  return found;
}

}  // namespace

std::vector<int> parse_slurm_counts(const std::string& text) {
  std::vector<int> counts;
  for (const std::string& part : split_list(text)) {
    const auto read = [](const std::string& digits) {
      return static_cast<int>(parse_number("SLURM_JOB_CPUS_PER_NODE", digits, true, {1, 1e5}));
    };
    const std::size_t open = part.ends_with(')') ? part.find("(x") : std::string::npos;
    const int repeats =
        open == std::string::npos ? 1 : read(part.substr(open + 2, part.size() - open - 3));
    counts.insert(counts.end(), repeats, read(part.substr(0, open)));
  }
  return counts;
}

HostList find_hosts(const LaunchConfig& config) {
  if (config.launcher == Launcher::kLocal) return {{{host_name()}}, {0}};
  if (config.launcher == Launcher::kSsh) return read_host_file(config.host_file);
  HostList list = config.launcher == Launcher::kMpi ? mpi_hosts(config) : slurm_hosts(config);
  for (const Host& host : list.hosts) {
    if (host.port != 0 || !host.user.empty()) {
      fail<UsageError>("only --launcher ssh takes a user or a port, which {} has in the host file",
                       host.name);
    }
  }
  return list;
}

}  // namespace paceline
