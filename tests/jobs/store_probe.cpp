// A worker that uses the store library as a user's program would: store-probe TYPE SCENARIO [ARG].

#include <atomic>
#include <cstdlib>
#include <filesystem>
#include <functional>
#include <future>
#include <map>
#include <thread>

#include "common/base/random.h"
#include "common/files/host_resources.h"
#include "common/program/console.h"
#include "common/program/program.h"
#include "common/program/secret.h"
#include "tests/jobs/mxnet_scenarios.h"
#include "tests/jobs/probe_tensor.h"
#include "tests/support/late_device.h"

namespace paceline::test {
namespace {

using Floats = std::vector<float>;
using std::chrono::milliseconds;

void await_gate() {
  const std::string gate = environment_variable("PROBE_GATE");
  for (const Time end = Clock::now() + Seconds(280); !std::filesystem::exists(gate);) {
    if (Clock::now() > end) fail("the gate '{}' never opened", gate);
    std::this_thread::sleep_for(milliseconds(10));
  }
}

// Every worker adds 1 to every element, `rounds` times.
void count_up(KVStore& store, int rounds, milliseconds pause) {
  Floats value(40'000);
  const Floats ones(value.size(), 1);
  store.init("count", value);
  store.set_optimizer({.learning_rate = -1});
  for (int round = 0; round < rounds; ++round) {
    std::this_thread::sleep_for(pause);
    store.pushpull("count", ones, value).wait();
    if (round == 0) write_fully(STDOUT_FILENO, "counting\n");
  }
}

void poison(KVStore& store, float bad) {
  Floats values(50'000);
  store.init("clean", values);
  store.init("dirty", values);
  store.set_optimizer({.momentum = 0.9F});
  for (int step = 0; step < 10; ++step) {
    store.push("clean", values).wait();
    if (store.rank() == 1 && step == 5) values[33'333] = bad;
    store.push("dirty", values).wait();
  }
}

// A million calls, with memory compared after a tenth of them and at their end.
void soak(KVStore& store) {
  constexpr int kKeys = 100;
  constexpr int kRounds = 10'000;
  std::vector<Floats> values(kKeys, Floats(16, 1));
  for (int key = 0; key < kKeys; ++key) store.init(key, values[key]);
  std::uint64_t warm = 0;
  for (int round = 0; round < kRounds; ++round) {
    if (round == kRounds / 10) {
      warm = resident_bytes();
      write_fully(STDOUT_FILENO, "warm\n");
    }
    for (int key = 0; key < kKeys; ++key) store.pushpull_in_place(key, values[key]);
    store.wait_all();
  }
  const std::uint64_t last = resident_bytes();
  if (last > warm + warm / 20) fail("memory grew from {} to {} bytes", warm, last);
  write_fully(STDOUT_FILENO, "soaked\n");
  // So that the server's memory can be read.
  await_gate();
}

// Worker 1 keeps the server from answering for a while, and worker 0 never waits.
void run_ahead(KVStore& store) {
  const Floats one(1000, 1);
  store.init(0, one);
  if (store.rank() == 1) std::this_thread::sleep_for(milliseconds(300));
  std::vector<Ticket> tickets;
  for (std::size_t i = 0; i < 200; ++i) {
    tickets.push_back(store.push(0, one));
    if (i >= 16 && !tickets[i - 16].done()) fail("more than 16 pushes of one key are queued");
  }
  store.wait_all();
}

// Each worker pulls the weights towards its own random point, so every rounding leaves a trace.
void wander(KVStore& store) {
  Floats weights(70'001);
  Floats gradient(weights.size());
  store.init("w", weights);
  store.set_optimizer({.learning_rate = 0.1F, .momentum = 0.5F});
  Random random(store.rank());
  for (int step = 0; step < 8; ++step) {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      gradient[i] = weights[i] - static_cast<float>(random.uniform());
    }
    const PushOptions options{.weight = static_cast<double>((store.rank() + step) % 4),
                              .reduction = Reduction::kMean};
    store.pushpull("w", gradient, weights, options).wait();
  }
}

// The weights forget slowly, so a wrong value in any step shows in the result.
void drift(KVStore& store) {
  Floats weights(70'001);
  Floats gradient(weights.size());
  store.init("w", weights);
  store.set_optimizer({.learning_rate = 0.1F, .momentum = 0.5F});
  Random random(store.rank());
  for (int step = 0; step < 100; ++step) {
    for (std::size_t i = 0; i < weights.size(); ++i) {
      gradient[i] = static_cast<float>(random.uniform()) - 0.5F - 0.01F * weights[i];
    }
    store.pushpull("w", gradient, weights, {.reduction = Reduction::kMean}).wait();
    if (step == 0) write_fully(STDOUT_FILENO, "drifting\n");
    std::this_thread::sleep_for(milliseconds(3));
  }
}

// The same with keys of many sizes, which give several lanes work to share.
void drift_wide(KVStore& store) {
  std::vector<Floats> weights{Floats(900'001)};
  for (std::size_t size = 1; size < 40'000; size += size / 2 + 1) weights.emplace_back(size);
  std::vector<Floats> gradients = weights;
  const auto keys = static_cast<int>(weights.size());
  for (int key = 0; key < keys; ++key) store.init(key, weights[key]);
  store.set_optimizer({.learning_rate = 0.1F, .momentum = 0.5F});
  Random random(store.rank());
  for (int step = 0; step < 4; ++step) {
    for (int key = 0; key < keys; ++key) {
      for (std::size_t i = 0; i < weights[key].size(); ++i) {
        gradients[key][i] = static_cast<float>(random.uniform()) - 0.5F - 0.5F * weights[key][i];
      }
      store.pushpull(key, gradients[key], weights[key], {.priority = key});
    }
    store.wait_all();
  }
}

// Threads make keys in turn while the others push theirs, and one takes leases throughout.
void use_from_threads(KVStore& store) {
  constexpr int kThreads = 4;
  constexpr int kKeys = 24;
  std::atomic<int> turn = 0;
  std::vector<std::future<void>> threads;
  for (int thread = 0; thread < kThreads; ++thread) {
    threads.push_back(std::async(std::launch::async, [&, thread] {
      for (int key = thread; key < kKeys; key += kThreads) {
        Floats values(20'000 + key, 1);
        for (int now = turn; now != key; now = turn) turn.wait(now);
        store.init(key, values);
        ++turn;
        turn.notify_all();
        for (int round = 0; round < 5; ++round) {
          std::ranges::fill(values, static_cast<float>(key));
          store.pushpull_in_place(key, values).wait();
          if (values.back() != static_cast<float>(key * store.num_workers()))
            store.abort(fmt::format("key {} came back as {}", key, values.back()));
        }
      }
    }));
  }
  while (turn < kKeys) store.lease();
  for (std::future<void>& thread : threads) thread.get();

  // Worker 1 comes to the barrier only once worker 0, which waits there, has had its leases.
  std::int64_t done = 1;
  auto meeting = std::async(store.rank() == 0 ? std::launch::async : std::launch::deferred,
                            [&] { store.barrier(); });
  for (int lease = 0; lease < 50; ++lease) store.lease();
  store.all_reduce("leased", std::span(&done, 1)).wait();
  meeting.get();
}

void huge_key(KVStore& store) {
  const std::span<float> values = store.allocate((std::uint64_t{1} << 29) + 12'345);
  const auto value_at = [](std::uint64_t i) { return static_cast<float>(scramble(i) % 65536); };
  store.init("huge", values);
  for (std::uint64_t i = 0; i < values.size(); ++i) values[i] = value_at(i);
  store.pushpull_in_place("huge", values, {.weight = 2}).wait();
  for (std::uint64_t i = 0; i < values.size(); ++i) {
    if (values[i] != 2 * value_at(i)) fail("element {} came back as {}", i, values[i]);
  }
}

void probe(const std::string& type, const std::string& scenario, const std::string& argument) {
  if (scenario == "secret") {
    const Digest digest = keyed_digest(MemberConfig::from_environment().secret, "probe");
    return write_fully(STDOUT_FILENO, to_base64(bytes_of(digest)) + "\n");
  }
  const auto first = make_late_device(0, false);
  const auto second = make_late_device(1, false);
  const std::vector<Device*> devices{first.get(), second.get()};
  const std::string wire_type = environment_variable("PROBE_WIRE_TYPE");
  KVStore store({.type = type,
                 .member = MemberConfig::from_environment(),
                 .shared_memory = argument != "tcp",
                 .save_model = scenario != "huge" && scenario != "init",
                 .wire_type = wire_type.empty() ? DType::kFloat32 : parse_dtype(wire_type),
                 .host_reduction = !environment_variable("PROBE_HOST_SUM").empty()});
  if (!environment_variable("PROBE_2BIT").empty()) store.set_gradient_compression({"2bit"});
  const int rank = store.rank();
  const Floats four(4);
  const std::map<std::string, std::function<void()>> scenarios{
      {"dense", [&] { expect_dense_rounds(store, {}, 7); }},
      {"dense-devices", [&] { expect_dense_rounds(store, devices, 3); }},
      {"init", [&] { expect_initial_values(store, *first); }},
      {"sums", [&] { expect_sums_without_optimizer(store, devices); }},
      {"sgd", [&] { expect_one_sgd_step(store); }},
      {"row-sparse", [&] { expect_row_sparse_rounds(store, nullptr, 7); }},
      {"row-sparse-device", [&] { expect_row_sparse_rounds(store, first.get(), 2); }},
      {"row-sparse-sgd", [&] { expect_one_row_sparse_sgd_step(store); }},
      {"compressed", [&] { expect_compressed_rounds(store); }},
      {"drift", [&] { drift(store); }},
      {"drift-wide", [&] { drift_wide(store); }},
      {"wander", [&] { wander(store); }},
      {"one-compresses",
       [&] { store.set_gradient_compression({rank == 1 ? "2bit" : "none"}), wander(store); }},
      {"one-compresses-late",
       [&] {
         store.init(0, four), store.set_gradient_compression({rank == 1 ? "2bit" : "none"}),
             store.push(0, four).wait();
       }},
      {"short", [&] { count_up(store, 2, milliseconds(0)); }},
      {"long", [&] { count_up(store, 10'000, milliseconds(10)); }},
      {"one-fast", [&] { count_up(store, 30, milliseconds(rank == 0 ? 1 : 10)); }},
      {"uneven", [&] { count_up(store, 10, milliseconds(rank == 0 ? 1 : 60)); }},
      {"one-slow", [&] { count_up(store, 1, milliseconds(rank == 0 ? 0 : 4000)); }},
      {"one-waits",
       [&] {
         if (rank == 1) await_gate();
         count_up(store, 1, milliseconds(0));
       }},
      {"one-stops", [&] { count_up(store, rank == 1 ? 2 : 3, milliseconds(0)); }},
      {"one-exits", [&] { rank == 1 ? std::_Exit(std::stoi(argument)) : store.barrier(); }},
      {"one-throws", [&] { rank == 1 ? fail("my own bug") : store.barrier(); }},
      {"other-keys", [&] { store.init(rank == 1 ? "b" : "a", four); }},
      {"no-optimizer", [&] { store.init(0, four), store.push(0, four); }},
      {"poison", [&] { poison(store, std::stof(argument)); }},
      {"threads", [&] { use_from_threads(store); }},
      {"soak", [&] { soak(store); }},
      {"run-ahead", [&] { run_ahead(store); }},
      {"huge", [&] { huge_key(store); }}};
  scenarios.at(scenario)();
  store.close();
}

}  // namespace
}  // namespace paceline::test

int main(int argc, char** argv) {
  return paceline::run_program([&] {
    if (argc < 3) paceline::fail("usage: store-probe TYPE SCENARIO [ARGUMENT]");
    paceline::test::probe(argv[1], argv[2], argc > 3 ? argv[3] : "");
    return 0;
  });
}
