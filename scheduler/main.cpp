#include <optional>
#include <random>
#include <utility>

#include "common/base/error.h"
#include "common/net/endpoint.h"
#include "common/net/interfaces.h"
#include "common/program/command_line.h"
#include "common/program/console.h"
#include "common/program/program.h"
#include "common/run/run_directory.h"
#include "scheduler/daemon.h"

namespace paceline {
namespace {

// Debian and Ubuntu give a machine's own name the address 127.0.1.1.
void warn_of_hidden_loopback(const Endpoint& endpoint) {
  if (endpoint.host == "localhost" || is_loopback_address(endpoint.host) || !is_loopback(endpoint))
    return;
  warn(fmt::format(
      "'{}' means {} here, a loopback address that other hosts cannot reach. For a job on "
      "several hosts, pass --interface.",
      endpoint.host, resolve(endpoint).host));
}

int scheduler_main(int argc, char** argv) {
  const MemberConfig environment = MemberConfig::from_environment();
  Endpoint endpoint{environment.scheduler_host.empty() ? "127.0.0.1" : environment.scheduler_host,
                    environment.scheduler_port};
  JobConfig job{.workers = environment.workers, .servers = environment.servers};
  RecorderConfig recorder{.progress = Console::natural_status()};
  TelemetryConfig telemetry;
  CheckpointOptions checkpoints;
  std::string secret = environment.secret;
  std::string host;
  std::string interface;
  std::string mode;
  std::string out;
  std::optional<double> timeout;
  std::optional<double> start_timeout;
  double step_timeout = job.step_timeout.count();
  double rejoin_timeout = job.rejoin_timeout.count();
  std::optional<int> launcher_socket;
  std::optional<int> replicas;
  bool overwrite = false;
  bool no_auth = false;

  CommandLine flags("paceline-scheduler",
                    "Admits the members of a job, watches them, and writes the run directory.");
  flags.number("-n,--num-workers", job.workers, {1, kMaxWorkers}, "default: DMLC_NUM_WORKER");
  flags.number("-s,--num-servers", job.servers, {1, kMaxServers},
               "default: DMLC_NUM_SERVER, or one per worker");
  flags.text("--host", host, "address to listen on (DMLC_PS_ROOT_URI, or 127.0.0.1)");
  flags.text("--interface", interface, "or its name or subnet (DMLC_INTERFACE)");
  flags.number("--port", endpoint.port, {1, 65535},
               "port to listen on (DMLC_PS_ROOT_PORT, or 9091)");
  flags.choice("--mode", mode, {"sync", "async"}, "admit only workers in this mode");
  flags.path("--out", out, "the run directory (a new one under runs/)");
  flags.toggle("--overwrite", overwrite, "replace an earlier run in --out");
  flags.number("--timeout", timeout, {1, 1e6}, "seconds that a member may be silent (30)");
  flags.number("--start-timeout", start_timeout, {0.1, 1e6},
               "seconds that members have to join (--timeout if given, else 300)");
  flags.number("--step-timeout", step_timeout, {0, 1e9},
               "seconds that a worker may hold up the job (1800; 0: no limit)");
  flags.toggle("--print-placement", recorder.print_placement, "list each key's bytes by server");
  flags.secret(secret);
  flags.encryption(job.encrypted);
  flags.toggle("--no-auth", no_auth, "listen beyond loopback without a secret");
  flags.toggle("--trace", job.trace, "write a timeline of all members, which Perfetto opens");
  flags.number("--metrics-port", telemetry.metrics_port, {0, 65535},
               "serve Prometheus metrics at /metrics on this port (0: any free one)");
  flags.text("--metrics-host", telemetry.metrics_host, "the address for that (127.0.0.1)");
  flags.section("Recovery");
  add_checkpoint_flags(flags, checkpoints);
  flags.number("--min-workers", job.min_workers, {1, kMaxWorkers},
               "go on while this many workers are left, and let others join");
  flags.number("--rejoin-timeout", rejoin_timeout, {0, 1e6},
               "seconds to wait for more when too few are left");
  flags.number("--replicas", replicas, {0, 1},
               "backups of each shard, to go on without a lost server (0; with --min-workers, 1)");
  // For a job that the launcher has started again, perhaps without a host.
  flags.number("--restarts", job.restarts, {0, 1e9}, "");
  flags.number("--planned-workers", job.planned_workers, {1, kMaxWorkers}, "");
  // For workers that may be scripts, whose ends the launcher tells of.
  flags.toggle("--await-workers", job.awaits_workers, "");
  // The launcher has opened the port and claimed the directory, and draws the progress bar.
  flags.number("--launcher-socket", launcher_socket, {3, 1e6}, "");
  if (!flags.parse(argc, argv)) return 0;
  if (job.workers == 0) fail<UsageError>("give the number of workers, as -n or DMLC_NUM_WORKER");
  // Without a secret, encryption cannot tell a peer from somebody who poses as it.
  if (flags.given("--encrypt") && secret.empty()) fail<UsageError>("--encrypt needs --secret-file");
  if (job.min_workers > job.workers) {
    fail<UsageError>("--min-workers {} is more than the {} that the job starts with",
                     job.min_workers, job.workers);
  }
  if (!telemetry.metrics_host.empty() && !telemetry.metrics_port) {
    fail<UsageError>("--metrics-host needs --metrics-port");
  }
  if (flags.given("--rejoin-timeout") && job.min_workers == 0)
    fail<UsageError>("--rejoin-timeout needs --min-workers");
  if (!host.empty() && !interface.empty()) fail<UsageError>("give --host or --interface, not both");
  validate(checkpoints);

  recorder.telemetry = make_telemetry(telemetry);
  job.rejoin_timeout = Seconds(rejoin_timeout);
  job.step_timeout = Seconds(step_timeout);
  if (job.servers == 0) job.servers = std::min(job.workers, kMaxServers);
  if (replicas == 1 && job.servers == 1)
    fail<UsageError>("--replicas 1 needs a second server for the backup. Give -s 2 or more.");
  job.backups = replicas.value_or(job.min_workers > 0 ? 1 : 0) > 0 && job.servers > 1;
  if (!mode.empty()) job.mode = mode == "sync" ? wire::SYNC : wire::ASYNC;
  if (timeout) job.timeout = job.start_timeout = Seconds(*timeout);
  if (start_timeout) job.start_timeout = Seconds(*start_timeout);
  std::random_device random;
  job.id = (std::uint64_t{random()} << 32) | random() | 1U;

  if (launcher_socket) {
    recorder.directory = out;
    recorder.progress = Console::Status::kRelayed;
    FileDescriptor listener(*launcher_socket);
    job.address = bound_endpoint(listener).text();
    print_to_log("Listening on " + job.address);
    run_scheduler(std::move(listener), secret, job, recorder, checkpoints);
    return 0;
  }
  if (interface.empty() && environment.scheduler_host.empty()) {
    interface = environment_variable("DMLC_INTERFACE");
  }
  if (!host.empty()) {
    endpoint.host = host;
  } else if (!interface.empty()) {
    endpoint.host = address_of(local_interfaces(), interface, "this host");
  }
  require_consent_to_listen(endpoint, no_auth || !secret.empty());
  FileDescriptor listener = listen_on(endpoint);
  job.address = bound_endpoint(listener).text();
  job.keeps_ranks_open = true;
  warn_of_hidden_loopback(endpoint);
  const RunClaim claim(out, overwrite, checkpoints.resume);
  recorder.directory = claim.path();
  inform("Waiting for members on " + job.address);
  run_scheduler(std::move(listener), secret, job, recorder, checkpoints);
  return 0;
}

}  // namespace
}  // namespace paceline

int main(int argc, char** argv) {
  return paceline::run_program([&] { return paceline::scheduler_main(argc, argv); });
}
