#include "scheduler/verdict/analyst.h"

#include <map>
#include <string>

namespace paceline::verdict {

void Analyst::describe(const wire::RunDescription& description) {
  job_.loader_only = description.loader_only();
  std::map<std::string, std::string> settings;
  for (const wire::Setting& setting : description.settings())
    settings[setting.name()] = setting.value();
  job_.paced = settings.contains("paced-rate");
  if (settings.contains("network") && settings.contains("store")) job_.program = Program::kTrainer;
  if (!settings["framework"].starts_with("PyTorch")) return;
  job_.program = Program::kPyTorch;
  job_.updates_in_workers = settings["update"].starts_with("on the workers");
}

void Analyst::add_key(std::uint64_t elements, bool saved) {
  // A PyTorch job's model file has keys of its own, which travel only at its start and its end.
  if (!saved || job_.program != Program::kPyTorch) job_.elements += elements;
}

void Analyst::enter(const Member& member) {
  const wire::Join& join = member.join;
  (member.is_worker() ? job_.workers : job_.servers)[member.rank] = {
      join.host(), join.loopback().empty() ? join.host() : join.loopback(),
      join.machine().empty() ? join.host() : join.machine(), member.sharers};
  if (member.is_worker()) accounts_.worker_entered(member.rank);
}

std::optional<Verdict> Analyst::add(const Member& member, const wire::Account& account) {
  if (!member.is_worker()) {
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
