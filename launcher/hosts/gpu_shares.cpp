#include "launcher/hosts/gpu_shares.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/base/units.h"

namespace paceline {
namespace {

// Also inside the script of a wrapper such as sh -c.
bool mentions(const std::vector<std::string>& command, const char* flag) {
  return std::ranges::any_of(command, [&](const std::string& word) {
    const std::string padded = " " + word + " ";
    return padded.find(fmt::format(" {} ", flag)) != std::string::npos ||
           padded.find(fmt::format(" {}=", flag)) != std::string::npos;
  });
}

std::vector<std::string> warn_of_common_gpus(std::span<const GpuHost> hosts) {
  std::map<std::string, std::size_t> workers_on;
  for (const GpuHost& host : hosts) {
    if ((workers_on[host.machine] += host.plan.workers.size()) < 2) continue;
    return {
        fmt::format("the workers on {} all get the same --gpus. With slots=K in a host file and no "
                    "--gpus, each gets its own.",
                    host.plan.label())};
  }
  return {};
}

// The machine's GPUs below `first` are taken.
void divide(const GpuHost& host, int first, GpuChoice& choice) {
  const int slots = host.plan.host.slots;
  const std::string name = host.plan.label();
  const std::vector<int>& workers = host.plan.workers;
  if (host.found && first + slots > *host.found) {
    fail("the host file gives {} {}{}, but it has {}", name, format_count(first + slots, "slot"),
         first > 0 ? " under its several names" : "", format_count(*host.found, "GPU"));
  }
  if (std::ssize(workers) > slots) {
    const std::string shortage = fmt::format(
        "{} has {} for {}, and workers do not share one unasked.\n  Start fewer workers, or give "
        "the command --gpus or --cpu-devices.",
        name, format_count(slots, "GPU"), format_count(workers.size(), "worker"));
    if (host.found) throw UsageError(shortage);
    choice.warnings.push_back("if its slots are GPUs, the job will be refused: " + shortage);
    return;
  }
  for (int gpu = 0; gpu < slots; ++gpu) {
    choice.by_worker[workers[gpu * workers.size() / slots]].push_back(first + gpu);
  }
}

}  // namespace

GpuChoice choose_gpu_shares(std::span<const GpuHost> hosts,
                            const std::vector<std::string>& command) {
  if (mentions(command, "--gpus")) return {.warnings = warn_of_common_gpus(hosts)};
  const bool has_slots =
      std::ranges::any_of(hosts, [](const GpuHost& host) { return host.plan.host.slots > 0; });
  if (!has_slots || mentions(command, "--cpu-devices") || mentions(command, "--paced-rate"))
    return {};
  // MPI's users count cores in slots.
  if (std::ranges::all_of(hosts, [](const GpuHost& host) { return host.found == 0; })) {
    return {
        .warnings = {"the host file has slots, but no host has a GPU, so the workers get none."}};
  }
  GpuChoice choice;
  std::map<std::string, int> taken;
  for (const GpuHost& host : hosts) {
    if (host.plan.workers.empty()) continue;
    if (host.plan.host.slots == 0) {
      choice.warnings.push_back(host.plan.label() + " has no slots, so its workers get no GPU.");
      continue;
    }
    try {
      divide(host, taken[host.machine], choice);
      taken[host.machine] += host.plan.host.slots;
    } catch (const Error&) {
      choice.errors.push_back(std::current_exception());
    }
  }
  return choice;
}

}  // namespace paceline
