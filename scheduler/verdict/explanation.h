#pragma once

// For each cause, who has it, the evidence, and what would help.

#include <string>
#include <vector>

#include "scheduler/verdict/forecast.h"
#include "scheduler/verdict/verdict.h"

namespace paceline::verdict {

struct Option {
  std::string change;
  double amount = 0;
  std::string text;  // such as "with 4 cores for decoding"
  Stages stages;     // after the change
};

struct Explanation {
  Finding finding;              // without its headline and remedies
  std::string subject;          // what is waited for, such as "image decoding"
  std::vector<Option> options;  // the most practical first, which keeps all workers
};

struct Facts {
  const Breakdown& breakdown;
  const JobOutline& job;
  const Stages& before;  // which options change

  // Such as "1,030 samples/s".
  std::string speed(double rate) const;
  // How the workers' program words a change, with `amount` for each "{}". For a program that has no
  // phrase of that `name`, it is in general words.
  std::string phrase(const std::string& name, double amount = 0) const;
};

Explanation explain_input(Bottleneck cause, const Facts& facts);
Explanation explain_network(const Facts& facts);
Explanation explain_own_reduction(const Facts& facts);
Explanation explain_server(const Facts& facts);
Explanation explain_checkpoints(const Facts& facts);
Explanation explain_straggler(const Facts& facts);
// "" unless it costs much. `awaited`: the exchange is among the causes.
std::string describe_encryption(const Breakdown& breakdown, bool awaited);
std::string describe_slow_worker(const WorkerLoad& worker, const Breakdown& breakdown,
                                 const JobOutline& job);

// A stage or a worker that takes this many times the typical computing is too slow.
inline constexpr double kTooSlow = 1.2;

// To three digits, such as "1,030" or "4.25".
std::string format_figure(double value);
std::string format_percent(double share);
std::string format_time(double seconds);

// Such as "workers 1 (gpu-02) and 3 (gpu-04)". Of many, it names the first few.
std::string name_members(const char* role, const std::vector<int>& ranks,
                         const std::map<int, Location>& members);

}  // namespace paceline::verdict
