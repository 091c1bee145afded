#include "launcher/doctor/doctor.h"

#include <algorithm>
#include <map>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/program/command_line.h"
#include "common/program/console.h"
#include "common/program/program.h"
#include "launcher/doctor/doctor_report.h"
#include "launcher/doctor/link_check.h"
#include "launcher/plan/launch_flags.h"
#include "launcher/remote/launchers.h"

namespace paceline {
namespace {

struct DoctorConfig {
  LaunchConfig job;    // its workers and command may be absent
  double seconds = 1;  // for each measurement
  bool as_json = false;

  // The last value that the command gives `flag`, or "". Only paceline-worker's flags are known.
  std::string value_of(const std::string& flag) const {
    if (job.command.empty() ||
        std::filesystem::path(job.command[0]).filename() != "paceline-worker")
      return "";
    std::string value;
    for (std::size_t at = 1; at < job.command.size(); ++at) {
      const std::string& word = job.command[at];
      if (word == flag && at + 1 < job.command.size()) value = job.command[at + 1];
      if (word.starts_with(flag + "=")) value = word.substr(flag.size() + 1);
    }
    return value;
  }
};

// Takes all that `paceline launch` does. Returns nothing if it printed the help. Throws UsageError.
std::optional<DoctorConfig> parse_doctor_flags(const std::vector<std::string>& arguments) {
  DoctorConfig config;
  std::string training;
  std::string validation;
  CommandLine flags(
      "paceline doctor",
      "paceline doctor [OPTIONS] [COMMAND...]\nChecks and measures the hosts before a "
      "job. Put doctor in place of launch in the job's command line, or give only -H.");
  flags.number("--seconds", config.seconds, {0.05, 600}, "for each measurement (1)");
  flags.toggle("--json", config.as_json, "print one JSON object");
  flags.path("--data-train", training, "short for the command paceline-worker --data-train ...");
  flags.path("--data-val", validation, "likewise");
  flags.section("As for launch");
  const std::optional<LaunchConfig> job = parse_job_flags(flags, arguments);
  if (!job) return std::nullopt;
  config.job = *job;
  if (job->joins() || job->dry_run)
    fail<UsageError>("--join and --dry-run are for paceline launch");
  if (!validation.empty() && training.empty()) fail<UsageError>("--data-val needs --data-train");
  if (training.empty()) return config;
  if (!job->command.empty()) fail<UsageError>("give --data-train to the command, after its name");
  config.job.command = {"paceline-worker", "--data-train=" + training};
  if (!validation.empty()) config.job.command.push_back("--data-val=" + validation);
  return config;
}

// A plan that uses every host, in their order, whatever their GPUs.
JobPlan plan_probes(LaunchConfig config, const std::vector<Host>& hosts) {
  HostList list;
  for (Host host : hosts) {
    host.slots = 0;
    list.add(host);
  }
  config.workers = static_cast<int>(hosts.size());
  config.servers = 0;
  config.command = {"paceline"};
  config.secret.clear();
  return plan_job(config, list);
}

class Doctor {
 public:
  Doctor(const DoctorConfig& config, Console& console)
      : config_(config),
        list_(find_hosts(config.job)),
        plan_(plan_probes(config.job, list_.hosts)),
        console_(console),
        runner_(plan_, console),
        hellos_(runner_.hellos()) {
    for (const Host& host : list_.hosts) report_.hosts.push_back({host.label()});
    common_.set_token(plan_.config.secret);
    common_.set_seconds(config.seconds);
    common_.set_timeout_seconds(std::min(config.job.timeout, 5.0));
  }

  DoctorReport run() {
    for (std::size_t index = 0; index < hellos_.size(); ++index) {
      if (hellos_[index] && note_problem(report_.hosts[index], [&] { check_hello(index); }))
        usable_.push_back(index);
    }
    check_gpus();
    if (!usable_.empty()) {
      note_problem(report_.job, [this] {
        const std::vector<ListeningHost> listening = inspect_hosts();
        console_.print("Measuring links");
        check_links(listening, common_, runner_, timeout());
        time_decoders();
      });
    }
    for (std::size_t index = 0; index < hellos_.size(); ++index) note_agent_state(index);
    compare_hosts(report_.hosts);
    return report_;
  }

