#include "launcher/supervise/members.h"

#include <fmt/core.h>

#include <algorithm>
#include <fstream>
#include <utility>

namespace paceline {

namespace fs = std::filesystem;

namespace {

// An earlier run may have had more members.
void remove_logs(const fs::path& folder) {
  fs::remove(folder / "hosts.log");
  for (const char* role : {"worker", "server"}) {
    for (int rank = 0; fs::remove(folder / fmt::format("{}-{}.log", role, rank));) ++rank;
  }
  for (int number = 1; fs::remove_all(folder / fmt::format("join-{}", number)) > 0;) ++number;
}

}  // namespace

Crew::Crew(const JobPlan& plan, const fs::path& folder, Console& console)
    : plan_(&plan), host_log_(folder / "hosts.log"), workers_left_(plan.config().workers) {
  fs::create_directories(folder);
  std::string sequel = plan.config().checkpoints.resume.empty() ? "" : "resumed";
  if (plan.restarts() > 0) sequel = fmt::format("restart {}", plan.restarts());
  if (sequel.empty()) remove_logs(folder);
  const bool bare = plan.config().bare;
  for (const MemberPlan& member : plan.members()) {
    const std::string label = bare && member.worker ? "" : fmt::format("[{}] ", member.name());
    records_.push_back({member.name(),
                        plan.host_of(member),
                        {{.label = label, .sequel = sequel},
                         folder / fmt::format("{}-{}.log", member.role(), member.rank),
                         console}});
  }
  records_.push_back({"the scheduler",
                      "",
                      {{.relays_status = true, .shown = !bare, .sequel = sequel},
                       plan.config().joins() ? "/dev/null" : folder / "scheduler.log",
                       console}});
}

void Crew::printed(std::size_t member, bool errors, std::string_view bytes) {
  records_[member].transcript.add(errors ? Transcript::kErrors : Transcript::kOutput, bytes);
}

void Crew::host_printed(std::size_t post, const std::string& line) {
  std::ofstream(host_log_, std::ios::app)
      << '[' << plan_->posts()[post].host.label() << "] " << line << '\n';
}

void Crew::show_stale_tracebacks() {
  const Time now = Clock::now();
  for (Record& record : records_) {
    if (!record.ended && record.transcript.traceback().is_stale(now))
      record.transcript.show_traceback();
  }
}

std::optional<Casualty> Crew::ended(std::size_t member, const Exit& exit, bool asked) {
  Record& record = records_[member];
  if (std::exchange(record.ended, true)) return std::nullopt;
  record.transcript.finish();
  if (member != scheduler() && plan_->members()[member].worker) --workers_left_;
  record.left = exit.status == 0 && !asked;
  if (asked) return std::nullopt;
  if (exit.status == 0 || record.dismissed) {
    record.transcript.show_traceback();
    return std::nullopt;
  }
  const Traceback& traceback = record.transcript.traceback();
  return Casualty{record.name,
                  member == scheduler(),
                  exit,
                  record.transcript.error(),
                  record.transcript.last_line(),
                  record.host,
                  record.transcript.mishap(),
                  traceback.text(),
                  traceback.begun().value_or(Clock::now())};
}

void Crew::write_off(std::size_t post) {
  for (std::size_t member = 0; member < scheduler(); ++member) {
    if (plan_->members()[member].post == post) ended(member, {}, true);
  }
}

std::optional<std::size_t> Crew::subject_of(std::size_t post, const wire::FromAgent& news) const {
  std::size_t member = scheduler();
  if (news.has_output()) member = news.output().member();
  if (news.has_exit()) member = news.exit().member();
  if (news.has_frozen()) member = news.frozen();
  if (member >= scheduler() || plan_->members()[member].post != post) return std::nullopt;
  return member;
}

std::string Crew::describe_frozen(std::size_t member) const {
  const Record& record = records_[member];
  const std::string& last_line = record.transcript.last_line();
  return fmt::format("{} ({}) has been silent for {:g} s: it is frozen.{}{}", record.name,
                     record.host, plan_->config().timeout,
                     last_line.empty() ? "" : "\n  Its last output: ", last_line);
}

bool Crew::all_ended() const { return std::ranges::all_of(records_, &Record::ended); }

bool Crew::all_ended_on(std::size_t post) const {
  for (std::size_t member = 0; member < scheduler(); ++member) {
    if (plan_->members()[member].post == post && !records_[member].ended) return false;
  }
  return true;
}

std::string Crew::last_words_on(std::size_t post) const {
  constexpr int kMostShown = 4;
  std::string text;
  int shown = 0;
  for (std::size_t member = 0; member < scheduler() && shown < kMostShown; ++member) {
    const Record& record = records_[member];
    if (plan_->members()[member].post != post || record.transcript.last_line().empty()) continue;
    text += fmt::format("\n  Last output of {}: {}", record.name, record.transcript.last_line());
    ++shown;
  }
  return text;
}

std::vector<Witness> Crew::witnesses() const {
  std::vector<Witness> all;
  for (std::size_t member = 0; member < scheduler(); ++member) {
    const Record& record = records_[member];
    all.push_back({record.name, record.host, record.transcript.last_line(), record.left,
                   record.transcript.cut_off()});
  }
  return all;
}

}  // namespace paceline
