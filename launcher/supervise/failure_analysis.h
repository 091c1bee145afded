#pragma once

#include <optional>
#include <span>
#include <string>

#include "common/base/clock.h"
#include "common/program/job_news.h"
#include "launcher/process/child.h"

namespace paceline {

// A member that ended badly before the launcher asked it to.
struct Casualty {
  std::string name;  // such as "worker 1"
  bool scheduler = false;
  Exit exit;
  std::string error;  // in its own words, if it is one of our programs
  std::string last_line;
  std::string host;
  bool mishap = false;    // it has said that its error may not recur
  std::string traceback;  // with which its output ends
  Time when;              // it ended, or began that traceback

  std::string describe() const;
  // Whether it only stopped because the job had failed elsewhere.
  bool bystander() const;
  // Whether nobody who ends later could know the cause better. `fault` is as for find_cause.
  bool explains(const std::optional<JobNews>& fault = std::nullopt) const;
};

struct Cause {
  int status = 0;
  std::string message;
  bool transient = false;  // another try may fare better
};

// The launcher itself has got this signal.
Cause interruption_by(int signal);

// The one thing to tell the user. `casualties`, not empty, are in the order in which they ended.
// `fault` is the scheduler's word on why the job failed, if it has said.
Cause find_cause(std::span<const Casualty> casualties,
                 const std::optional<JobNews>& fault = std::nullopt);

struct Witness {
  std::string name;
  std::string host;
  std::string last_line;
  bool left = false;     // it exited with status 0
  bool cut_off = false;  // it has said that it cannot reach the scheduler
};

// The scheduler knows neither where a missing member was to run, nor what a silent one last
// printed. This adds both to a message about such members. `fault` is as above.
std::string add_last_words(std::string message, std::span<const Witness> members,
                           const std::optional<JobNews>& fault = std::nullopt);

// Whether `fault` is about the member of that name.
bool blames(const JobNews& fault, const std::string& name);

}  // namespace paceline