 private:
  // Returns whether there was none.
  static bool note_problem(HostReport& host, const std::function<void()>& check) {
    try {
      check();
      return true;
    } catch (const Interrupted&) {
      throw;
    } catch (const Error& error) {
      host.problems.emplace_back(error.what());
      return false;
    }
  }

  Seconds timeout() const {
    return Seconds(config_.job.time_to_start() + 4 * config_.seconds + common_.timeout_seconds());
  }

  void check_hello(std::size_t index) {
    const wire::Hello& hello = *hellos_[index];
    require_our_build(hello, "it");
    report_.hosts[index].gpus = gpus_of(hello);
    if (!config_.job.interface.empty())
      address_of(interfaces_of(hello), config_.job.interface, "it");
  }

  // As the launcher would, but for every host, so that one does not hide another.
  void check_gpus() {
    const LaunchConfig& job = config_.job;
    int needed = 0;
    for (const std::string& number : split_list(config_.value_of("--gpus")))
      needed =
          std::max(needed, 1 + static_cast<int>(parse_number("--gpus", number, true, {0, 4095})));
    const int workers = job.workers > 0 ? job.workers : static_cast<int>(list_.entries.size());
    std::vector<GpuHost> hosts;
    for (const HostPlan& plan : place(list_, workers, job.servers)) {
      const auto index =
          static_cast<std::size_t>(std::ranges::find(list_.hosts, plan.host) - list_.hosts.begin());
      HostReport& host = report_.hosts[index];
      if (!host.gpus) continue;
      hosts.push_back(gpu_host_of(plan, hellos_[index], job));
      if (plan.workers.empty() || *host.gpus >= needed) continue;
      host.problems.push_back(
          fmt::format("--gpus {} needs {}, and it has {}.\n  Check its driver with nvidia-smi, and "
                      "CUDA_VISIBLE_DEVICES.",
                      config_.value_of("--gpus"), format_count(needed, "GPU"), *host.gpus));
    }
    const GpuChoice choice = choose_gpu_shares(hosts, job.command);
    report_.job.warnings = choice.warnings;
    for (const std::exception_ptr& error : choice.errors)
      note_problem(report_.job, [&] { std::rethrow_exception(error); });
  }

  // Opens the ports that the job would: the scheduler's here, which comes first, and then
  // each host's.
  std::vector<ListeningHost> inspect_hosts() {
    std::vector<Host> hosts;
    Hellos hellos;
    for (const std::size_t index : usable_) {
      hosts.push_back(list_.hosts[index]);
      hellos.push_back(hellos_[index]);
    }
    const Deployment deployment = deploy(plan_probes(config_.job, hosts), hellos);
    const int listed = static_cast<int>(list_.entries.size());
    const int ports = std::max((config_.job.servers + listed - 1) / listed, 1);
    const int first = deployment.first_port;
    const int last = first == 0 ? 0 : std::min(deployment.last_port + ports - 1, int{UINT16_MAX});
    if (first != 0)
      report_.notes.push_back(fmt::format("A job listens on ports {}-{}, with its scheduler on {}.",
                                          first, last, deployment.addresses.scheduler));

    wire::ProbeRequest request = common_;
    wire::ProbeRequest::Inspect& task = *request.mutable_inspect();
    task.set_address(deployment.addresses.scheduler);
    task.set_first_port(first);
    task.set_last_port(config_.job.port != 0 ? first : last);
    task.set_ports(1);
    std::vector<ListeningHost> listening{note_inspection(
        ProbeRunner::kHere, runner_.run({{ProbeRunner::kHere, request}}, timeout()).front())};

    task.set_scheduler(deployment.addresses.scheduler);
    task.set_first_port(first == 0 ? 0 : first + 1);
    task.set_last_port(last);
    task.set_ports(ports);
    if (!config_.job.command.empty()) task.set_program(config_.job.command.front());
    if (const std::string file = config_.value_of("--init-from"); !file.empty())
      task.add_files(file);
    std::vector<Probe> probes;
    for (std::size_t index = 0; index < usable_.size(); ++index) {
      task.set_address(deployment.addresses.hosts[index]);
      probes.push_back({usable_[index], request});
    }
    const std::vector<wire::ProbeResult> results = runner_.run(probes, timeout());
    for (std::size_t index = 0; index < usable_.size(); ++index) {
      listening.push_back(note_inspection(usable_[index], results[index]));
      if (!results[index].machine().empty())
        by_machine_[results[index].machine()].push_back(usable_[index]);
    }
    return listening;
  }

