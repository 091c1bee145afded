#include "launcher/supervise/attempt.h"

#include <algorithm>
#include <csignal>
#include <optional>
#include <set>
#include <utility>

#include "common/base/error.h"
#include "common/program/program.h"
#include "common/run/run_directory.h"
#include "launcher/agent/agent.h"
#include "launcher/process/timers.h"
#include "launcher/supervise/agents.h"
#include "launcher/supervise/inquest.h"
#include "launcher/supervise/members.h"
#include "launcher/supervise/scheduler_process.h"

namespace paceline {
namespace {

// For the member at fault to exit and say why, when a bystander has gone first.
constexpr Seconds kTimeToExplain{2};
// For a signal that goes to every process to reach us too.
constexpr Seconds kTimeToSpread{0.5};
constexpr Seconds kQuietWait{1};

class Attempt {
 public:
  Attempt(const JobPlan& plan, const AttemptSetting& setting)
      : plan_(plan),
        config_(plan.config()),
        setting_(setting),
        crew_(plan, setting.directory / kLogFolder, setting.console),
        fleet_(
            setting.loop, plan, setting.console,
            {[this](std::size_t post, const wire::FromAgent& news) { hear(post, news); },
             [this](std::size_t post, const std::string& line) { crew_.host_printed(post, line); },
             [this](std::size_t post, const std::string& cause) { note_loss(post, cause); }}) {}

  AttemptOutcome run() {
    setting_.loop.run([this](int signal) { guard([&] { on_signal(signal); }); },
                      [this] {
                        guard([this] { turn(); });
                        return scheduler_runs() || fleet_.running();
                      });
    report_spared();
    outcome_.cause = inquest_.conclude(crew_.witnesses(), firewall_advice_);
    if (outcome_.cause.transient && may_leave_out()) note_absent_hosts();
    if (interrupted_) {
      outcome_.cause.transient = false;
      outcome_.unreachable.clear();
    }
    return outcome_;
  }

 private:
  // Our own failures end the job as gently as any other.
  void guard(const std::function<void()>& action) {
    try {
      action();
    } catch (const std::exception& error) {
      const bool usage = dynamic_cast<const UsageError*>(&error) != nullptr;
      end_with({usage ? kExitUsage : kExitFailure, explain(error)});
    }
  }

  void on_signal(int signal) {
    if (signal == SIGCHLD) {
      fleet_.reap();
      if (const auto exit = scheduler_runs() ? scheduler_->reap() : std::nullopt)
        note_end(crew_.scheduler(), *exit);
    } else if (signal == SIGTSTP) {
      if (scheduler_) scheduler_->suspend(true);
      fleet_.suspend();
      if (scheduler_) scheduler_->suspend(false);
    } else if (!interrupted_) {
      interrupted_ = setting_.loop.now();
      inquest_.interrupt(signal);
      wind_down();
      alarms_.after(kQuietWait, [this] {
        if (scheduler_runs())
          setting_.console.print(
              "Waiting for the job to stop. Another Ctrl-C ends the job at once.");
      });
    } else if (setting_.loop.now() - *interrupted_ > kSameSignal) {
      stop_all();
      fleet_.stop();
      // Until then the scheduler can name the checkpoint that it keeps.
      alarms_.after(kTimeToReport / 2, [this] {
        if (scheduler_) scheduler_->kill();
        hang_up();
      });
    }
  }

  void turn() {
    const Seconds now = setting_.loop.now();
    if (!stopping_ && !scheduler_ && fleet_.open()) start_job();
    if (now - ticked_ < Seconds(0.05)) return;
    ticked_ = now;
    fleet_.tick();
    alarms_.ring();
    if (!stopping_ && !inquest_.has_casualties()) crew_.show_stale_tracebacks();
    if (!scheduler_runs()) return;
    watch_scheduler(now);
    if (!stopping_ && !winding_down_ && (config_.min_workers == 0 || inquest_.may_spare_workers()))
      setting_.reception.serve(plan_, scheduler_->endpoint());
  }

