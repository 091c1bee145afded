#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "common/base/clock.h"
#include "proto/accounts.pb.h"

namespace paceline::verdict {

// The spans of all members, on one time base. It ends where the first member has used up its
// budget of spans.
//
// A member's clock is placed by the account that took the least time to arrive, so it is late by at
// most that time.
class Trace {
 public:
  // `members` is how many the job starts with. Times are counted from `start`.
  Trace(int members, Time start);

  // A rank that enters again is another process, with a clock of its own.
  void enter(bool worker, int rank, const std::string& name);
  void add(bool worker, int rank, const wire::Account& account, Time now);

  // Whether every member has reported up to the end.
  bool complete() const;

  // In the JSON of Chrome's trace events, which Perfetto opens. Throws Error.
  void write(const std::filesystem::path& path) const;

 private:
  struct Span {
    wire::Span::Kind kind = wire::Span::STEP;
    double begin = 0;
    double end = 0;
    std::uint64_t number = 0;
  };
  struct Process {
    std::string name;
    bool worker = false;
    double offset = 0;  // from its clock to the trace's
    double heard = 0;   // on the trace's
    std::vector<Span> spans;
  };

  double end() const;
  static std::string events_of(const Process& process, std::size_t id, double end);

  std::uint64_t budget_;
  Time start_;
  std::uint64_t room_;
  std::vector<Process> processes_;
  std::map<std::pair<bool, int>, std::size_t> current_;
};

}  // namespace paceline::verdict
