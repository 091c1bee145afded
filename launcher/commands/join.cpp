#include "launcher/commands/join.h"

#include <csignal>
#include <thread>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/program/program.h"
#include "common/run/run_directory.h"
#include "launcher/agent/agent.h"
#include "launcher/commands/dry_run.h"
#include "launcher/process/timers.h"
#include "launcher/remote/launchers.h"
#include "launcher/supervise/agents.h"
#include "launcher/supervise/attempt.h"
#include "launcher/supervise/members.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// For the job's launcher to learn of a failure that our workers have seen first.
constexpr Seconds kTimeToNotice{2};

// The added workers, from start to end. None of them depends on another.
class Reinforcement {
 public:
  Reinforcement(const JobPlan& plan, const fs::path& logs)
      : plan_(plan),
        crew_(plan, logs, console_),
        fleet_(
            loop_, plan, console_,
            {[this](std::size_t post, const wire::FromAgent& news) { hear(post, news); },
             [this](std::size_t post, const std::string& line) { crew_.host_printed(post, line); },
             [this](std::size_t post, const std::string& cause) { note_loss(post, cause); }}) {}

  Cause run() {
    loop_.run([this](int signal) { on_signal(signal); },
              [this] {
                if (!leaving_ && !started_ && fleet_.open()) start();
                fleet_.tick();
                alarms_.ring();
                crew_.show_stale_tracebacks();
                return fleet_.running();
              });
    return cause_;
  }

 private:
  void on_signal(int signal) {
    if (signal == SIGCHLD) return fleet_.reap();
    // Suspended workers would hold up the job until it gave them up.
    if (signal == SIGTSTP)
      return console_.print(
          "warning: only the job's own launcher suspends it. Ctrl-C takes these workers away.");
    cause_ = interruption_by(signal);
    leave();
  }

  void start() {
    started_ = true;
    const Deployment deployment = plan_.deploy(fleet_.hellos());
    const std::uint16_t port = plan_.config().joined_scheduler.port;
    for (const std::string& line : plan_.describe(deployment, port)) console_.print(line);
    for (const std::string& warning : deployment.warnings) console_.print("warning: " + warning);
    for (std::size_t post = 0; post < fleet_.size(); ++post)
      fleet_[post].assign(plan_.assignment(post, deployment, port));
  }

  void hear(std::size_t post, const wire::FromAgent& news) {
    if (news.has_warning()) {
      console_.print(
          fmt::format("warning: {}: {}", plan_.posts()[post].host.label(), news.warning()));
    } else if (news.has_failure() || news.has_interrupted()) {
      note_loss(post, news.has_failure()
                          ? news.failure()
                          : "its agent was " +
                                describe_interruption(static_cast<int>(news.interrupted())));
      fleet_[post].hang_up();
    } else if (const std::optional<std::size_t> member = crew_.subject_of(post, news); !member) {
      return;
    } else if (news.has_output()) {
      crew_.printed(*member, news.output().errors(), news.output().text());
    } else if (news.has_frozen()) {
      fleet_[post].kill(*member);
      crew_.dismiss(*member);
      note({kExitFailure, crew_.describe_frozen(*member), true});
    } else {
      if (const auto casualty = crew_.ended(*member, exit_in(news), leaving_))
        note(find_cause(std::vector{*casualty}));
      if (crew_.workers_ended()) leave();
    }
  }

  void note_loss(std::size_t post, const std::string& cause) {
    if (leaving_ || crew_.all_ended_on(post)) return;
    const Post& lost = plan_.posts()[post];
    note({kExitFailure,
          fmt::format("{} {} on {}: {}", started_ ? "lost" : "cannot start",
                      format_count(lost.workers.size(), "new worker"), lost.host.label(), cause)});
    crew_.write_off(post);
    if (!started_ || crew_.workers_ended()) leave();
  }

  // The last failure is the result, and any other is a warning.
  void note(Cause cause) {
    cause_ = std::move(cause);
    alarms_.after(kTimeToNotice, [this, message = cause_.message] {
      if (!leaving_ && std::exchange(warned_, message) != message)
        console_.print("warning: " + message);
    });
  }

  // A worker that is asked to stop would stop the job, so they are killed.
  void leave() {
    if (std::exchange(leaving_, true)) return;
    for (std::size_t member = 0; member < plan_.members().size(); ++member)
      fleet_[plan_.members()[member].post].kill(member);
    fleet_.stop();
    alarms_.after(kTimeToStop + kTimeToReport, [this] {
      for (std::size_t post = 0; post < fleet_.size(); ++post) fleet_[post].hang_up();
    });
  }

  const JobPlan& plan_;
  Console console_{Console::Status::kHidden};
  EventLoop loop_{attempt_signals()};
  Alarms alarms_{loop_};
  Crew crew_;
  Fleet fleet_;
  Cause cause_;
  std::string warned_;
  bool started_ = false;
  bool leaving_ = false;
};

// What the user has given counts, and the rest is as in the job.
LaunchConfig complete(LaunchConfig config, const wire::Invitation& job) {
  config.joined_scheduler = {job.scheduler_host(),
                             static_cast<std::uint16_t>(job.scheduler_port())};
  config.secret = job.secret();
  config.secret_file = job.secret_file();
  config.out = config.join;
  config.timeout = job.timeout_seconds();
  if (config.start_timeout == 0) config.start_timeout = job.start_timeout_seconds();
  for (const auto& variable : job.variables())
    config.worker_variables.emplace(variable.name(), variable.value());
  if (config.command.empty()) {
    config.command.assign(job.command().begin(), job.command().end());
    if (::chdir(job.directory().c_str()) != 0)
      fail_errno("cannot enter {}, where the job was started", job.directory());
  }
  if (config.launcher == Launcher::kSsh) {
    if (config.ssh_command.empty())
      config.ssh_command.assign(job.ssh_command().begin(), job.ssh_command().end());
    if (config.sync_directory.empty()) config.sync_directory = job.sync_directory();
  }
  return config;
}

fs::path make_log_folder(const fs::path& run_directory) {
  for (int number = 1;; ++number) {
    fs::path folder = run_directory / kLogFolder / fmt::format("join-{}", number);
    if (fs::create_directories(folder)) return folder;
  }
}

}  // namespace

int join_job(LaunchConfig config) {
  const HostList hosts = find_hosts(config);
  config.join = fs::absolute(config.join);
  std::optional<wire::Invitation> job = ask_for_invitation(config.join);
  if (!job) {
    fail(
        "no launcher on this machine is running a job in {}.\n  Use --join where the job was "
        "launched, with -H for other hosts.",
        config.join);
  }
  for (;;) {
    const JobPlan plan(complete(config, *job), hosts);
    if (config.dry_run) {
      write_fully(STDOUT_FILENO, describe_dry_run(plan));
      return 0;
    }
    const Cause cause = Reinforcement(plan, make_log_folder(config.join)).run();
    if (cause.status == 0) return 0;
    const std::uint32_t restarts = job->restarts();
    if (cause.transient && job->may_restart()) {
      std::this_thread::sleep_for(kTimeToNotice);
      job = ask_for_invitation(config.join);
    }
    if (!job || job->restarts() == restarts) {
      print_error(cause.message);
      return cause.status;
    }
    warn(cause.message + "\n  The job has been restarted, so these workers join it again.");
  }
}

}  // namespace paceline
