#include "scheduler/verdict/verdict.h"

#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cctype>
#include <utility>

#include "common/program/console.h"
#include "scheduler/verdict/explanation.h"
#include "scheduler/verdict/share_advice.h"

namespace paceline::verdict {
namespace {

// A cause is large from this share of the time. If all together take kLargeTogether, the largest is
// named in any case.
constexpr double kLarge = 0.10;
constexpr double kLargeTogether = 0.15;
// A cause that was named before stays down to this share of those limits.
constexpr double kHysteresis = 0.7;
// In async mode nobody waits for a slow worker, so even a very slow one costs little.
constexpr double kLargeAsyncStraggler = 0.05;

// Less time than this is at the mercy of one hiccup.
constexpr double kTellingSeconds = 1;

constexpr std::array kWaits{kRead, kDecode, kNetwork, kServer, kCheckpoint, kStraggler};

ByBottleneck shares_of(const WorkerLoad& worker, double typical_compute) {
  ByBottleneck shares = worker.parts;
  const double excess = std::max(shares[kCompute] - typical_compute, 0.0);
  // Where batches come late, that is also why some come later than others.
  const Bottleneck input = shares[kRead] > shares[kDecode] ? kRead : kDecode;
  if (shares[input] > shares[kStraggler]) {
    shares[input] += std::exchange(shares[kStraggler], 0);
  }
  shares[kCompute] -= excess;
  shares[kStraggler] += excess;
  for (const Bottleneck cause : kBottlenecks) shares[cause] /= worker.step;
  return shares;
}

// A sync job goes at the pace of its slowest worker, so what holds that one up holds up all, and
// the others' waits for it are no cause of their own.
//
// Where those waits pass for computing, the worker that computes the least has the fewest of them.
ByBottleneck shares_of(const Breakdown& breakdown, const JobOutline& job) {
  const double typical = breakdown.typical_compute();
  if (job.has_unseen_waits()) {
    return shares_of(*std::ranges::min_element(breakdown.workers, {}, &WorkerLoad::compute),
                     typical);
  }
  if (!job.async) {
    return shares_of(*std::ranges::max_element(breakdown.workers, {}, &WorkerLoad::own), typical);
  }
  ByBottleneck mean;
  for (const WorkerLoad& worker : breakdown.workers) {
    const ByBottleneck shares = shares_of(worker, typical);
    for (const Bottleneck cause : kBottlenecks) {
      mean[cause] += shares[cause] / static_cast<double>(breakdown.workers.size());
    }
  }
  return mean;
}

// How long a step would take on account of each cause alone.
ByBottleneck stages_of(const Breakdown& breakdown) {
  ByBottleneck stages;
  const auto raise = [&](Bottleneck cause, double time) {
    stages[cause] = std::max(stages[cause], time);
  };
  for (const WorkerLoad& worker : breakdown.workers) {
    raise(kStraggler, worker.parts[kCompute]);
    if (!worker.input) continue;
    raise(kRead, worker.input->read);
    raise(kDecode, worker.input->decode);
  }
  raise(kNetwork, breakdown.link_time());
  raise(kServer, breakdown.server_time());
  return stages;
}

// Stages run side by side, so the slowest hides the others. One that is hidden is named too if it
// would be large once the first was gone.
std::vector<Bottleneck> large_causes(const Breakdown& breakdown, const JobOutline& job,
                                     const ByBottleneck& shares,
                                     const std::set<Bottleneck>& previous) {
  const ByBottleneck stages = stages_of(breakdown);
  const double typical = breakdown.typical_compute();
  std::vector<Bottleneck> causes(kWaits.begin(), kWaits.end());
  // With no devices and no exchange, the rest of a step is bookkeeping.
  if (job.loader_only) causes = {kRead, kDecode};
  if (job.has_unseen_waits()) std::erase(causes, kStraggler);
  std::ranges::stable_sort(causes, std::greater(), [&](Bottleneck cause) { return shares[cause]; });
  const Bottleneck first = causes.front();
  double lost = 0;
  for (const Bottleneck cause : causes) lost += shares[cause];
  const auto ease = [&](Bottleneck cause) { return previous.contains(cause) ? kHysteresis : 1; };
  const auto too_slow = [&](Bottleneck cause) {
    return stages[cause] - typical > (kTooSlow - 1) * ease(cause) * typical;
  };
  const auto shows = [&](Bottleneck cause) {
    const bool unawaited = job.async && cause == kStraggler && too_slow(cause);
    return shares[cause] >= (unawaited ? kLargeAsyncStraggler : kLarge) * ease(cause) ||
           (cause == first && lost >= kLargeTogether * ease(cause));
  };
  if (std::ranges::none_of(causes, shows)) return {};
  std::erase_if(causes, [&](Bottleneck cause) {
    const bool hidden =
        too_slow(cause) && stages[cause] - typical > kLarge * ease(cause) * breakdown.step;
    return !shows(cause) && (job.loader_only || !hidden);
  });
  return causes;
}

Explanation explain(Bottleneck cause, const Facts& facts) {
  if (cause == kNetwork && facts.job.reduces_itself()) return explain_own_reduction(facts);
  if (cause == kNetwork) return explain_network(facts);
  if (cause == kServer) return explain_server(facts);
  if (cause == kCheckpoint) return explain_checkpoints(facts);
  if (cause == kStraggler) return explain_straggler(facts);
  return explain_input(cause, facts);
}

std::string capitalised(std::string text) {
  text.front() = static_cast<char>(std::toupper(static_cast<unsigned char>(text.front())));
  return text;
}

std::string headline(const Finding& finding, const std::string& subject, const JobOutline& job,
                     bool first) {
  const std::string share = format_percent(finding.share);
  if (job.loader_only)
    return fmt::format("The loader waits {} of the time for {}.", share, subject);
  if (!first && finding.share < kLargeAsyncStraggler) {
    return fmt::format("Hidden behind that, devices would also wait for {}.", subject);
  }
  if (finding.cause == kStraggler && job.async && !finding.workers.empty()) {
    return fmt::format("The job loses {} of its speed to {}.", share, subject);
  }
  return first ? fmt::format("Devices are idle {} of the time, waiting for {}.", share, subject)
               : fmt::format("They wait another {} of the time for {}.", share, subject);
}

void add_hosts(Finding& finding, const JobOutline& job) {
  if (!finding.hosts.empty()) return;
  const auto add = [&](const std::string& host) {
    if (std::ranges::count(finding.hosts, host) == 0) finding.hosts.push_back(host);
  };
  for (const int rank : finding.workers) add(job.workers.at(rank).host);
  for (const int rank : finding.servers) add(job.servers.at(rank).host);
}

// The remedies for each later cause come on top of the first remedy for the one before.
std::vector<Finding> findings_of(const std::vector<Bottleneck>& causes, const ByBottleneck& shares,
                                 const Breakdown& breakdown, const JobOutline& job) {
  const Forecast forecast(breakdown, job.async);
  Stages stages = forecast.now();
  bool changed = false;
  std::vector<Finding> findings;
  for (const Bottleneck cause : causes) {
    const Facts facts{breakdown, job, stages};
    const Explanation explanation = explain(cause, facts);
    Finding& finding = findings.emplace_back(explanation.finding);
    finding.cause = cause;
    finding.share = shares[cause];
    finding.headline = headline(finding, explanation.subject, job, findings.size() == 1);
    add_hosts(finding, job);
    for (const Option& option : explanation.options) {
      const double rate = forecast.rate(option.stages);
      const std::string text =
          fmt::format("{}{}: about {}.", changed ? "then " : "", option.text, facts.speed(rate));
      finding.remedies.push_back({option.change, option.amount, capitalised(text), rate});
      if (option.change == "servers" && job.servers.size() == 1 && !changed) {
        finding.evidence += fmt::format(" Having only one costs {} of the speed.",
                                        format_percent(std::max(1 - breakdown.rate / rate, 0.0)));
      }
    }
    if (explanation.options.empty()) continue;
    stages = explanation.options.front().stages;
    changed = true;
  }
  return findings;
}

Finding healthy(const ByBottleneck& shares, const Breakdown& breakdown, const JobOutline& job) {
  const Stages none;
  const Facts facts{breakdown, job, none};
  Finding finding{.share = shares[kCompute]};
  if (job.loader_only) {
    finding.headline = fmt::format("The loader keeps up with {}.", facts.speed(breakdown.rate));
    finding.evidence = "It is seldom waited for, so it could give more.";
    return finding;
  }
  if (job.has_unseen_waits()) {
    finding.headline =
        fmt::format("The limit is unknown. The job runs at {}.", facts.speed(breakdown.rate));
    finding.evidence = fmt::format(
        "{} of the time goes to computing or to {}, and Paceline cannot tell those apart. "
        "PyTorch's profiler can.",
        format_percent(finding.share), facts.phrase("unseen"));
    return finding;
  }
  finding.headline =
      fmt::format("The job is compute-bound: devices compute for {} of the time, at {}.",
                  format_percent(finding.share), facts.speed(breakdown.rate));
  const Bottleneck next =
      std::ranges::max(kWaits, {}, [&](Bottleneck cause) { return shares[cause]; });
  finding.evidence = shares[next] < 0.01 ? "No wait takes as much as 1%."
                                         : fmt::format("The largest wait, {}, takes {}.",
                                                       name_of(next), format_percent(shares[next]));
  finding.evidence += " For more speed it takes more or faster devices.";
  return finding;
}

std::vector<std::string> notes_on(const Verdict& verdict, const ByBottleneck& shares,
                                  const Breakdown& breakdown, const JobOutline& job) {
  std::vector<std::string> notes;
  const WorkerLoad& most_timed =
      *std::ranges::max_element(breakdown.workers, {}, &WorkerLoad::steps);
  if (const double seconds = most_timed.steps * most_timed.step; seconds < kTellingSeconds) {
    notes.push_back(fmt::format("Only {} were timed, so this may be chance. Run for longer.",
                                format_time(seconds)));
  }
  if (const double copies = shares[kCopies]; copies >= 0.01) {
    notes.push_back(fmt::format(
        "Copies to and between devices, and reduction, take {} of the time.{}",
        format_percent(copies), copies >= kLarge ? " A larger batch would spread that cost." : ""));
  }
  const bool awaits_exchange = std::ranges::any_of(verdict.findings, [](const Finding& finding) {
    return finding.cause == kNetwork || finding.cause == kServer;
  });
  if (std::string note = describe_encryption(breakdown, awaits_exchange); !note.empty())
    notes.push_back(std::move(note));
  const WorkerLoad& slowest =
      *std::ranges::max_element(breakdown.workers, {}, &WorkerLoad::compute);
  if (!job.loader_only && !job.has_unseen_waits() &&
      slowest.compute() > kTooSlow * breakdown.typical_compute() &&
      std::ranges::count(verdict.findings, kStraggler, &Finding::cause) == 0) {
    notes.push_back(describe_slow_worker(slowest, breakdown, job));
  }
  if (!job.loader_only && verdict.bottleneck() == kCompute) {
    if (auto note = note_on_fast_workers(breakdown, job)) notes.push_back(std::move(*note));
  }
  return notes;
}

}  // namespace

std::string Finding::advice() const {
  std::string text;
  for (const Remedy& remedy : remedies) text += (text.empty() ? "" : " ") + remedy.text;
  return text;
}

std::vector<std::string> Verdict::lines(const std::string& title) const {
  std::vector<std::string> result;
  for (const Finding& finding : findings) {
    result.push_back(result.empty()
                         ? fmt::format("{}{}: {}", title, paced ? " (paced)" : "", finding.headline)
                         : "  " + finding.headline);
    result.push_back("  " + finding.evidence);
    for (const Remedy& remedy : finding.remedies) result.push_back("  - " + remedy.text);
  }
  for (const std::string& note : notes) result.push_back("  " + note);
  for (std::string& line : result) line = printable(line);
  return result;
}

std::optional<Verdict> judge(const Breakdown& breakdown, const JobOutline& job,
                             const std::set<Bottleneck>& previous) {
  if (breakdown.workers.empty()) return std::nullopt;
  const ByBottleneck shares = shares_of(breakdown, job);
  Verdict verdict{.findings = findings_of(large_causes(breakdown, job, shares, previous), shares,
                                          breakdown, job),
                  .rate = breakdown.rate,
                  .counts_samples = breakdown.counts_samples,
                  .paced = job.paced};
  if (verdict.findings.empty()) {
    verdict.findings.push_back(healthy(shares, breakdown, job));
    verdict.conclusive = !job.has_unseen_waits();
  }
  verdict.notes = notes_on(verdict, shares, breakdown, job);
  return verdict;
}

}  // namespace paceline::verdict
