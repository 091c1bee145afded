#include "launcher/doctor/doctor.h"

#include <algorithm>
#include <map>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/program/command_line.h"
#include "common/program/program.h"
#include "launcher/agent/hello.h"
#include "launcher/doctor/doctor_config.h"
#include "launcher/doctor/doctor_report.h"
#include "launcher/doctor/link_check.h"
#include "launcher/hosts/gpu_shares.h"
#include "launcher/remote/launchers.h"

namespace paceline {
namespace {

// One post for each host, in their order, whatever their GPUs.
JobPlan plan_visits(LaunchConfig config, const std::vector<Host>& hosts) {
  HostList list;
  for (Host host : hosts) {
    host.slots = 0;
    list.add(host);
  }
  config.workers = static_cast<int>(hosts.size());
  config.servers = 0;
  config.command = {"paceline"};
  config.secret.clear();
  return {config, list};
}

class Doctor {
 public:
  Doctor(const DoctorConfig& config, Console& console)
      : config_(config),
        list_(find_hosts(config.job)),
        plan_(plan_visits(config.job, list_.hosts)),
        console_(console),
        expedition_(plan_, console),
        hellos_(expedition_.hellos()) {
    for (const Host& host : list_.hosts) checkup_.hosts.push_back({host.label()});
    common_.set_token(plan_.config().secret);
    common_.set_seconds(config.seconds);
    common_.set_timeout_seconds(std::min(config.job.timeout, 5.0));
  }

  Checkup run() {
    for (std::size_t post = 0; post < hellos_.size(); ++post) {
      if (hellos_[post] && note_problem(checkup_.hosts[post], [&] { admit(post); }))
        fit_.push_back(post);
    }
    check_gpus();
    if (!fit_.empty()) {
      note_problem(checkup_.job, [this] {
        const std::vector<Station> stations = survey();
        console_.print("Measuring links");
        survey_links(stations, common_, expedition_, timeout());
        time_decoders();
      });
    }
    for (std::size_t post = 0; post < hellos_.size(); ++post) note_state(post);
    compare_hosts(checkup_.hosts);
    return checkup_;
  }

