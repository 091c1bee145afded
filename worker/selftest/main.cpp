#include <algorithm>
#include <optional>

#include "common/base/error.h"
#include "common/program/command_line.h"
#include "common/program/program.h"
#include "worker/device/cpu/cpu_device.h"
#include "worker/device/gpus.h"
#include "worker/nn/networks.h"
#include "worker/selftest/table.h"

namespace paceline::selftest {
namespace {

// The groups at real sizes are slow, so a word of a name alone does not choose from them.
bool is_chosen(const Check& check, const std::vector<std::string>& words) {
  if (words.empty()) return check.group != "time";
  const std::string prefix = check.group + ":";
  return std::ranges::any_of(words, [&](const std::string& word) {
    if (word == check.group) return true;
    if (word.starts_with(prefix)) {
      return check.name.find(word.substr(prefix.size())) != std::string::npos;
    }
    return check.group != "real" && check.group != "time" &&
           check.name.find(word) != std::string::npos;
  });
}

int selftest_main(int argc, char** argv) {
  Options options;
  std::string gpus;
  std::optional<int> cpu_devices;
  std::string type;
  std::string only;
  std::string network;
  CommandLine line("paceline selftest",
                   "Checks every operation against the CPU, the reduction between devices and "
                   "training, and then measures speed. It needs no data.");
  line.text("--gpus", gpus, "such as 0 or 0,1,2,3");
  line.number("--cpu-devices", cpu_devices, {1, kMaxDevices}, "in place of --gpus");
  line.choice("--dtype", type, dtype_names(), "only this type");
  line.text("--only", only, "groups, words of checks' names, or GROUP:WORD; with commas");
  line.choice("--network", network, network_names(), "for the groups real, time and speed");
  line.number("--batch-size", options.batch, {1, 1 << 14},
              "for those, on each device (GPU: 128, and 64 for speed)");
  line.number("--timeout", options.timeout_seconds, {1, 1e6},
              "seconds that one check may take (600)");
  line.toggle("--brief", options.brief, "leave out the rows that are ok");
  line.toggle("--json", options.json, "print one JSON object a line, in place of the table");
  line.toggle("--one-process", options.one_process,
              "for debuggers and sanitizers; a crash or a fault then ends the table");
  if (!line.parse(argc, argv)) return 0;

  options.gpus = parse_gpu_list("--gpus", gpus);
  if (options.gpus.empty() != cpu_devices.has_value()) {
    fail<UsageError>("say what to check: either --gpus 0, or --cpu-devices 1");
  }
  options.cpu_devices = cpu_devices.value_or(1);
  // The CPU device has no other type, and a table of skipped rows would hide the rest.
  if (cpu_devices) options.types = {DType::kFloat32};
  if (!type.empty()) options.types = {parse_dtype(type)};
  if (!network.empty()) options.networks = {network};

  std::vector<Check> checks;
  add_stream_checks(options, checks);
  add_layer_checks(options, checks);
  add_network_layer_checks(options, checks);
  add_reduction_checks(options, checks);
  add_training_checks(options, checks);
  const std::vector<std::string> words = split_list(only);
  std::erase_if(checks, [&](const Check& check) { return !is_chosen(check, words); });
  if (checks.empty()) {
    fail<UsageError>(
        "--only '{}' matches no check. The groups are stream, layer, tuned, real, time, reduce, "
        "train and speed.",
        only);
  }
  return run_table(options, checks);
}

}  // namespace
}  // namespace paceline::selftest

int main(int argc, char** argv) {
  paceline::restart_with_short_openmp_spins(argv);
  return paceline::run_program([&] { return paceline::selftest::selftest_main(argc, argv); });
}
