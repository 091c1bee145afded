#include "launcher/doctor/probe_runner.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/program/program.h"
#include "common/program/secret.h"
#include "launcher/agent/agent.h"
#include "launcher/doctor/probe_command.h"
#include "launcher/supervise/members.h"

namespace paceline {

void Expedition::Underway::add(bool is_error, std::string_view bytes) {
  constexpr std::size_t kLongestKept = 1000;
  if (is_error) {
    errors += bytes.substr(0, kLongestKept - errors.size());
    return;
  }
  for (const AgentLineReader::Line& line : lines.add(bytes)) {
    if (wire::Finding found; !finding && line.message && found.ParseFromString(line.bytes))
      finding = std::move(found);
  }
}

void Expedition::Underway::give_up(const std::string& problem) {
  if (!finding) finding.emplace().add_problems(problem);
}

Expedition::Expedition(const JobPlan& plan, Console& console)
    : plan_(&plan),
      hosts_(plan.posts().size()),
      fleet_(loop_, plan, console,
             {[this](std::size_t post, const wire::FromAgent& news) { hear(post, news); },
              [](std::size_t /*post*/, const std::string& /*line*/) {},
              [this](std::size_t post, const std::string& cause) { lose(post, cause); }}) {
  wait_until([this] { return fleet_.open(); });
}

Expedition::~Expedition() {
  fleet_.stop();
  const Seconds end = loop_.now() + kTimeToStop + kTimeToReport;
  try {
    wait_until([&] { return !fleet_.running() || loop_.now() > end; });
  } catch (const std::exception&) {
    // The agents then end by themselves, when they miss us.
  }
}

void Expedition::wait_until(const std::function<bool()>& done) {
  loop_.run(
      [this](int signal) {
        if (signal != SIGCHLD) throw Interrupted(signal);
        fleet_.reap();
      },
      [&] {
        fleet_.tick();
        return !done();
      });
}

void Expedition::lose(std::size_t post, const std::string& cause) {
  if (hosts_[post].loss.empty()) hosts_[post].loss = cause;
}

void Expedition::hear(std::size_t post, const wire::FromAgent& news) {
  if (news.has_warning()) hosts_[post].warning = news.warning();
  if (news.has_failure()) lose(post, news.failure());
  if (!news.has_output() && !news.has_exit()) return;
  const std::size_t number = news.has_exit() ? news.exit().member() : news.output().member();
  if (number >= probes_.size() || probes_[number].post != post) return;
  Underway& probe = probes_[number];
  if (news.has_output()) return probe.add(news.output().errors(), news.output().text());
  probe.give_up(fmt::format("the probe {}. {}", exit_in(news).describe(), probe.errors));
}

void Expedition::start(const Errand& errand) {
  Underway& probe = probes_.emplace_back(Underway{errand.post});
  const std::string task = to_base64(errand.probe.SerializeAsString());
  if (errand.post == kHere) {
    own_probes_.emplace_back(
        loop_, Command{find_program("paceline"), {"probe"}, {{kProbeVariable, task}}},
        [&probe](bool errors, std::string_view bytes) { probe.add(errors, bytes); });
    return;
  }
  fleet_[errand.post].assign(
      plan_->errand(probes_.size() - 1, {"paceline", "probe"}, {{kProbeVariable, task}}));
}

std::vector<wire::Finding> Expedition::run(const std::vector<Errand>& errands, Seconds timeout) {
  const std::size_t first = probes_.size();
  for (const Errand& errand : errands) start(errand);
  const auto is_over = [this](const Underway& probe) {
    return probe.finding || (probe.post != kHere && !loss(probe.post).empty());
  };
  const Seconds end = loop_.now() + timeout;
  wait_until([&] {
    return loop_.now() > end || std::all_of(probes_.begin() + static_cast<std::ptrdiff_t>(first),
                                            probes_.end(), is_over);
  });
  std::vector<wire::Finding> findings;
  for (std::size_t number = first; number < probes_.size(); ++number) {
    Underway& probe = probes_[number];
    if (!is_over(probe)) {
      if (probe.post != kHere) fleet_[probe.post].kill(number);
      probe.give_up(
          fmt::format("a check took more than {:g} s.\n  If the host or its data is only slow, "
                      "raise --start-timeout.",
                      timeout.count()));
    }
    findings.push_back(probe.finding.value_or(wire::Finding()));
  }
  return findings;
}

}  // namespace paceline
