#include "launcher/plan/job_plan.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>

#include "common/base/error.h"
#include "common/net/endpoint.h"
#include "common/program/secret.h"
#include "launcher/agent/hello.h"
#include "launcher/hosts/gpu_shares.h"
#include "launcher/hosts/name_lookup.h"
#include "launcher/plan/torch_variables.h"
#include "launcher/remote/ssh.h"

namespace paceline {
namespace {

// Each member is a process with several threads and sockets.
constexpr std::size_t kMostMembersOnHost = 512;
// So that a few jobs that were given no --port fit into one opening in a firewall.
constexpr int kSparePorts = 16;
constexpr Seconds kTimeToLookUp{3};

// The address from which this machine would reach `address`, or "".
std::string route_to(const std::string& address) {
  try {
    return local_address_towards({address, kDefaultSchedulerPort});
  } catch (const Error&) {
    return "";
  }
}

}  // namespace

JobPlan::JobPlan(const LaunchConfig& config, const HostList& hosts)
    : config_(config),
      own_secret_(config.secret.empty()),
      python_(runs_python(config.command)),
      planned_workers_(config.workers) {
  const bool local = config.launcher == Launcher::kLocal;
  if (own_secret_) config_.secret = make_secret();
  std::vector<Post> posts =
      place(hosts, config.workers, local && config.servers == 0 ? config.workers : config.servers);
  for (Post& post : posts) {
    if (config.joins()) post.servers.clear();
  }
  for (const Host& host : hosts.hosts) {
    if (std::ranges::find(posts, host, &Post::host) == posts.end()) spares_.push_back(host);
  }
  adopt(std::move(posts));
  if (!config.interface.empty()) address_of(local_interfaces(), config.interface, "this machine");
  if (local) find_program(config.command.front());
}

void JobPlan::adopt(std::vector<Post> posts) {
  const bool local = config_.launcher == Launcher::kLocal;
  posts_ = std::move(posts);
  members_.clear();
  networks_.clear();
  config_.workers = config_.servers = 0;
  std::vector<std::string> names;
  for (std::size_t index = 0; index < posts_.size(); ++index) {
    const Post& post = posts_[index];
    if (const std::size_t count = post.workers.size() + post.servers.size();
        count > kMostMembersOnHost) {
      fail<UsageError>("one machine takes at most {} workers and servers together, not {}",
                       kMostMembersOnHost, count);
    }
    config_.workers += static_cast<int>(post.workers.size());
    config_.servers += static_cast<int>(post.servers.size());
    for (const int rank : post.servers) members_.push_back({false, rank, index});
    for (const int rank : post.workers) members_.push_back({true, rank, index, config_.joins()});
    names.push_back(local ? "127.0.0.1" : post.host.name);
  }
  const std::vector<std::string> found = look_up_names(names, kTimeToLookUp);
  for (std::size_t post = 0; post < posts_.size(); ++post)
    networks_.push_back({posts_[post].host.label(), found[post]});
}

JobPlan JobPlan::restarted() const {
  JobPlan next = *this;
  ++next.restarts_;
  if (own_secret_) next.config_.secret = make_secret();
  return next;
}

std::optional<JobPlan> JobPlan::without(std::span<const std::size_t> posts) const {
  JobPlan next = *this;
  next.adopt(leave_out(posts_, posts, next.spares_));
  if (next.config_.workers < std::max(config_.min_workers, 1)) return std::nullopt;
  return next;
}

bool JobPlan::expendable(std::size_t post) const {
  return posts_[post].servers.empty() && (config_.min_workers > 0 || config_.joins());
}

Site::Plan JobPlan::site(std::size_t post) const {
  Site::Plan plan{.agent = agent_command_for(posts_[post].host, config_),
                  .timeout = Seconds(config_.timeout),
                  .start_timeout = Seconds(config_.time_to_start()),
                  .persistent = restarts_ > 0};
  if (!config_.sync_directory.empty()) plan.copy = copy_command_for(posts_[post].host, config_);
  return plan;
}

Deployment JobPlan::deploy(const Hellos& hellos) const {
  std::vector<HostNetwork> networks = networks_;
  const std::string our_loopback = loopback_identity();
  for (std::size_t post = 0; post < posts_.size(); ++post) {
    const std::optional<wire::Hello>& hello = hellos[post];
    if (!hello) continue;
    require_our_build(*hello, networks[post].name);
    networks[post].report = {.here = hello->loopback() == our_loopback,
                             .interfaces = interfaces_of(*hello),
                             .ssh_address = hello->ssh_address()};
  }
  Deployment deployment;
  if (config_.joins()) {
    deployment.addresses = addresses_for_joining(networks, config_.joined_scheduler.host);
  } else {
    deployment.addresses =
        choose_addresses(networks, local_interfaces(), config_.interface, route_to);
    choose_ports(hellos, deployment);
  }
  choose_gpus(hellos, deployment);
  settle_workers(hellos, deployment);
  return deployment;
}

std::string JobPlan::machine_of(std::size_t post, const Hellos& hellos) const {
  return hellos[post] ? hellos[post]->loopback() : posts_[post].host.name;
}

void JobPlan::choose_ports(const Hellos& hellos, Deployment& deployment) const {
  const Addresses& addresses = deployment.addresses;
  if (config_.port == 0 && is_loopback_address(addresses.scheduler) &&
      std::ranges::all_of(addresses.hosts, is_loopback_address))
    return;
  std::map<std::string, std::size_t> servers_on;
  std::size_t most = 0;
  for (std::size_t post = 0; post < posts_.size(); ++post) {
    most = std::max(most, servers_on[machine_of(post, hellos)] += posts_[post].servers.size());
  }
  deployment.first_port = config_.port != 0 ? config_.port : kDefaultSchedulerPort;
  const std::size_t last = deployment.first_port + most + (config_.port != 0 ? 0 : kSparePorts);
  if (last > UINT16_MAX)
    fail<UsageError>("--port {} leaves no room for the servers' ports, up to {}", config_.port,
                     last);
  deployment.last_port = static_cast<std::uint16_t>(last);
}

void JobPlan::choose_gpus(const Hellos& hellos, Deployment& deployment) const {
  std::vector<GpuHost> hosts;
  for (std::size_t post = 0; post < posts_.size(); ++post) {
    GpuHost& host = hosts.emplace_back(GpuHost{posts_[post], machine_of(post, hellos)});
    if (hellos[post]) host.found = gpus_of(*hellos[post]);
    int& slots = host.post.host.slots;
    if (slots == 0 && config_.launcher == Launcher::kSlurm) slots = host.found.value_or(0);
  }
  GpuChoice choice = choose_gpu_shares(hosts, config_.command);
  deployment.warnings = std::move(choice.warnings);
  for (const MemberPlan& member : members_) {
    deployment.gpus.push_back(member.worker ? choice.by_worker[member.rank] : std::vector<int>());
  }
}

std::vector<std::string> JobPlan::describe(const Deployment& deployment,
                                           std::uint16_t scheduler_port) const {
  const Addresses& addresses = deployment.addresses;
  std::string place =
      addresses.scheduler.empty() ? "the address that faces the hosts" : addresses.scheduler;
  if (scheduler_port != 0 && !addresses.scheduler.empty())
    place = Endpoint{place, scheduler_port}.text();
  std::vector<std::string> lines{
      config_.joins() ? "Joining the job at " + config_.joined_scheduler.text()
                      : fmt::format("Scheduler at {}; the job listens on {}", place,
                                    deployment.first_port == 0
                                        ? "free loopback ports"
                                        : fmt::format("ports {}-{}", deployment.first_port,
                                                      deployment.last_port))};
  for (std::size_t index = 0; index < members_.size(); ++index) {
    const MemberPlan& member = members_[index];
    if (index == 0 || member.post != members_[index - 1].post) {
      const std::string& address = addresses.hosts[member.post];
      const std::string host = host_of(member);
      lines.push_back(fmt::format("  {}{}: ", host,
                                  address.empty() || address == host ? "" : " (" + address + ")"));
    } else {
      lines.back() += ", ";
    }
    lines.back() += member.name();
    const std::vector<int>& gpus = deployment.gpus[index];
    if (!gpus.empty())
      lines.back() += fmt::format(" (GPU{} {})", gpus.size() > 1 ? "s" : "", fmt::join(gpus, ","));
  }
  return lines;
}

}  // namespace paceline
