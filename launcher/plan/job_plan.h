#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "launcher/hosts/addresses.h"
#include "launcher/hosts/launch_config.h"
#include "launcher/hosts/placement.h"
#include "launcher/remote/agent_link.h"

namespace paceline {

// One for each post; absent for a host that has not answered.
using Hellos = std::vector<std::optional<wire::Hello>>;

struct MemberPlan {
  bool worker = true;
  int rank = 0;
  std::size_t post = 0;
  bool joins = false;  // so the scheduler chooses its rank, and `rank` only numbers it here

  const char* role() const { return worker ? "worker" : "server"; }
  std::string name() const {
    return (joins ? "new " : "") + (role() + (" " + std::to_string(rank)));
  }
};

// What follows once the hosts have said what they have.
struct Deployment {
  Addresses addresses;
  std::uint16_t first_port = 0;  // zero: any
  std::uint16_t last_port = 0;
  // These three are by member.
  std::vector<std::vector<int>> gpus;
  std::vector<std::vector<int>> visible_gpus;  // none: only its own
  std::vector<Variables> variables;            // of a worker: its place, the user's, and defaults
  std::vector<std::string> warnings;
};

// Who runs where, and with which commands. It starts nothing.
class JobPlan {
 public:
  // Throws Error for a job that is wrong whatever the hosts may say.
  JobPlan(const LaunchConfig& config, const HostList& hosts);

  const LaunchConfig& config() const { return config_; }  // with the servers and secret filled in
  const std::vector<Post>& posts() const { return posts_; }
  const std::vector<MemberPlan>& members() const { return members_; }
  std::string host_of(const MemberPlan& member) const { return posts_[member.post].host.label(); }

  int restarts() const { return restarts_; }
  // For the next try. Its secret is new unless it is the user's, so that no leftover can join.
  JobPlan restarted() const;
  // As by `leave_out`. Nothing if that leaves fewer than --min-workers.
  std::optional<JobPlan> without(std::span<const std::size_t> posts) const;
  // Whether the job can go on when that host is lost.
  bool expendable(std::size_t post) const;

  Site::Plan site(std::size_t post) const;

  // Guesses for hosts that have not answered. Throws Error for those that do not suit the job.
  Deployment deploy(const Hellos& hellos) const;

  // The addresses and ports, and each host's members.
  std::vector<std::string> describe(const Deployment& deployment,
                                    std::uint16_t scheduler_port) const;

  Command scheduler(int listener, const std::filesystem::path& directory) const;
  wire::Assignment assignment(std::size_t post, const Deployment& deployment,
                              std::uint16_t scheduler_port) const;

  // One program that is no member, in the place where members would run. More may follow.
  wire::Assignment errand(std::size_t number, const std::vector<std::string>& command,
                          Variables variables) const;

 private:
  wire::Assignment empty_assignment() const;
  void adopt(std::vector<Post> posts);
  // The same for one machine under two names, once it has answered.
  std::string machine_of(std::size_t post, const Hellos& hellos) const;
  void choose_ports(const Hellos& hellos, Deployment& deployment) const;
  void choose_gpus(const Hellos& hellos, Deployment& deployment) const;
  void settle_workers(const Hellos& hellos, Deployment& deployment) const;
  std::string unless_joining(int number) const;
  Variables job_variables(const char* role) const;

  LaunchConfig config_;
  bool own_secret_;
  bool python_;
  int planned_workers_;
  int restarts_ = 0;
  std::vector<Host> spares_;  // that are listed and have no member
  std::vector<Post> posts_;
  std::vector<MemberPlan> members_;  // by post
  std::vector<HostNetwork> networks_;
};

}  // namespace paceline
