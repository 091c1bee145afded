#include <csignal>
#include <thread>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/program/program.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"
#include "launcher/agent/agent.h"
#include "launcher/agent/agent_host.h"
#include "launcher/commands/commands.h"
#include "launcher/supervise/disk_wait.h"
#include "launcher/supervise/member_output.h"
#include "launcher/supervise/scheduler_process.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// For the scheduler to see by itself that a worker has gone, and to name it.
constexpr Seconds kTimeToSeeLoss{1};

// One server, and on worker 0's host the scheduler, for as long as the worker `parent` lives.
class Daemons {
 public:
  Daemons(const JobPlan& plan, const Deployment& deployment, const fs::path& directory,
          std::uint16_t scheduler_port, pid_t parent)
      : plan_(plan), parent_(parent) {
    if (!directory.empty()) {
      logs_.emplace(directory, plan.restarts == 0);
      const std::string heading = plan.restarts > 0 ? fmt::format("restart {}", plan.restarts) : "";
      scheduler_output_.emplace(MemberOutput::Style{.relays_status = true},
                                logs_->open(kSchedulerLog, heading), console_);
      scheduler_.emplace(loop_, plan, deployment, directory,
                         std::bind_front(&MemberOutput::add, &*scheduler_output_));
      scheduler_port = scheduler_->endpoint().port;
    }
    port_ = scheduler_port;
    const wire::Assignment assignment = assign_members(plan, deployment, 0, port_);
    server_.emplace(loop_, command_for(assignment.processes(0), assignment.search_path()),
                    std::bind_front(&MemberOutput::add, &server_output_));
  }

  std::uint16_t scheduler_port() const { return port_; }

  int run() {
    // Whoever signals every process reaches the daemons too, which know what to do.
    loop_.run([this](int /*signal*/) { reap(); },
              [this] {
                timers_.run_due();
                if (::getppid() != parent_) stop();
                return server_->running() || (scheduler_ && scheduler_->running());
              });
    if (!logs_) return status_;
    Interruptions interruptions;
    work_on_disk(loop_, console_, *logs_, interruptions, [this](const fs::path& directory) {
      if (!error_.empty() && !fs::exists(find_run_file(directory, kSummaryFile)))
        record_failure(directory, error_, plan_.config.workers, plan_.config.servers);
    });
    return status_;
  }

 private:
  void reap() {
    if (const std::optional<Exit> exit = server_->reap()) {
      // The workers say it when the job has failed elsewhere.
      if (exit->status != kExitJobStopped) report(server_output_, plan_.members[0].name(), *exit);
      if (exit->status != 0) stop();
      if (!scheduler_) status_ = exit->status;
    }
    const std::optional<Exit> exit = scheduler_ ? scheduler_->reap() : std::nullopt;
    if (!exit) return;
    status_ = exit->status;
    error_ = report(*scheduler_output_, "the scheduler", *exit);
    timers_.after(kTimeToStop, [this] { kill_server(); });
  }

  // Returns its error, or "".
  std::string report(MemberOutput& output, const std::string& name, const Exit& exit) {
    output.finish();
    if (exit.status == 0 || (&output == &server_output_ && server_killed_)) return "";
    std::string error = output.error().empty() ? name + " " + exit.describe() : output.error();
    console_.print("error: " + error);
    return error;
  }

  void stop() {
    if (std::exchange(stopping_, true)) return;
    timers_.after(kTimeToSeeLoss, [this] {
      if (!scheduler_) return kill_server();
      scheduler_->abort();
      // It may hold the only copy of a model or a checkpoint.
      timers_.after(Seconds(plan_.config.checkpoints.stop_seconds), [this] {
        if (!scheduler_output_->saving()) scheduler_->kill();
      });
    });
  }

  void kill_server() {
    server_killed_ = true;
    server_->signal(SIGKILL);
  }