  ListeningHost note_inspection(std::size_t index, const wire::ProbeResult& result) {
    const bool here = index == ProbeRunner::kHere;
    HostReport& host = here ? report_.job : report_.hosts[index];
    for (const std::string& problem : result.problems())
      host.problems.push_back((here ? "the scheduler " : "") + problem);
    if (!result.listening().empty()) host.address = result.listening(0).host();
    if (!result.machine().empty()) {
      host.cores = static_cast<int>(result.cores());
      host.memory = result.memory_bytes();
    }
    return {index,
            &host,
            here ? loopback_identity() : hellos_[index]->loopback(),
            {result.listening().begin(), result.listening().end()}};
  }

  // Hosts that share a machine take turns.
  void time_decoders() {
    if (config_.value_of("--data-train").empty()) {
      report_.notes.emplace_back(
          "Data was not checked: give --data-train, or paceline-worker and its flags.");
      return;
    }
    console_.print("Opening the data and decoding it");
    wire::ProbeRequest request = common_;
    request.set_seconds(2 * config_.seconds);
    const std::vector<std::string>& command = config_.job.command;
    request.mutable_decode()->mutable_command()->Add(command.begin(), command.end());
    for (std::size_t turn = 0;; ++turn) {
      std::vector<Probe> probes;
      for (const auto& [machine, hosts] : by_machine_) {
        if (turn < hosts.size()) probes.push_back({hosts[turn], request});
      }
      if (probes.empty()) return;
      // Opening a large set takes a while, which a job does not count against any timeout.
      const std::vector<wire::ProbeResult> results = runner_.run(probes, 10 * timeout());
      for (std::size_t index = 0; index < probes.size(); ++index) {
        HostReport& host = report_.hosts[probes[index].host];
        const wire::ProbeResult& result = results[index];
        host.problems.insert(host.problems.end(), result.problems().begin(),
                             result.problems().end());
        if (result.images_per_second() > 0) host.decodes = result.images_per_second();
        host.data = result.data();
      }
    }
  }

  void note_agent_state(std::size_t index) {
    HostReport& host = report_.hosts[index];
    if (!runner_.warning(index).empty()) host.warnings.push_back(runner_.warning(index));
    const std::string& loss = runner_.loss(index);
    if (loss.empty()) return;
    const bool needs_advice = !hellos_[index] && config_.job.uses_ssh();
    host.problems.push_back(fmt::format(
        "{}: {}{}", hellos_[index] ? "lost it" : "cannot start there", loss,
        needs_advice ? "\n  ssh must log in without a prompt: try it with -o BatchMode=yes." : ""));
  }

  const DoctorConfig& config_;
  HostList list_;
  JobPlan plan_;
  Console& console_;
  ProbeRunner runner_;
  Hellos hellos_;
  wire::ProbeRequest common_;
  std::vector<std::size_t> usable_;                             // hosts that can run probes
  std::map<std::string, std::vector<std::size_t>> by_machine_;  // those, by machine
  DoctorReport report_;
};

}  // namespace

int doctor_command(const std::vector<std::string>& arguments) {
  const std::optional<DoctorConfig> config = parse_doctor_flags(arguments);
  if (!config) return 0;
  DoctorReport report;
  {
    Console console(Console::Status::kHidden);
    console.print("Reaching the hosts");
    report = Doctor(*config, console).run();
  }
  write_output(config->as_json ? to_json(report) : to_page(report));
  return report.count_problems() == 0 ? 0 : kExitFailure;
}

}  // namespace paceline
