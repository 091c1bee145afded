#include "worker/kvstore/calls/activity_reporter.h"

#include <unistd.h>

#include <algorithm>
#include <condition_variable>
#include <mutex>
#include <utility>

namespace paceline {

ActivityReporter::ActivityReporter(JobConnection& job, Pipeline& pipeline,
                                   const JobMembership& membership, bool was_one_thread)
    : job_(&job),
      activity_(&job.accounts()->activity()),
      pipeline_(&pipeline),
      membership_(&membership) {
  if (job.alone()) return;
  if (was_one_thread) own_threads_ = list_threads();
  own_threads_.erase(::gettid());
  thread_ = std::jthread([this](const std::stop_token& stop) {
    try {
      own_threads_.insert(::gettid());
      run(stop);
    } catch (const std::exception&) {
      job_->on_failure(std::current_exception());
    }
  });
}

void ActivityReporter::run(const std::stop_token& stop) {
  const Seconds period = heartbeat_period(Seconds(job_->welcome().timeout_seconds()));
  std::mutex unshared;
  std::unique_lock lock(unshared);
  std::condition_variable_any timer;
  std::optional<std::uint64_t> last_moves;
  while (!timer.wait_for(lock, stop, period, [&] { return stop.stop_requested(); })) {
    if (job_->status().stopped()) return;
    wire::ToScheduler message;
    wire::Activity& report = *message.mutable_heartbeat()->mutable_activity();
    const std::uint64_t moves = activity_->moves();
    report.set_moves(moves);
    report.set_has_pushed(pipeline_->has_pushed() || job_->tables().has_pushed());
    const auto send = [&] { job_->cluster().tell(std::move(message)); };
    if (std::exchange(last_moves, moves) == moves) {
      examine(report);
      activity_->unless_moved(moves, send);
    } else {
      signs_.pause();
      all_waited_ = false;
      send();
    }
  }
}

void ActivityReporter::examine(wire::Activity& report) {
  report.set_examined(true);
  const std::vector<pthread_t> blocked = activity_->describe(report);
  membership_->describe(report);

  const Activity::Sighting sighting = look_at_program(blocked);
  report.set_where(activity_->doing() + sighting.where);
  report.set_counts_all_work(sighting.counts_all_work);
  // A thread that another has just woken may not have run yet.
  const bool all_wait = sighting.all_wait && !blocked.empty();
  report.set_blocked(std::exchange(all_waited_, all_wait) && all_wait);
  if (!sighting.foreign_call.empty()) {
    wire::Activity::Call& call = *report.add_calls();
    call.set_kind(wire::Activity::Call::FOREIGN);
    call.set_name(sighting.foreign_call);
    report.set_waiting(true);
  }
  signs_.observe(ProcessUsage::read(), sighting.trace, Clock::now());
  report.set_signs_of_work(signs_.count());
}

// Of a program without a probe, any thread may be one that calls.
Activity::Sighting ActivityReporter::look_at_program(const std::vector<pthread_t>& blocked) const {
  if (const Activity::Probe probe = activity_->probe()) return probe(blocked);
  const auto programs = std::ranges::count_if(
      list_threads(), [&](int thread) { return !own_threads_.contains(thread); });
  // Nothing tells where it is, so the use of a core has to do as a sign of work.
  return {.trace = static_cast<std::uint64_t>(Clock::now().time_since_epoch().count() * 1e3),
          .all_wait = programs == std::ssize(blocked)};
}

}  // namespace paceline
