#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "launcher/supervise/failure_analysis.h"

namespace paceline {

// Gathers what members and the scheduler say of a job's troubles, and finds the one cause. It
// touches no process and no clock.
class Inquest {
 public:
  // `elastic`: the job has --min-workers.
  explicit Inquest(bool elastic) : elastic_(elastic) {}

  void hear(const JobNews& news);
  void add(const Casualty& casualty) { casualties_.push_back(casualty); }
  // The launcher's own finding, which stands above the members'. The first one counts.
  void rule(Cause cause) {
    if (!ruling_) ruling_ = std::move(cause);
  }
  // The launcher has got this signal, which is the cause unless the job has failed for good.
  void interrupt(int signal);

  // Whether it is for the scheduler to say if the loss of a worker ends the job.
  bool may_spare_workers() const { return elastic_ && started_ && !fault_; }
  // Whether the job failed because that member never joined.
  bool missed(const std::string& name) const {
    return fault_ && fault_->kind == JobNews::Kind::kAbsent && blames(*fault_, name);
  }
  bool is_explained_by(const Casualty& casualty) const { return casualty.explains(fault_); }
  bool has_casualties() const { return !casualties_.empty(); }

  // Removes the workers that the job has gone on without. Once it `has_succeeded`, those are all
  // that a signal ended.
  std::vector<Casualty> take_spared(bool has_succeeded);

  // `firewall_advice` is added where a closed port may be the cause. The status is 0 if nothing was
  // wrong.
  Cause conclude(std::span<const Witness> members, const std::string& firewall_advice) const;

 private:
  bool elastic_;
  bool started_ = false;
  JobNews given_up_{JobNews::Kind::kGaveUp};
  std::optional<JobNews> fault_;
  std::vector<Casualty> casualties_;
  std::optional<Cause> ruling_;
};

}  // namespace paceline
