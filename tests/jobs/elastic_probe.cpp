// A worker that trains until its job has had a number of changes of membership, and then prints a
// hash of its weights: elastic-probe STORE CHANGES. Once it has been suspended and continued, it
// pushes rubbish.

#include <fmt/core.h>

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdio>
#include <string_view>
#include <thread>
#include <utility>

#include "common/program/program.h"
#include "worker/kvstore/kvstore.h"

namespace paceline::test {
namespace {

constexpr std::size_t kElements = 50'000;
constexpr std::uint64_t kStepsPerLap = 10;
constexpr float kRubbish = 1e20F;

std::atomic<bool> woken = false;

void say(const std::string& line) {
  fmt::print("{}\n", line);
  std::fflush(stdout);
}

// Returns the first step that was not begun.
std::uint64_t run_lap(KVStore& store, std::uint64_t step, std::span<float> gradient,
                      std::span<float> weights) {
  for (const std::uint64_t end = step + kStepsPerLap; step < end; ++step) {
    const auto batch = store.type().async ? store.lease_below(end) : step;
    if (!batch || !store.begin_step(*batch)) break;
    std::this_thread::sleep_for(std::chrono::milliseconds(2));
    std::ranges::fill(gradient, woken ? kRubbish : static_cast<float>(store.rank() + 1));
    store.pushpull("w", {gradient}, {weights}).wait();
    store.report(StepReport{.step = *batch, .samples = 1});
  }
  return step;
}

int run(const std::string& type, int wanted_changes) {
  std::signal(SIGCONT, [](int /*signal*/) { woken = true; });
  KVStore store = KVStore::create(type);
  const std::span<float> gradient = store.allocate(kElements);
  const std::span<float> weights = store.allocate(kElements);
  store.set_optimizer({.learning_rate = 0.01F, .momentum = 0.5F});
  store.init("w", weights);

  int changes = 0;
  int members_told = 0;
  for (std::uint64_t step = 0; changes < wanted_changes;) {
    const Terms terms = store.regroup(step, std::to_string(changes));
    if (terms.joined) changes = std::stoi(terms.state);
    const int lost = static_cast<int>(terms.lost.size());
    changes += lost + (terms.members - (terms.members_before - lost));
    if (terms.step > 0 && std::exchange(members_told, terms.members) != terms.members) {
      say(fmt::format("training with {}", terms.members));
    }
    step = run_lap(store, terms.step, gradient, weights);
    if (changes >= wanted_changes) store.regroup(step, std::to_string(changes));
  }
  store.pull("w", {weights}).wait();
  const std::string_view bytes(reinterpret_cast<const char*>(weights.data()), weights.size_bytes());
  say(fmt::format("hash {:016x}", std::hash<std::string_view>()(bytes)));
  store.close();
  return 0;
}

}  // namespace
}  // namespace paceline::test

int main(int argc, char** argv) {
  if (argc != 3) return paceline::kExitUsage;
  return paceline::run_program([&] { return paceline::test::run(argv[1], std::stoi(argv[2])); });
}