 private:
  // Returns whether there was none.
  static bool note_problem(HostCheckup& host, const std::function<void()>& check) {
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

  void admit(std::size_t post) {
    const wire::Hello& hello = *hellos_[post];
    require_our_build(hello, "it");
    checkup_.hosts[post].gpus = gpus_of(hello);
    if (!config_.job.interface.empty())
      address_of(interfaces_of(hello), config_.job.interface, "it");
  }

  // As the launcher would, but for each machine apart, so that one does not hide another.
  void check_gpus() {
    const LaunchConfig& job = config_.job;
    int needed = 0;
    for (const std::string& number : split_list(config_.value_of("--gpus")))
      needed =
          std::max(needed, 1 + static_cast<int>(parse_number("--gpus", number, true, {0, 4095})));
    const int workers = job.workers > 0 ? job.workers : static_cast<int>(list_.entries.size());
    std::vector<GpuHost> hosts;
    for (const Post& post : place(list_, workers, job.servers)) {
      const auto index =
          static_cast<std::size_t>(std::ranges::find(list_.hosts, post.host) - list_.hosts.begin());
      HostCheckup& host = checkup_.hosts[index];
      if (!host.gpus) continue;
      hosts.push_back({post, hellos_[index]->loopback(), host.gpus});
      if (job.launcher == Launcher::kSlurm && post.host.slots == 0)
        hosts.back().post.host.slots = *host.gpus;
      if (post.workers.empty() || *host.gpus >= needed) continue;
      host.problems.push_back(
          fmt::format("--gpus {} needs {}, and it has {}.\n  Check its driver with nvidia-smi, and "
                      "CUDA_VISIBLE_DEVICES.",
                      config_.value_of("--gpus"), format_count(needed, "GPU"), *host.gpus));
    }
    while (!note_problem(checkup_.job, [&] {
      checkup_.job.warnings = choose_gpu_shares(hosts, job.command).warnings;
    })) {
      // The first with a fault has been named. Its workers are no longer in question.
      for (std::size_t count = 1; count <= hosts.size(); ++count) {
        if (count < hosts.size() && suits(hosts, count)) continue;
        hosts[count - 1].post.workers.clear();
        break;
      }
    }
  }

  // Whether the first `count` hosts have GPUs for their workers.
  bool suits(std::vector<GpuHost> hosts, std::size_t count) const {
    for (std::size_t later = count; later < hosts.size(); ++later)
      hosts[later].post.workers.clear();
    HostCheckup ignored;
    return note_problem(ignored, [&] { choose_gpu_shares(hosts, config_.job.command); });
  }

  // Opens the ports that the job would: the scheduler's here, which is the first station, and then
  // each host's.
  std::vector<Station> survey() {
    std::vector<Host> hosts;
    Hellos hellos;
    for (const std::size_t post : fit_) {
      hosts.push_back(list_.hosts[post]);
      hellos.push_back(hellos_[post]);
    }
    const Deployment deployment = plan_visits(config_.job, hosts).deploy(hellos);
    const int listed = static_cast<int>(list_.entries.size());
    const int ports = std::max((config_.job.servers + listed - 1) / listed, 1);
    const int first = deployment.first_port;
    const int last = first == 0 ? 0 : std::min(deployment.last_port + ports - 1, int{UINT16_MAX});
    if (first != 0)
      checkup_.notes.push_back(
          fmt::format("A job listens on ports {}-{}, with its scheduler on {}.", first, last,
                      deployment.addresses.scheduler));

    wire::Probe probe = common_;
    wire::Probe::Survey& task = *probe.mutable_survey();
    task.set_address(deployment.addresses.scheduler);
    task.set_first_port(first);
    task.set_last_port(config_.job.port != 0 ? first : last);
    task.set_ports(1);
    std::vector<Station> stations{station_of(
        Expedition::kHere, expedition_.run({{Expedition::kHere, probe}}, timeout()).front())};

    task.set_scheduler(deployment.addresses.scheduler);
    task.set_first_port(first == 0 ? 0 : first + 1);
    task.set_last_port(last);
    task.set_ports(ports);
    if (!config_.job.command.empty()) task.set_program(config_.job.command.front());
    if (const std::string file = config_.value_of("--init-from"); !file.empty())
      task.add_files(file);
    std::vector<Expedition::Errand> errands;
    for (std::size_t index = 0; index < fit_.size(); ++index) {
      task.set_address(deployment.addresses.hosts[index]);
      errands.push_back({fit_[index], probe});
    }
    const std::vector<wire::Finding> findings = expedition_.run(errands, timeout());
    for (std::size_t index = 0; index < fit_.size(); ++index) {
      stations.push_back(station_of(fit_[index], findings[index]));
      if (!findings[index].machine().empty())
        sharers_[findings[index].machine()].push_back(fit_[index]);
    }
    return stations;
  }

  Station station_of(std::size_t post, const wire::Finding& finding) {
    const bool here = post == Expedition::kHere;
    HostCheckup& host = here ? checkup_.job : checkup_.hosts[post];
    for (const std::string& problem : finding.problems())
      host.problems.push_back((here ? "the scheduler " : "") + problem);
    if (!finding.listening().empty()) host.address = finding.listening(0).host();
    if (!finding.machine().empty()) {
      host.cores = static_cast<int>(finding.cores());
      host.memory = finding.memory_bytes();
    }
    return {post,
            &host,
            here ? loopback_identity() : hellos_[post]->loopback(),
            {finding.listening().begin(), finding.listening().end()}};
  }

  // Hosts that share a machine take turns.
  void time_decoders() {
    if (config_.value_of("--data-train").empty()) {
      checkup_.notes.emplace_back(
          "Data was not checked: give --data-train, or paceline-worker and its flags.");
      return;
    }
    console_.print("Opening the data and decoding it");
    wire::Probe probe = common_;
    probe.set_seconds(2 * config_.seconds);
    for (const std::string& word : config_.job.command) probe.mutable_decode()->add_command(word);
    for (std::size_t turn = 0;; ++turn) {
      std::vector<Expedition::Errand> errands;
      for (const auto& [machine, posts] : sharers_) {
        if (turn < posts.size()) errands.push_back({posts[turn], probe});
      }
      if (errands.empty()) return;
      // Opening a large set takes a while, which a job does not count against any timeout.
      const std::vector<wire::Finding> findings = expedition_.run(errands, 10 * timeout());
      for (std::size_t index = 0; index < errands.size(); ++index) {
        HostCheckup& host = checkup_.hosts[errands[index].post];
        const wire::Finding& finding = findings[index];
        host.problems.insert(host.problems.end(), finding.problems().begin(),
                             finding.problems().end());
        if (finding.images_per_second() > 0) host.decodes = finding.images_per_second();
        host.data = finding.data();
      }
    }
  }

  void note_state(std::size_t post) {
    HostCheckup& host = checkup_.hosts[post];
    if (!expedition_.warning(post).empty()) host.warnings.push_back(expedition_.warning(post));
    const std::string& loss = expedition_.loss(post);
    if (loss.empty()) return;
    const bool needs_advice = !hellos_[post] && config_.job.launcher == Launcher::kSsh;
    host.problems.push_back(fmt::format(
        "{}: {}{}", hellos_[post] ? "lost it" : "cannot start there", loss,
        needs_advice ? "\n  ssh must log in without a prompt: try it with -o BatchMode=yes." : ""));
  }

  const DoctorConfig& config_;
  HostList list_;
  JobPlan plan_;
  Console& console_;
  Expedition expedition_;
  Hellos hellos_;
  wire::Probe common_;
  std::vector<std::size_t> fit_;                             // posts that can run probes
  std::map<std::string, std::vector<std::size_t>> sharers_;  // those, by machine
  Checkup checkup_;
};

}  // namespace

int doctor_command(const std::vector<std::string>& arguments) {
  const std::optional<DoctorConfig> config = parse_doctor_flags(arguments);
  if (!config) return 0;
  Checkup checkup;
  {
    Console console(Console::Status::kHidden);
    console.print("Reaching the hosts");
    checkup = Doctor(*config, console).run();
  }
  write_fully(STDOUT_FILENO, config->as_json ? to_json(checkup) : to_page(checkup));
  return checkup.count_problems() == 0 ? 0 : kExitFailure;
}

}  // namespace paceline
