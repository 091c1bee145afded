#pragma once

#include "worker/kvstore/calls/job_connection.h"
#include "worker/kvstore/reports.h"

namespace paceline {

// Sends a worker's reports and accounts to the scheduler. Any thread may call.
class JobReporter {
 public:
  // `job` must outlive this.
  explicit JobReporter(JobConnection& job) : job_(&job) {}

  void describe(const RunDescription& description);
  void report(const StepReport& report);
  void report(const EpochReport& report);
  void report(const ValidationReport& report);
  void report(const InputReport& report);

  void send_account();
  void send_account_if_due() {
    if (job_->accounts()->due()) send_account();
  }

 private:
  JobConnection* job_;
};

}  // namespace paceline