  const JobPlan& plan_;
  std::optional<LogFolder> logs_;
  pid_t parent_;
  // The script draws its own progress.
  Console console_{Console::Status::kHidden};
  EventLoop loop_{{SIGINT, SIGTERM, SIGHUP, SIGUSR1, SIGCHLD}};
  Timers timers_{loop_};
  MemberOutput server_output_{
      {.label = fmt::format("[{}] ", plan_.members[0].name())}, {}, console_};
  std::optional<MemberOutput> scheduler_output_;
  std::optional<SchedulerProcess> scheduler_;
  std::optional<WatchedChild> server_;
  std::uint16_t port_ = 0;
  int status_ = 0;
  std::string error_;  // the scheduler's
  bool stopping_ = false;
  bool server_killed_ = false;
};

RunClaim claim_for(const JobPlan& plan) {
  const std::string& out = plan.config.out;
  if (plan.restarts == 0 || out.empty()) return {out, false};
  // The last attempt's daemons outlive their worker by a moment.
  const Time end = Clock::now() + kTimeToStop + Seconds(plan.config.checkpoints.stop_seconds);
  while (is_claimed(out) && Clock::now() < end)
    std::this_thread::sleep_for(std::chrono::milliseconds(50));
  return {out, true, kResumeAuto};
}

// The worker reads standard output to its end.
void answer_worker(const Json& answer) {
  write_fully(STDOUT_FILENO, to_line(answer));
  ::dup2(STDERR_FILENO, STDOUT_FILENO);
}

}  // namespace

int daemons_command(const std::vector<std::string>& arguments) {
  JobPlan plan;
  LaunchConfig& config = plan.config;
  Endpoint scheduler;
  int server_rank = 0;
  pid_t parent = 0;
  CommandLine flags("paceline daemons",
                    "Runs a host's server, and the scheduler, for a script that has no launcher.");
  flags.number("--parent", parent, {1, 1e9}, "the worker's process, with which they end");
  flags.number("--workers", config.workers, {1, kMaxWorkers}, "of the job");
  flags.number("--servers", config.servers, {1, kMaxServers}, "likewise");
  flags.number("--server-rank", server_rank, {0, kMaxServers - 1}, "server 0 has the scheduler");
  flags.text("--host", scheduler.host, "the scheduler's address");
  flags.number("--port", scheduler.port, {0, UINT16_MAX}, "the scheduler's, if it is elsewhere");
  flags.text("--out", config.out, "the run directory (a new one under runs/)");
  flags.number("--restarts", plan.restarts, {0, 1e9}, "so far");
  flags.encryption(config.encrypt);
  if (!flags.parse(arguments)) return 0;
  if (parent == 0) fail<UsageError>("this command is for paceline.kvstore.create");

  std::optional<RunClaim> claim;
  std::optional<Daemons> daemons;
  try {
    const MemberConfig member = MemberConfig::from_environment();
    config.secret = member.secret;
    config.start_timeout = member.start_timeout.count();
    plan.planned_workers = config.workers;
    plan.hosts = {{.host = {host_name()}, .servers = {server_rank}}};
    plan.members = {{.worker = false, .rank = server_rank}};
    const std::string interface = environment_variable("DMLC_INTERFACE");
    if (server_rank == 0 && !interface.empty())
      scheduler.host = address_of(local_interfaces(), interface, "worker 0's host");
    Deployment deployment{.addresses = {scheduler.host, {""}}};
    if (!is_loopback_address(scheduler.host)) {
      deployment.first_port = kDefaultSchedulerPort;
      deployment.last_port = kDefaultSchedulerPort + 1 + kSparePorts;
    }
    if (server_rank == 0) claim.emplace(claim_for(plan));
    const fs::path directory = claim ? claim->path() : "";
    daemons.emplace(plan, deployment, directory, scheduler.port, parent);
    answer_worker({{"host", scheduler.host},
                   {"port", daemons->scheduler_port()},
                   {"directory", directory.string()}});
  } catch (const std::exception& error) {
    answer_worker({{"error", explain(error)}});
    return kExitFailure;
  }
  return daemons->run();
}

}  // namespace paceline
