#include "launcher/supervise/failure_analysis.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <utility>
#include <vector>

#include "common/program/program.h"

namespace paceline {
namespace {

// Lower is likelier to be the cause.
int distance_from_cause(const Casualty& casualty) {
  if (casualty.exit.signal != 0 && casualty.exit.signal != SIGABRT) return 0;
  if (!casualty.error.empty() && !casualty.bystander()) return 1;
  // Somebody else's program, which says nothing of whether it failed first. The scheduler knows.
  if (casualty.scheduler) return 2;
  return casualty.bystander() ? 4 : 3;
}

std::string last_words(const Casualty& casualty) {
  if (!casualty.traceback.empty()) return "\n" + casualty.traceback;
  return casualty.last_line.empty() ? "" : "\n  Its last output: " + casualty.last_line;
}

using Kind = JobNews::Kind;

std::size_t find_name(const std::string& message, const std::string& name) {
  return std::min(message.find(name + " "), message.find(name + ","));
}

// `culprit` is the casualty that the user is told of.
bool is_transient(const Casualty& culprit, const std::optional<JobNews>& fault) {
  constexpr int kCannotRun = 126;  // from a shell, as is the next
  constexpr int kNotFound = 127;
  const int status = culprit.exit.status;
  if (status > kExitSignalBase || culprit.mishap) return true;
  if (status == kExitUsage || status == kCannotRun || status == kNotFound) return false;
  if (fault && fault->kind == Kind::kReported) return false;
  if (culprit.error.empty() || culprit.bystander()) return true;
  // An error in its own words, unless that only follows from the loss of another.
  return fault && !blames(*fault, culprit.name) &&
         (culprit.scheduler || fault->kind != Kind::kAbsent);
}

}  // namespace

std::string Casualty::describe() const {
  const std::string title = host.empty() ? name : fmt::format("{} ({})", name, host);
  if (!error.empty()) return scheduler ? error : fmt::format("{}: {}", title, error);
  std::string text = fmt::format("{} {}.", title, exit.describe());
  if (exit.signal == SIGKILL) text += " If nobody sent that, the system ran out of memory.";
  return text + last_words(*this);
}

bool Casualty::bystander() const { return exit.status == kExitJobStopped && !error.empty(); }

bool Casualty::explains(const std::optional<JobNews>& fault) const {
  if (exit.signal != 0) return true;
  if (!bystander()) return !error.empty();
  // A silent member will not exit to say more, and one that reports a broken link hears its own
  // words back. If a link closed instead, news of the other end's death may still be on its way.
  return fault &&
         (fault->kind == Kind::kSilent || (fault->kind == Kind::kReported && blames(*fault, name)));
}

Cause interruption_by(int signal) {
  return {kExitSignalBase + signal, describe_interruption(signal)};
}

bool blames(const JobNews& fault, const std::string& name) {
  return std::ranges::any_of(fault.members, [&](const MemberId& member) {
    return name == fmt::format("{} {}", member.worker ? "worker" : "server", member.rank);
  });
}

Cause find_cause(std::span<const Casualty> casualties, const std::optional<JobNews>& fault) {
  // A script that raises may take longer to exit than those that raise because it has.
  const Casualty& first = *std::ranges::min_element(casualties, {}, [](const Casualty& casualty) {
    return std::pair(distance_from_cause(casualty), casualty.when);
  });
  if (!first.bystander()) return {first.exit.status, first.describe(), is_transient(first, fault)};
  const auto named = std::ranges::find_if(casualties, [&](const Casualty& other) {
    return other.error.empty() && fault && blames(*fault, other.name);
  });
  if (named == casualties.end()) return {kExitFailure, first.error, is_transient(first, fault)};
  const bool gave_reason = fault->kind == Kind::kReported;
  // The reason that a script gives is its traceback.
  return {named->exit.status,
          gave_reason && named->traceback.empty() ? first.error + last_words(*named)
                                                  : named->describe(),
          is_transient(*named, fault)};
}

std::string add_last_words(std::string message, std::span<const Witness> members,
                           const std::optional<JobNews>& fault) {
  if (!fault || (fault->kind != Kind::kSilent && fault->kind != Kind::kAbsent)) return message;
  std::vector<const Witness*> named;
  for (const Witness& member : members) {
    if (blames(*fault, member.name) && find_name(message, member.name) < message.find('\n'))
      named.push_back(&member);
  }
  for (const Witness* member : named) {
    const std::size_t after = find_name(message, member->name) + member->name.size();
    if (message.compare(after, 2, " (") != 0)
      message.insert(after, fmt::format(" ({})", member->host));
  }
  std::string lines;
  for (const Witness* member : named) {
    if (member->left)
      lines += fmt::format("\n  The command of {} exited without creating a store.", member->name);
    if (member->last_line.empty()) continue;
    lines += fmt::format("\n  {}: {}",
                         named.size() == 1 ? "Its last output" : "Last output of " + member->name,
                         member->last_line);
  }
  return message.insert(std::min(message.find('\n'), message.size()), lines);
}

}  // namespace paceline
