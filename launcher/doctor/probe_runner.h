#pragma once

#include <deque>
#include <optional>
#include <string>
#include <vector>

#include "launcher/supervise/agents.h"
#include "proto/doctor.pb.h"

namespace paceline {

// Agents on a plan's hosts, which run probes. Every wait ends when the host is lost, and throws
// Interrupted on a signal. When this goes, so do the agents and their probes.
class Expedition {
 public:
  // In place of a post: the launcher's own machine.
  static constexpr std::size_t kHere = -1;

  struct Errand {
    std::size_t post = 0;
    wire::Probe probe;
  };

  // Returns when every host has answered or is lost. The arguments outlive it.
  Expedition(const JobPlan& plan, Console& console);
  Expedition(const Expedition&) = delete;
  Expedition& operator=(const Expedition&) = delete;
  ~Expedition();

  Hellos hellos() const { return fleet_.hellos(); }
  // Why the host is out of reach, or "".
  const std::string& loss(std::size_t post) const { return hosts_[post].loss; }
  // Of its agent, or "".
  const std::string& warning(std::size_t post) const { return hosts_[post].warning; }

  // Runs them all at once. For one that fails or outlasts `timeout`, the finding is that problem.
  std::vector<wire::Finding> run(const std::vector<Errand>& errands, Seconds timeout);

 private:
  struct HostState {
    std::string loss;
    std::string warning;
  };
  struct Underway {
    std::size_t post = 0;
    AgentLineReader lines;
    std::string errors;
    std::optional<wire::Finding> finding;

    void add(bool is_error, std::string_view bytes);
    void give_up(const std::string& problem);
  };

  void start(const Errand& errand);
  void hear(std::size_t post, const wire::FromAgent& news);
  void lose(std::size_t post, const std::string& cause);
  void wait_until(const std::function<bool()>& done);

  const JobPlan* plan_;
  EventLoop loop_{{SIGINT, SIGTERM, SIGHUP, SIGCHLD}};
  std::vector<HostState> hosts_;
  std::deque<Underway> probes_;  // by the number that their agents know them by
  std::deque<WatchedChild> own_probes_;
  Fleet fleet_;
};

}  // namespace paceline
