#include "tests/worker/device/cuda/simulation/counters.h"

#include <fstream>
#include <map>
#include <mutex>

#include "common/program/member_config.h"

namespace paceline::simulation {
namespace {

std::mutex totals_mutex;
// Never destroyed, since a foreign library's threads may outlive the process's exit handlers.
auto& totals = *new std::map<std::string, std::uint64_t>;

[[gnu::destructor]] void write_totals() {
  const std::string path = environment_variable("SIMULATED_COUNTS");
  if (path.empty()) return;
  std::ofstream file(path);
  const std::scoped_lock lock(totals_mutex);
  for (const auto& [name, total] : totals) file << name << ' ' << total << '\n';
}

}  // namespace

void count(const std::string& name, std::uint64_t amount) {
  const std::scoped_lock lock(totals_mutex);
  totals[name] += amount;
}

}  // namespace paceline::simulation
