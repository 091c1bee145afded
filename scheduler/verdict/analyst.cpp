#include "scheduler/verdict/analyst.h"

#include <algorithm>

namespace paceline::verdict {

void Analyst::describe(const wire::RunDescription& description) {
  job_.loader_only = description.loader_only();
  job_.paced = std::ranges::count(description.settings(), "paced-rate", &wire::Setting::name) > 0;
  job_.observed = std::ranges::count(description.settings(), "observed", &wire::Setting::name) > 0;
  for (const wire::Setting& phrase : description.phrases())
    job_.phrases[phrase.name()] = phrase.value();
  job_.local_steps = description.local_steps();
  if (!job_.local_steps.leased()) return;
  job_.async = true;
  accounts_.lease_steps();
}

void Analyst::enter(const Member& member) {
  const wire::Join& join = member.join;
  (member.is_worker() ? job_.workers : job_.servers)[member.rank] = {
      join.host(), join.loopback().empty() ? join.host() : join.loopback(),
      join.machine().empty() ? join.host() : join.machine(), member.sharers};
  if (member.is_worker()) accounts_.worker_entered(member.rank);
}

void Analyst::set_shares(const wire::InputReport& report, bool moved) {
  job_.balanced = true;
  job_.capped.clear();
  for (const wire::WorkerShare& share : report.shares()) {
    if (share.capped()) job_.capped.insert(static_cast<int>(share.rank()));
  }
  if (moved) accounts_.shares_changed();
}

std::optional<Verdict> Analyst::add(const Member& member, const wire::Account& account) {
  if (!member.is_worker()) {
    job_.fetches_ahead = job_.fetches_ahead || account.server().fetches_ahead();
    accounts_.add_server(member.rank, account);
    return std::nullopt;
  }
  accounts_.add_worker(member.rank, account);
  return watch_.review(accounts_, job_);
}

std::optional<Verdict> Analyst::conclude() {
  accounts_.close();
  return judge(break_down(accounts_.stretch(), job_), job_);
}

}  // namespace paceline::verdict
