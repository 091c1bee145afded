#include "launcher/plan/launch_flags.h"

#include <wordexp.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <memory>

#include "common/base/error.h"
#include "common/program/member_config.h"
#include "common/program/program.h"
#include "common/program/secret.h"
#include "common/program/secret_socket.h"
#include "common/tensor/codec.h"
#include "launcher/plan/foreign_flags.h"
#include "launcher/plan/torch_variables.h"
#include "launcher/remote/launchers.h"

namespace paceline {
namespace {

constexpr double kLocalStopSeconds = 600;

// NAME takes this process's value. MXNet documents a colon in place of the equals sign.
void read_variables(const std::string& flag, const std::vector<std::string>& given,
                    Variables& variables) {
  constexpr std::array kOurs{"DMLC_ROLE",        "DMLC_NUM_WORKER",     "DMLC_NUM_SERVER",
                             "DMLC_PS_ROOT_URI", "DMLC_PS_ROOT_PORT",   "DMLC_NODE_HOST",
                             "DMLC_TASK_ID",     "PACELINE_RANK",       kHostVariable,
                             kSecretVariable,    kSecretSocketVariable, kMarkErrorsVariable,
                             kProcessVariable};
  for (const std::string& entry : given) {
    const std::size_t sign = entry.find_first_of("=:");
    const std::string name = entry.substr(0, sign);
    const auto plain = [](unsigned char letter) {
      return std::isalnum(letter) != 0 || letter == '_';
    };
    if (name.empty() || !std::ranges::all_of(name, plain)) {
      fail<UsageError>("{} takes NAME or NAME=value, not '{}'", flag, entry);
    }
    if (std::ranges::find(kOurs, name) != kOurs.end() || is_rank_variable(name))
      fail<UsageError>("the launcher sets {} itself", name);
    const char* value = sign == std::string::npos ? std::getenv(name.c_str()) : &entry[sign + 1];
    if (value == nullptr)
      fail<UsageError>("{0} {1}: that variable is not set here. Set it, or write {1}=value.", flag,
                       name);
    variables[name] = value;
  }
}

std::vector<std::string> split_command(const std::string& text) {
  wordexp_t split{};
  if (::wordexp(text.c_str(), &split, WRDE_NOCMD) != 0) {
    fail<UsageError>(
        "--ssh-command takes a program and its options, with quotes around any of |&;<>(){{}}; not "
        "'{}'",
        text);
  }
  const std::unique_ptr<wordexp_t, void (*)(wordexp_t*)> owner(&split, ::wordfree);
  if (split.we_wordc == 0) fail<UsageError>("--ssh-command names no program");
  return {split.we_wordv, split.we_wordv + split.we_wordc};
}

// The job that is joined has settled the rest.
void check_join(const LaunchConfig& config, const CommandLine& flags) {
  const std::initializer_list<std::pair<const char*, bool>> given{
      {"-s", config.servers != 0},
      {"--out", !config.out.empty() || config.overwrite},
      {"--port", config.port != 0},
      {"--encrypt", flags.given("--encrypt")},
      {"--no-encrypt", !config.encrypt},
      {"--secret-file", flags.given("--secret-file")},
      {"--timeout", flags.given("--timeout")},
      {"--step-timeout", config.step_timeout.has_value()},
      {"--env-server", flags.given("--env-server")},
      {"--print-placement", config.print_placement},
      {"--resume or a checkpoint option", config.checkpoints != CheckpointOptions()},
      {"--max-restarts", config.max_restarts != 0},
      {"--min-workers", config.min_workers != 0},
      {"--replicas", config.replicas.has_value()},
      {"--trace", config.trace},
      {"--observe", config.observe},
      {"--wire-dtype", !config.wire_dtype.empty()},
      {"--local-steps", config.local_steps != 0},
      {"--metrics-port", config.metrics_port.has_value()}};
  for (const auto& [flag, is_given] : given) {
    if (is_given) fail<UsageError>("--join only adds workers to a job, and takes no {}", flag);
  }
}

void check(const LaunchConfig& config, const CommandLine& flags) {
  if (config.uses_ssh() && config.host_file.empty())
    fail<UsageError>("--launcher ssh needs a host file: -H FILE");
  if (config.is_local() && !config.host_file.empty())
    fail<UsageError>("--launcher local runs on this machine, and takes no -H");
  if (!config.uses_ssh() && !(config.ssh_command.empty() && config.sync_directory.empty())) {
    fail<UsageError>("--ssh-command and --sync-dst-dir are for ssh, with a host file");
  }
  if (!config.sync_directory.empty() &&
      std::filesystem::path(config.sync_directory).is_relative()) {
    fail<UsageError>("--sync-dst-dir takes an absolute path, not '{}'", config.sync_directory);
  }
  if (config.joins()) check_join(config, flags);
  if (config.observe && config.runs_trainer())
    fail<UsageError>("--observe is for scripts: paceline-worker has no other way to exchange");
  if (config.observe && config.local_steps > 0) {
    fail<UsageError>(
        "--local-steps needs Paceline to exchange the weights, and --observe leaves that to the "
        "script. Drop one.");
  }
  validate(config.checkpoints);
  if (config.rejoin_timeout && config.min_workers == 0)
    fail<UsageError>("--rejoin-timeout needs --min-workers");
  if (config.workers > 0 && config.min_workers > config.workers) {
    fail<UsageError>("--min-workers {} is more than the {} of -n", config.min_workers,
                     config.workers);
  }
  if (config.checkpoints.resume == kResumeAuto && config.out.empty())
    fail<UsageError>("--resume auto needs --out, the run directory to start or continue");
  if (!config.metrics_host.empty() && !config.metrics_port)
    fail<UsageError>("--metrics-host needs --metrics-port");
}

}  // namespace

std::optional<LaunchConfig> parse_job_flags(CommandLine& flags,
                                            const std::vector<std::string>& arguments,
                                            Placement placement) {
  const bool places = placement == Placement::kByFlags;
  LaunchConfig config{.interface = environment_variable("DMLC_INTERFACE"),
                      .secret_file = environment_variable(kSecretFileVariable)};
  std::string launcher;
  std::string ssh_command;
  std::vector<std::string> for_all;
  std::vector<std::string> for_workers;
  std::vector<std::string> for_servers;
  if (places) flags.number("-n,--num-workers", config.workers, {1, kMaxWorkers}, "required");
  flags.number("-s,--num-servers", config.servers, {1, kMaxServers},
               "default: one per host in use, or without hosts, per worker");
  flags.each("--env", for_all, "NAME=value, or NAME for its value here; may be repeated");
  flags.each("--env-worker", for_workers, "the same, for workers only");
  flags.each("--env-server", for_servers, "the same, for servers only");
  flags.path("--out", config.out, "the run directory (a new one under runs/)");
  flags.toggle("--overwrite", config.overwrite, "replace an earlier run in --out");
  flags.number("--timeout", config.timeout, {1, 1e6}, "seconds that a member may be silent (30)");
  flags.number("--start-timeout", config.start_timeout, {0.1, 1e6},
               "seconds that members have to join (--timeout; for a script, no limit)");
  flags.number("--step-timeout", config.step_timeout, {0, 1e9},
               "seconds that a worker may hold up the job (1800; 0: no limit)");
  flags.choice("--wire-dtype", config.wire_dtype, wire_type_names(),
               "how values travel, unless the command chooses (float32); int: with local steps");
  flags.number("--local-steps", config.local_steps, {1, kMostLocalSteps},
               "for slow links: workers exchange each weight only once in so many steps");
  flags.toggle("--observe", config.observe,
               "only measure a DDP script, and leave the gradients to its own back end");
  flags.toggle("--print-placement", config.print_placement, "list each key's bytes by server");
  flags.toggle("--dry-run", config.dry_run, "print the placement and commands, and start nothing");
  flags.toggle("--trace", config.trace, "write a timeline of all members to trace.json");
  flags.number("--metrics-port", config.metrics_port, {0, 65535},
               "serve Prometheus metrics on this port (0: any free one)");
  flags.text("--metrics-host", config.metrics_host, "the address for that (127.0.0.1)");

  flags.section("Recovery");
  add_checkpoint_flags(flags, config.checkpoints);
  flags.number("--max-restarts", config.max_restarts, {0, 1e9},
               "times to bring the job back from its last checkpoint when a member dies (0)");
  flags.number("--min-workers", config.min_workers, {1, kMaxWorkers},
               "go on without lost workers while this many are left, and admit new ones");
  flags.number("--rejoin-timeout", config.rejoin_timeout, {0, 1e6},
               "seconds to wait when fewer are left (60; 0 if a restart has a spare host)");
  flags.number("--replicas", config.replicas, {0, 1},
               "backups of each shard, to go on without a lost server (0; with --min-workers, 1)");
  if (places) {
    flags.path("--join", config.join,
               "add -n workers (1) to the job in this run directory; COMMAND defaults to its own");
  }

  flags.section("Hosts");
  if (places) {
    flags.path("-H,--hostfile", config.host_file, "lines of [user@]host[:port] [slots=GPUS]");
    flags.choice("--launcher", launcher, launcher_names(), "how to reach them");
    flags.path("--ssh-command", ssh_command, "in place of ssh, with any options");
    flags.path("--sync-dst-dir", config.sync_directory, "copy this directory there, and run in it");
  }
  flags.text("--interface", config.interface, "such as ib0 or 10.0.0.0/24 (DMLC_INTERFACE)");
  flags.number("--port", config.port, {1, 65535}, "the scheduler's; the servers' follow it");
  flags.encryption(config.encrypt);
  flags.path("--secret-file", config.secret_file,
             "in place of a new secret (PACELINE_SECRET_FILE)");
  if (places) refuse_foreign_placement_flags(flags);
  refuse_foreign_job_flags(flags);
  flags.command(config.command);
  if (!flags.parse(arguments)) return std::nullopt;

  read_variables("--env", for_all, config.worker_variables);
  config.server_variables = config.worker_variables;
  read_variables("--env-worker", for_workers, config.worker_variables);
  if (config.observe) config.worker_variables["PACELINE_OBSERVE"] = "1";
  if (!config.encrypt) config.worker_variables["PACELINE_NO_ENCRYPT"] = "1";
  if (!config.wire_dtype.empty())
    config.worker_variables["PACELINE_WIRE_DTYPE"] = config.wire_dtype;
  if (config.local_steps > 0)
    config.worker_variables[kLocalStepsVariable] = std::to_string(config.local_steps);
  read_variables("--env-server", for_servers, config.server_variables);
  if (!ssh_command.empty()) config.ssh_command = split_command(ssh_command);
  if (launcher.empty()) launcher = config.host_file.empty() ? "local" : "ssh";
  config.launcher = launcher;
  if (config.joins() && config.workers == 0) config.workers = 1;
  check(config, flags);
  // Their checkpoints are large, and cross a slow link.
  if (config.takes_local_steps() && !flags.given("--stop-timeout"))
    config.checkpoints.stop_seconds = kLocalStopSeconds;
  config.secret =
      config.secret_file.empty() ? read_secret_variable() : read_secret_file(config.secret_file);
  return config;
}

std::optional<LaunchConfig> parse_launch_flags(const std::vector<std::string>& arguments) {
  CommandLine flags("paceline launch",
                    "paceline launch [OPTIONS] COMMAND...\nStarts a scheduler on this machine, "
                    "servers, and COMMAND once for each worker.");
  std::optional<LaunchConfig> config = parse_job_flags(flags, arguments);
  if (config && config->workers == 0)
    fail<UsageError>("give the number of workers, as in: launch -n 2 COMMAND");
  if (config && config->command.empty() && !config->joins()) {
    fail<UsageError>(
        "give the command that each worker runs, such as paceline-worker and its flags");
  }
  return config;
}

}  // namespace paceline
