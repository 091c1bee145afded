#pragma once

#include <deque>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launcher/supervise/agents.h"
#include "proto/doctor.pb.h"

namespace paceline {

// One run of `paceline probe`.
struct Probe {
  std::size_t host = 0;
  wire::ProbeRequest request;
};

// Agents on a plan's hosts, which run probes. Every wait ends when the host is lost, and throws
// Interrupted on a signal. When this goes, so do the agents and their probes.
class ProbeRunner {
 public:
  // In place of a host: the launcher's own machine.
  static constexpr std::size_t kHere = -1;

  // Returns when every host has answered or is lost. The arguments outlive it.
  ProbeRunner(const JobPlan& plan, Console& console);
  ProbeRunner(const ProbeRunner&) = delete;
  ProbeRunner& operator=(const ProbeRunner&) = delete;
  ~ProbeRunner();

  Hellos hellos() const { return agents_.hellos(); }
  // Why the host is out of reach, or "".
  const std::string& loss(std::size_t host) const { return hosts_[host].loss; }
  // Of its agent, or "".
  const std::string& warning(std::size_t host) const { return hosts_[host].warning; }

  // Runs them all at once. For one that fails or outlasts `timeout`, the result is that problem.
  std::vector<wire::ProbeResult> run(const std::vector<Probe>& probes, Seconds timeout);

 private:
  struct HostState {
    std::string loss;
    std::string warning;
  };
  struct RunningProbe {
    std::size_t host = 0;
    AgentLineReader lines;
    std::string errors;
    std::optional<wire::ProbeResult> result;

    void add(bool is_error, std::string_view bytes);
    void give_up(const std::string& problem);
  };

  void start(const Probe& probe);
  void on_message(std::size_t host, const wire::FromAgent& news);
  void on_loss(std::size_t host, const std::string& cause);
  void wait_until(const std::function<bool()>& done);

  const JobPlan* plan_;
  EventLoop loop_{{SIGINT, SIGTERM, SIGHUP, SIGCHLD}};
  std::vector<HostState> hosts_;
  std::deque<RunningProbe> probes_;  // by the number that their agents know them by
  std::deque<WatchedChild> own_probes_;
  Agents agents_;
};

}  // namespace paceline
