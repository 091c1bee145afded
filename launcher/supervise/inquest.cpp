#include "launcher/supervise/inquest.h"

#include <algorithm>

#include "common/program/program.h"

namespace paceline {

using Kind = JobNews::Kind;

void Inquest::hear(const JobNews& news) {
  if (news.kind == Kind::kStarted) {
    started_ = true;
  } else if (news.kind == Kind::kGaveUp) {
    given_up_.members.insert(given_up_.members.end(), news.members.begin(), news.members.end());
  } else if (news.kind != Kind::kMishap && !fault_) {
    fault_ = news;
  }
}

void Inquest::interrupt(int signal) {
  // Members and agents that got the same signal may have been quicker.
  const Cause so_far = conclude({}, "");
  if (so_far.status == 0 || so_far.transient) ruling_ = interruption_by(signal);
}

std::vector<Casualty> Inquest::take_spared(bool has_succeeded) {
  std::vector<Casualty> spared;
  std::erase_if(casualties_, [&](const Casualty& casualty) {
    const bool late = elastic_ && has_succeeded && casualty.exit.status > kExitSignalBase;
    if (!late && !blames(given_up_, casualty.name)) return false;
    spared.push_back(casualty);
    return true;
  });
  return spared;
}

Cause Inquest::conclude(std::span<const Witness> members,
                        const std::string& firewall_advice) const {
  if (ruling_) return *ruling_;
  if (casualties_.empty()) return {};
  Cause cause = find_cause(casualties_, fault_);
  cause.message = add_last_words(cause.message, members, fault_);
  if (!fault_ || fault_->kind != Kind::kAbsent) return cause;

  bool left = false;
  // A server starts in no time, so one that is missing cannot get through.
  bool cut_off = !std::ranges::all_of(fault_->members, &MemberId::worker);
  for (const Witness& member : members) {
    if (!blames(*fault_, member.name)) continue;
    left = left || member.left;
    cut_off = cut_off || member.cut_off;
  }
  if (left) {
    cause.transient = false;
  } else {
    cause.message += cut_off ? firewall_advice : "\n  For a slow start, raise --start-timeout.";
  }
  return cause;
}

}  // namespace paceline