  void start_job() {
    if (!outcome_.unreachable.empty()) return stop_all();
    const Deployment deployment = plan_.deploy(fleet_.hellos());
    scheduler_.emplace(setting_.loop, plan_, deployment, setting_.directory,
                       [this](bool errors, std::string_view bytes) {
                         crew_.printed(crew_.scheduler(), errors, bytes);
                         for (const JobNews& news : crew_.take_news()) hear_scheduler(news);
                       });
    const std::uint16_t port = scheduler_->endpoint().port;
    if (config_.launcher != Launcher::kLocal || deployment.first_port != 0) {
      for (const std::string& line : plan_.describe(deployment, port)) setting_.console.print(line);
    }
    for (const std::string& warning : deployment.warnings) caution(warning);
    if (!is_loopback_address(deployment.addresses.scheduler)) {
      firewall_advice_ = fmt::format(
          "\n  Open ports {}-{} on every host, or choose another network with --interface.",
          deployment.first_port, deployment.last_port);
    }
    for (std::size_t post = 0; post < fleet_.size(); ++post)
      fleet_[post].assign(plan_.assignment(post, deployment, port));
  }

  void hear_scheduler(const JobNews& news) {
    inquest_.hear(news);
    if (news.kind != JobNews::Kind::kGaveUp) return;
    report_spared();
    for (std::size_t member = 0; member < crew_.scheduler(); ++member) {
      // One that is on its way out may yet say why.
      if (blames(news, plan_.members()[member].name()))
        alarms_.after(kTimeToExplain / 2, [this, member] { kill(member); });
    }
  }

  void hear(std::size_t post, const wire::FromAgent& news) {
    const std::string host = plan_.posts()[post].host.label();
    if (news.has_warning()) {
      caution(fmt::format("{}: {}", host, news.warning()));
    } else if (news.has_failure()) {
      end_with({kExitFailure, fmt::format("{}: {}", host, news.failure())});
    } else if (news.has_interrupted()) {
      const auto signal = static_cast<int>(news.interrupted());
      alarms_.after(kTimeToSpread, [this, post, signal] { note_interruption(post, signal); });
    } else if (const std::optional<std::size_t> member = crew_.subject_of(post, news); !member) {
      return;
    } else if (news.has_output()) {
      crew_.printed(*member, news.output().errors(), news.output().text());
    } else if (news.has_exit()) {
      note_end(*member, exit_in(news));
    } else if (plan_.members()[*member].worker && inquest_.may_spare_workers()) {
      kill(*member);
    } else {
      end_with({kExitFailure, crew_.describe_frozen(*member), true});
    }
  }

  void kill(std::size_t member) {
    if (crew_.has_ended(member)) return;
    fleet_[plan_.members()[member].post].kill(member);
    crew_.dismiss(member);
  }

  void note_end(std::size_t member, const Exit& exit) {
    const bool scheduler = member == crew_.scheduler();
    const std::optional<Casualty> casualty = crew_.ended(member, exit, stopping_);
    if (stopping_) return;
    succeeded_ = succeeded_ || (scheduler && exit.status == 0);
    if (casualty) inquest_.add(*casualty);
    report_spared();
    if (winding_down_) {
      if (scheduler) stop_all();
    } else if (casualty && (scheduler || !survives(member))) {
      if (inquest_.is_explained_by(*casualty)) return stop_all();
      alarms_.after(kTimeToExplain, [this] { stop_all(); });
    } else if (!inquest_.has_casualties() && crew_.workers_ended() && scheduler_) {
      scheduler_->workers_exited();
    }
    // Once every member has ended, a lingering ssh must not hold us.
    if (crew_.all_ended()) alarms_.after(kTimeToStop + kTimeToReport, [this] { hang_up(); });
  }

  // As far as we can tell. If not, the scheduler ends the job.
  bool survives(std::size_t member) const {
    return (plan_.members()[member].worker && inquest_.may_spare_workers()) ||
           !inquest_.has_casualties();
  }

  void report_spared() {
    for (const Casualty& casualty : inquest_.take_spared(succeeded_)) caution(casualty.describe());
  }

  void note_loss(std::size_t post, const std::string& cause) {
    if (stopping_ || crew_.all_ended_on(post)) return;
    const Post& lost = plan_.posts()[post];
    if (fleet_[post].hello()) {
      const std::string message = fmt::format("lost {}, the host of {}: {}{}", lost.host.label(),
                                              lost.members(), cause, crew_.last_words_on(post));
      outcome_.leftovers = true;
      if (plan_.expendable(post) && inquest_.may_spare_workers()) {
        caution(message);
        return crew_.write_off(post);
      }
      // The scheduler will see whether the last checkpoint can do without it.
      if (!winding_down_) end_with({kExitFailure, message, true});
      return;
    }
    const Deployment guess = plan_.deploy(fleet_.hellos());
    const Cause failure{
        kExitFailure,
        fmt::format("cannot start {} on {}: {}\n  {}.", lost.members(), lost.host.label(), cause,
                    plan_.describe(guess, guess.first_port).front()),
        true};
    if (!may_leave_out()) return end_with(failure);
    outcome_.unreachable.push_back(post);
    inquest_.rule(failure);
  }

