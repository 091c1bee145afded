#include <memory>
#include <optional>
#include <vector>

#include "common/base/error.h"
#include "common/program/program.h"
#include "common/run/run_directory.h"
#include "scheduler/telemetry/telemetry.h"
#include "worker/data/loader/cpu_placement.h"
#include "worker/device/cpu/cpu_device.h"
#include "worker/device/gpus.h"
#include "worker/device/paced/paced_device.h"
#include "worker/train/input/data_watch.h"
#include "worker/train/interrupt_watcher.h"
#include "worker/train/training_run.h"

namespace paceline {
namespace {

std::vector<std::unique_ptr<Device>> open_worker_gpus(const Flags& flags) {
  try {
    return open_gpus({.ordinals = flags.gpus,
                      .tuning = flags.deterministic ? Tuning::kDeterministic : Tuning::kFastest,
                      .computes_layers = true});
  } catch (const Error& error) {
    if (!flags.gpus_from_slots) throw;
    fail(
        "{}\nNo --gpus was given: the GPUs came from the host file's slots, through PACELINE_GPUS. "
        "Pass --cpu-devices 1 to train on the CPU.",
        error.what());
  }
}

int worker_main(const std::vector<std::string>& arguments) {
  const std::optional<Flags> flags = parse_flags(arguments);
  if (!flags) return 0;
  StoreConfig config{.type = flags->kv_store,
                     .member = flags->member,
                     .shared_memory = flags->transport == "auto",
                     .wire_type = flags->wire_dtype,
                     .compression = {flags->two_bit ? "2bit" : "none", flags->gc_threshold},
                     .checkpoints = flags->checkpoints,
                     .trace = flags->trace,
                     .telemetry = make_telemetry({flags->metrics_port, flags->metrics_host})};
  // Servers would only slow a lone GPU worker down, so it uses them only if its store names them.
  config.lone_worker_updates = !flags->gpus.empty() && flags->local_steps == 0 &&
                               (config.type.empty() || !StoreType::parse(config.type).distributed);
  InterruptWatcher watcher;
  // A wrong store or a missing GPU should leave no directory behind.
  StoreType::choose(config.type, config.member);
  validate(config.checkpoints);
  std::vector<std::unique_ptr<Device>> devices;
  if (!flags->gpus.empty() && !flags->test_io) devices = open_worker_gpus(*flags);
  std::optional<RunClaim> claim;
  if (config.member.scheduler_host.empty()) {
    config.run_directory =
        claim.emplace(flags->out, flags->overwrite, flags->checkpoints.resume).path();
  }

  KVStore store(config);
  const InterruptWatcher::Guard guard(watcher, store);
  const DataWatch data_watch(*flags, store, is_restarted());
  run_training(*flags, store, [&](int threads) {
    std::vector<Device*> made;
    for (int index = 0; index < flags->devices(); ++index) {
      if (flags->paced_rate) {
        devices.push_back(make_paced_device(*flags->paced_rate, flags->paced_changes));
      } else if (flags->gpus.empty()) {
        devices.push_back(make_cpu_device({index, threads}));
      }
      made.push_back(devices[index].get());
    }
    return made;
  });
  return 0;
}

}  // namespace
}  // namespace paceline

int main(int argc, char** argv) {
  paceline::restart_with_short_openmp_spins(argv);
  paceline::configure_hwloc();
  return paceline::run_program([&] { return paceline::worker_main({argv + 1, argv + argc}); });
}
