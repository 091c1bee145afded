// A worker that takes local steps on a toy model, and then prints a hash of its weights:
//
//   local-probe steps N     N steps with all others, with checkpoints and resumes
//   local-probe changes N   at its own pace, until its job has had N changes of membership
//   local-probe loads N     all load weights, and worker 0 dies as it reads its Nth fragment
//   local-probe MISTAKE N   as the first, but worker 1 makes that mistake

#include <fmt/core.h>

#include <csignal>
#include <cstdio>
#include <thread>
#include <utility>

#include "common/program/program.h"
#include "common/protocol/outer_frames.h"
#include "tests/support/toy_weights.h"
#include "worker/kvstore/kvstore.h"
#include "worker/kvstore/local/local_steps.h"

namespace paceline::test {
namespace {

void print_now(const std::string& line) {
  fmt::print("{}\n", line);
  std::fflush(stdout);
}

struct MortalWeights : ToyWeights {
  using ToyWeights::ToyWeights;

  void read(std::span<const WeightsPiece> pieces) override {
    if (reads_left > 0 && --reads_left == 0) std::raise(SIGKILL);
    ToyWeights::read(pieces);
  }

  int reads_left = 0;  // zero: no limit
};

struct LocalProbe {
  LocalProbe(KVStore& joined, std::uint64_t period)
      : store(&joined),
        own(sizes, joined.rank()),
        steps(joined, toy_tensors(sizes), own, {.period = period, .wire_type = Coding::kInt4}) {}

  void train(std::uint64_t step) {
    own.step(store->rank());
    steps.after_step(1 + store->rank());
    store->report(StepReport{.step = step, .samples = 1});
  }

  void in_step(std::uint64_t count, const std::string& mistake) {
    const std::uint64_t every = store->checkpoint_steps();
    if (steps.restore()) print_now("restored");
    std::uint64_t step = store->resumed() ? store->resumed()->step : 0;
    for (store->regroup(step); step < count; ++step) {
      if (step == count / 2 && mistake == "leaves") return;
      if (step == count / 2 && mistake == "waits") store->barrier();
      if (step == count / 2 && mistake == "diverges") own.values[0][0] = NAN;
      train(step);
      if (every == 0 || (step + 1) % every != 0) continue;
      steps.save();
      store->checkpoint(step + 1, "{}");
    }
    steps.synchronize();
  }

  void at_own_pace(int wanted_changes) {
    constexpr std::uint64_t kBatchesPerLap = 200;
    int changes = 0;
    for (int told = 0;;) {
      const Terms terms = store->regroup(0, std::to_string(changes));
      if (terms.joined) changes = std::stoi(terms.state);
      const int lost = static_cast<int>(terms.lost.size());
      changes += lost + (terms.members - (terms.members_before - lost));
      const std::uint64_t lap = terms.step / kBatchesPerLap;
      if (terms.step % kBatchesPerLap == 0) {
        steps.synchronize();
        if (changes >= wanted_changes) break;
        if (lap > 0 && std::exchange(told, terms.members) != terms.members)
          print_now(fmt::format("training with {}", terms.members));
      }
      while (const auto batch = store->lease_below((lap + 1) * kBatchesPerLap)) {
        if (!store->begin_step(*batch)) break;
        std::this_thread::sleep_for(std::chrono::milliseconds(1 + store->rank()));
        train(*batch);
      }
    }
    store->regroup(0);
  }

  void load(int fatal_read) {
    const auto loaded_by = [&](int rank) { return ToyWeights(sizes, 100 + rank).values; };
    store->regroup(0);
    own.values = loaded_by(store->rank());
    if (store->rank() == 0) own.reads_left = fatal_read;
    steps.restart();
    for (int rank = 0; rank < store->num_workers(); ++rank) {
      if (own.values == loaded_by(rank))
        print_now(fmt::format("has the weights of worker {}", rank));
    }
    store->regroup(0);
  }

  KVStore* store;
  std::vector<std::uint64_t> sizes{300, 9, 70'000, 1, 9000};
  MortalWeights own;
  LocalSteps steps;
};

int run_local_probe(const std::string& mode, int count) {
  KVStore store = KVStore::create("dist_sync");
  const std::string mistake = store.rank() == 1 ? mode : "";
  store.describe({.local_steps = {8, "int4", mode == "changes" || mode == "loads"}});
  LocalProbe probe(store, mistake == "disagrees" ? 9 : 8);
  if (mode == "changes") {
    probe.at_own_pace(count);
  } else if (mode == "loads") {
    probe.load(count);
  } else {
    probe.in_step(count, mistake);
  }
  std::uint64_t hash = 0;
  for (const std::vector<float>& tensor : probe.own.values)
    hash = derive_seed(hash, checksum_of(tensor));
  print_now(fmt::format("hash {:016x}", hash));
  store.close();
  return 0;
}

}  // namespace
}  // namespace paceline::test

int main(int argc, char** argv) {
  if (argc != 3) return paceline::kExitUsage;
  return paceline::run_program(
      [&] { return paceline::test::run_local_probe(argv[1], std::stoi(argv[2])); });
}
