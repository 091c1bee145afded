#pragma once

#include <deque>
#include <functional>
#include <string>
#include <vector>

#include "common/program/console.h"
#include "launcher/plan/job_plan.h"

namespace paceline {

// The launcher's ends of all hosts, numbered as the plan's posts.
class Fleet {
 public:
  struct Events {
    std::function<void(std::size_t post, const wire::FromAgent&)> heard;
    std::function<void(std::size_t post, const std::string& line)> printed;
    std::function<void(std::size_t post, const std::string& cause)> lost;  // once for a host
  };

  // The arguments outlive it.
  Fleet(EventLoop& loop, const JobPlan& plan, Console& console, Events events);

  // Reaches for a few more hosts. Returns whether each has answered or is lost.
  bool open();

  void reap();  // after SIGCHLD
  void tick();  // several times a second

  // Suspends the members and this process, and returns when the user resumes it.
  void suspend();
  // Has the members stopped, or the second time killed.
  void stop();

  Site& operator[](std::size_t post) { return sites_[post]; }
  std::size_t size() const { return sites_.size(); }
  bool running() const;
  Hellos hellos() const;

 private:
  void note_loss(std::size_t post, const std::string& cause);

  const JobPlan* plan_;
  Console* console_;
  Events events_;
  std::deque<Site> sites_;
  std::vector<bool> lost_;
};

}  // namespace paceline
