// The worker of `paceline bench exchange`: a network's keys go through the servers and their
// optimizer, step after step, with no arithmetic in between.

#include <algorithm>
#include <cmath>
#include <filesystem>
#include <fstream>
#include <map>
#include <numeric>
#include <vector>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/random.h"
#include "common/base/units.h"
#include "common/net/frame_cipher.h"
#include "common/program/command_line.h"
#include "common/program/program.h"
#include "worker/kvstore/kvstore.h"
#include "worker/nn/networks.h"

namespace paceline {
namespace {

constexpr int kUntimedSteps = 3;
constexpr Optimizer kOptimizer{.learning_rate = 0.01F, .momentum = 0.9F, .weight_decay = 1e-4F};

struct Options {
  std::string network = "resnet50";
  int num_layers = 0;
  int steps = 20;
  std::string transport = "auto";
  std::string memory = "store";
  bool json = false;
};

struct Tensor {
  std::string name;
  std::span<float> gradient;
  std::span<float> weights;
};

float gradient_of(int worker, std::size_t key, std::size_t element) {
  return static_cast<float>(Random(derive_seed(worker, key) + element).uniform(-1, 1));
}

// A benchmark of the wrong answer is worth nothing, so each key's ends are recomputed plainly.
void verify(const std::vector<Tensor>& tensors, int workers, int steps) {
  for (std::size_t key = 0; key < tensors.size(); ++key) {
    for (const std::size_t element : {std::size_t{0}, tensors[key].weights.size() - 1}) {
      double mean = 0;
      for (int rank = 0; rank < workers; ++rank) mean += gradient_of(rank, key, element) / workers;
      double weight = 0;
      double momentum = 0;
      for (int step = 0; step < steps; ++step) {
        momentum = kOptimizer.momentum * momentum + mean + kOptimizer.weight_decay * weight;
        weight -= kOptimizer.learning_rate * momentum;
      }
      const float got = tensors[key].weights[element];
      if (!(std::abs(got - weight) <= 1e-3 * std::abs(weight) + 1e-6 * steps)) {
        fail("key '{}' ended at {}, and should be {}", tensors[key].name, got, weight);
      }
    }
  }
}

// The processor time of each of this process's threads, ZeroMQ's too, by id.
using ThreadTimes = std::map<std::string, double>;

ThreadTimes read_thread_times() {
  ThreadTimes times;
  for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
    std::ifstream(task.path() / "schedstat") >> times[task.path().filename()];
  }
  return times;
}

// Zero where the kernel does not tell.
double share_of_busiest_thread(ThreadTimes before) {
  double most = 0;
  double all = 0;
  for (const auto& [id, time] : read_thread_times()) {
    most = std::max(most, time - before[id]);
    all += time - before[id];
  }
  return all > 0 ? most / all : 0;
}

// Milliseconds of each timed step. Keys leave in the order of backward.
std::vector<double> time_steps(KVStore& store, const std::vector<Tensor>& tensors, int steps) {
  std::vector<double> times;
  for (int step = -kUntimedSteps; step < steps; ++step) {
    const Time start = Clock::now();
    for (int key = static_cast<int>(tensors.size()); key-- > 0;) {
      const Tensor& tensor = tensors[key];
      store.pushpull(tensor.name, tensor.gradient, tensor.weights,
                     {.priority = -key, .reduction = Reduction::kMean});
    }
    store.wait_all();
    if (step >= 0) times.push_back((Clock::now() - start).count() * 1000);
  }
  return times;
}

void print(const Options& options, const KVStore& store, const std::vector<Tensor>& tensors,
           std::vector<double> times, double busiest) {
  std::uint64_t bytes = 0;
  for (const Tensor& tensor : tensors) bytes += tensor.weights.size_bytes();
  std::ranges::sort(times);
  const double median = (times[(times.size() - 1) / 2] + times[times.size() / 2]) / 2;
  const double mean = std::accumulate(times.begin(), times.end(), 0.0) / options.steps;
  if (options.json) {
    fmt::print(R"({{"network": "{}", "workers": {}, "servers": {}, "keys": {}, "bytes": {}, )"
               R"("busiest_thread": {:.3f}, )"
               R"("steps": {}, "step_ms": {:.3f}, "step_ms_mean": {:.3f}, "openssl": "{}"}})"
               "\n",
               options.network, store.num_workers(), store.num_servers(), tensors.size(), bytes,
               busiest, options.steps, median, mean, openssl_version());
    return;
  }
  fmt::print("{}: {} keys, {}; {} and {}\n", options.network, tensors.size(), format_bytes(bytes),
             format_count(store.num_workers(), "worker"),
             format_count(store.num_servers(), "server"));
  fmt::print("Exchange and update: {:.1f} ms a step (median of {}; mean {:.1f} ms)\n", median,
             options.steps, mean);
}

void run(const Options& options) {
  const Graph graph = build_network({options.network, options.num_layers, {3, 224, 224}, 1000});
  std::vector<std::vector<float>> own_memory;
  KVStore store({.type = "dist_sync",
                 .member = MemberConfig::from_environment(),
                 .shared_memory = options.transport == "auto",
                 .save_model = false});
  const std::size_t floats = graph.parameter_floats();
  const auto allocate = [&]() -> std::span<float> {
    return options.memory == "store" ? store.allocate(floats) : own_memory.emplace_back(floats);
  };
  const std::span<float> gradients = allocate();
  const std::span<float> weights = allocate();

  std::vector<Tensor> tensors;
  std::vector<KeyInit> keys;
  for (const Parameter& parameter : graph.parameters()) {
    if (is_running_statistic(parameter.kind)) continue;
    const Tensor tensor{parameter.name, gradients.subspan(parameter.offset, parameter.count),
                        weights.subspan(parameter.offset, parameter.count)};
    for (std::size_t i = 0; i < parameter.count; ++i) {
      tensor.gradient[i] = gradient_of(store.rank(), tensors.size(), i);
    }
    keys.push_back({tensor.name, tensor.weights});
    tensors.push_back(tensor);
  }
  store.init(keys);
  store.set_optimizer(kOptimizer);
  const ThreadTimes before = read_thread_times();
  const std::vector<double> times = time_steps(store, tensors, options.steps);
  const double busiest = share_of_busiest_thread(before);
  verify(tensors, store.num_workers(), kUntimedSteps + options.steps);
  store.barrier();
  if (store.rank() == 0) print(options, store, tensors, times, busiest);
  store.close();
}

}  // namespace
}  // namespace paceline

int main(int argc, char** argv) {
  using namespace paceline;
  return run_program([&] {
    Options options;
    CommandLine flags(
        "paceline bench exchange",
        "Times the exchange and SGD update of a network's trainable tensors, with -n\n"
        "workers (2) and -s servers: here, or with -H and the other flags of\n"
        "`paceline launch` that choose hosts.");
    flags.choice("--network", options.network, network_names(), "at 3x224x224 (resnet50)");
    flags.number("--num-layers", options.num_layers, {1, 10000}, "the depth of resnet");
    flags.number("--steps", options.steps, {1, 1e5}, "to time, after three others (20)");
    flags.choice("--transport", options.transport, {"auto", "tcp"}, "auto takes shared memory");
    flags.choice("--memory", options.memory, {"store", "own"},
                 "the store's, as the trainer uses, or the caller's, which is copied");
    bool encrypt = true;  // the launcher takes it first
    flags.encryption(encrypt);
    flags.toggle("--json", options.json, "print one line of JSON");
    if (flags.parse(argc, argv)) run(options);
    return 0;
  });
}
