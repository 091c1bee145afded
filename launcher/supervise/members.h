#pragma once

#include <deque>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

#include "launcher/plan/job_plan.h"
#include "launcher/supervise/failure_analysis.h"
#include "launcher/supervise/member_output.h"

namespace paceline {

// What the launcher knows of each member: its output, and whether and how it has ended. Members are
// numbered as in the plan, and the scheduler comes after them.
class Crew {
 public:
  // Replaces the logs in `folder`, or for a job that is restarted or resumed, continues them. The
  // arguments outlive it.
  Crew(const JobPlan& plan, const std::filesystem::path& folder, Console& console);

  std::size_t scheduler() const { return records_.size() - 1; }

  void printed(std::size_t member, bool errors, std::string_view bytes);
  std::vector<JobNews> take_news() { return records_.back().transcript.take_news(); }
  // By ssh or the like, rather than by a member.
  void host_printed(std::size_t post, const std::string& line);

  // Shows the tracebacks that their scripts have outlived.
  void show_stale_tracebacks();

  // Returns the casualty, unless the member ended well, was `asked` to, or had ended before.
  std::optional<Casualty> ended(std::size_t member, const Exit& exit, bool asked);

  // The launcher is about to kill it, so that its end is no casualty.
  void dismiss(std::size_t member) { records_[member].dismissed = true; }
  // Nothing more will be heard of the members on `post`.
  void write_off(std::size_t post);

  // The member that an agent's output, exit or frozen member is of, if it is on `post`.
  std::optional<std::size_t> subject_of(std::size_t post, const wire::FromAgent& news) const;
  std::string describe_frozen(std::size_t member) const;

  bool all_ended() const;
  bool has_ended(std::size_t member) const { return records_[member].ended; }
  bool workers_ended() const { return workers_left_ == 0; }
  bool all_ended_on(std::size_t post) const;

  // Of the members on `post`, as lines to follow an error.
  std::string last_words_on(std::size_t post) const;
  std::vector<Witness> witnesses() const;

 private:
  struct Record {
    std::string name;
    std::string host;
    Transcript transcript;
    bool ended = false;
    bool dismissed = false;
    bool left = false;  // with status 0, and before it was asked to
  };

  const JobPlan* plan_;
  std::filesystem::path host_log_;
  std::deque<Record> records_;
  int workers_left_;
};

inline Exit exit_in(const wire::FromAgent& news) {
  return {static_cast<int>(news.exit().status()), static_cast<int>(news.exit().signal())};
}

}  // namespace paceline
