// paceline-worker with devices that take turns at being late, by PROBE_DELAY seconds for each piece
// of their work. Worker 1's have memory of their own, as a GPU does.

#include <atomic>
#include <memory>
#include <thread>

#include "common/program/program.h"
#include "worker/device/cpu/cpu_device.h"
#include "worker/train/training_run.h"

namespace paceline {
namespace {

constexpr int kPiecesInTurn = 600;

int run_late_worker(const std::vector<std::string>& arguments) {
  Flags flags = parse_flags(arguments).value();
  const Seconds delay(std::stod(environment_variable("PROBE_DELAY")));
  std::vector<std::unique_ptr<Device>> devices;
  std::atomic<int> pieces = 0;
  KVStore store({.type = flags.kv_store, .member = flags.member});
  if (store.rank() == 2) flags.cpu_devices = 2;
  const auto be_late = [&] {
    if (pieces++ / kPiecesInTurn % store.num_workers() == store.rank()) {
      std::this_thread::sleep_for(delay);
    }
  };
  run_training(flags, store, [&](int /*threads*/) {
    std::vector<Device*> made;
    for (int index = 0; index < flags.cpu_devices; ++index) {
      devices.push_back(make_cpu_device(
          {.index = index, .shares_host_memory = store.rank() != 1, .before_work = be_late}));
      made.push_back(devices.back().get());
    }
    return made;
  });
  return 0;
}

}  // namespace
}  // namespace paceline

int main(int argc, char** argv) {
  return paceline::run_program([&] { return paceline::run_late_worker({argv + 1, argv + argc}); });
}