  bool may_leave_out() const { return config_.min_workers > 0 && plan_.restarts() > 0; }

  // ssh may reach a host on one network while the job's own is down.
  void note_absent_hosts() {
    std::set<std::size_t> posts;
    for (const MemberPlan& member : plan_.members()) {
      if (inquest_.missed(member.name())) posts.insert(member.post);
    }
    if (posts.size() < fleet_.size())
      outcome_.unreachable.insert(outcome_.unreachable.end(), posts.begin(), posts.end());
  }

  // Of a host alone, as before it shuts down.
  void note_interruption(std::size_t post, int signal) {
    if (winding_down_ || stopping_) return;
    const std::string cause = "its agent was " + describe_interruption(signal);
    if (plan_.expendable(post) && inquest_.may_spare_workers()) {
      note_loss(post, cause);
      return fleet_[post].hang_up();
    }
    inquest_.rule(
        {kExitFailure, fmt::format("{}: {}", plan_.posts()[post].host.label(), cause), true});
    wind_down();
  }

  // The scheduler takes a last checkpoint if it can, ends the job and exits.
  void wind_down() {
    if (stopping_ || std::exchange(winding_down_, true)) return;
    if (!scheduler_runs() || scheduler_->stopped()) return stop_all();
    scheduler_->stop_with_checkpoint();
    alarms_.after(Seconds(config_.checkpoints.stop_seconds) + kTimeToStop, [this] { stop_all(); });
  }

  void end_with(Cause cause) {
    if (!stopping_) inquest_.rule(std::move(cause));
    stop_all();
  }

  void stop_all() {
    if (std::exchange(stopping_, true)) return;
    if (scheduler_) {
      scheduler_->abort();
      // Members are dismissed before the last checkpoint is on the disk.
      const Seconds time_to_write(winding_down_ ? 0 : config_.checkpoints.stop_seconds);
      alarms_.after(time_to_write + kTimeToStop, [this] { scheduler_->kill(); });
    }
    fleet_.stop();
    alarms_.after(kTimeToStop + kTimeToReport, [this] { hang_up(); });
  }

  void hang_up() {
    for (std::size_t post = 0; post < fleet_.size(); ++post) {
      if (scheduler_ && fleet_[post].running() && !crew_.all_ended_on(post)) {
        caution(fmt::format("{} does not answer. Its members end by themselves within {:g} s.",
                            plan_.posts()[post].host.label(), config_.timeout));
        crew_.write_off(post);
        outcome_.leftovers = true;
      }
      fleet_[post].hang_up();
    }
  }

  // Members watch it too, but only between their joining and their leaving. One that is slow to
  // write is left to finish, since it holds the only copy of the model.
  void watch_scheduler(Seconds now) {
    const Seconds timeout(config_.timeout);
    if (stopping_ && scheduler_->frozen_for() > std::min(timeout, kTimeToStop)) {
      scheduler_->kill();
    } else if (scheduler_->frozen_for() > timeout) {
      end_with({kExitFailure,
                fmt::format("the scheduler at {} has been silent for {:g} s: it is frozen.",
                            scheduler_->endpoint().text(), timeout.count()),
                true});
    }
    if (fleet_.running()) members_seen_ = now;
    if (now - members_seen_ > timeout) {
      caution("still waiting for the scheduler to write to " + setting_.directory.string());
      members_seen_ = now;
    }
  }

  void caution(const std::string& text) const { setting_.console.print("warning: " + text); }
  bool scheduler_runs() const { return scheduler_ && scheduler_->running(); }

  const JobPlan& plan_;
  const LaunchConfig& config_;
  const AttemptSetting& setting_;
  Crew crew_;
  Inquest inquest_{config_.min_workers > 0};
  Alarms alarms_{setting_.loop};
  Fleet fleet_;
  std::optional<SchedulerProcess> scheduler_;
  std::string firewall_advice_;
  AttemptOutcome outcome_;
  Seconds ticked_{0};
  Seconds members_seen_{0};
  std::optional<Seconds> interrupted_;  // when we got our first signal
  bool winding_down_ = false;           // the scheduler has been asked for a last checkpoint
  bool stopping_ = false;
  bool succeeded_ = false;  // the scheduler has ended well
};

}  // namespace

AttemptOutcome run_attempt(const JobPlan& plan, const AttemptSetting& setting) {
  return Attempt(plan, setting).run();
}

}  // namespace paceline
