#include "worker/kvstore/local/local_steps.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

#include <limits>
#include <numeric>

#include "common/protocol/checkpoint_part.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/support/toy_weights.h"
#include "worker/kvstore/kvstore.h"
#include "worker/kvstore/local/fragments.h"

namespace paceline::test {
namespace {

const std::vector<std::uint64_t> kToySizes{300, 9, 0, 2 * kChunkElements + 5, 1, 9000};

// A worker that runs alone.
struct LoneWorker {
  explicit LoneWorker(const LocalOptions& options, const StoreConfig& config = {},
                      std::uint64_t seed = 1, const std::vector<std::uint64_t>& sizes = kToySizes)
      : store(config), own(sizes, seed), steps(store, toy_tensors(sizes), own, options) {}

  void train(int count) {
    for (int step = 0; step < count; ++step) {
      own.step(0);
      steps.after_step(4);
    }
  }

  ToyValues on_servers() {
    ToyValues values = own.values;
    for (std::size_t i = 0; i < values.size(); ++i)
      store.inspect("key" + std::to_string(i), KeyArray::kValues, values[i]).wait();
    return values;
  }

  KVStore store;
  ToyWeights own;
  LocalSteps steps;
};

TEST_CASE("fragments have every chunk once, are level, and load all servers alike") {
  const std::vector<std::uint64_t> sizes =
      GENERATE(std::vector<std::uint64_t>{40'000'000, 64, 300'000},
               std::vector<std::uint64_t>(150, 170'000));
  const Fragments fragments(toy_tensors(sizes), 6);
  ChunkLayout layout(4);
  for (const std::uint64_t size : sizes) layout.add_key(size);
  const double fair = std::reduce(sizes.begin(), sizes.end()) / 6.0;
  std::vector<int> uses(fragments.chunks().size());
  for (std::size_t fragment = 0; fragment < fragments.count(); ++fragment) {
    std::vector<double> loads(4);
    for (const std::uint32_t member : fragments.members(fragment)) {
      ++uses[member];
      const Fragments::Chunk& chunk = fragments.chunks()[member];
      for (int server = 0; server < 4; ++server) {
        if (std::ranges::binary_search(layout.chunks_on(chunk.tensor, server), chunk.number))
          loads[server] += static_cast<double>(chunk.extent.count);
      }
    }
    CHECK(std::reduce(loads.begin(), loads.end()) == Approx(fair).epsilon(0.01));
    CHECK(std::ranges::max(loads) < 1.25 * fair / 4);
  }
  CHECK(uses == std::vector<int>(uses.size(), 1));
}

TEST_CASE("the options of local steps follow from the period, and nonsense is refused") {
  for (std::uint64_t period = 1; period < 600; ++period) {
    const LocalOptions options = completed({.period = period});
    REQUIRE((options.fragments <= period && *options.delay * *options.fragments <= period));
    REQUIRE(options.warms_up == true);
  }
  CHECK(completed({.fragments = 1, .delay = 0}).warms_up == false);
  CHECK_THROWS_WITH(completed({.period = 0}), Says("a period of 1 to"));
  CHECK_THROWS_WITH(completed({.period = 3, .fragments = 4}), Says("1 to 3 fragments"));
  CHECK_THROWS_WITH(completed({.period = 3, .delay = 4}), Says("a delay of 0 to 3"));
  CHECK_THROWS_WITH(completed({.outer_rate = NAN}), Says("outer rate"));
  CHECK_THROWS_WITH(completed({.outer_momentum = 1}), Says("outer momentum"));
  CHECK_THROWS_WITH(completed({.own_share = 1}), Says("share of a merge"));
  CHECK_THROWS_WITH(LoneWorker({}, {.compression = {"2bit"}}), Says("cannot use 2bit"));
}

// A weight that begins 1 from the bottom of a parabola, after many rounds. `pull` is the curvature
// times the learning rate.
double end_on_parabola(const LocalOptions& options, double pull) {
  const double kept = options.outer_momentum.value();
  double own = 1;
  double shared = 1;
  double velocity = 0;
  double outer_velocity = 0;
  for (int round = 0; round < 200; ++round) {
    outer_velocity = kept * outer_velocity + (shared - own);
    shared = own - kept * outer_velocity;
    const double correction = shared - own;
    for (std::uint64_t step = 0; step < options.period; ++step) {
      if (step == options.delay) own += correction;
      velocity = options.inner_momentum * velocity + pull * own;
      own -= velocity;
    }
  }
  return std::abs(own);
}

TEST_CASE("the default outer momentum is stable at any period, beside any usual inner momentum") {
  const float inner = GENERATE(0.0F, 0.5F, 0.9F, 0.95F, 0.99F);
  for (const std::uint64_t period : {1, 2, 5, 8, 10, 13, 16, 20, 25, 30, 40, 60, 100, 200, 400}) {
    const LocalOptions options = completed({.period = period, .inner_momentum = inner});
    for (int power = 0; power < 60; ++power) {
      const double pull = 1e-5 * std::pow(1.2, power);
      CAPTURE(inner, period, pull);
      REQUIRE(end_on_parabola(options, pull) < 1);
    }
  }
  CHECK(completed({.period = 30}).outer_momentum == 0.8F);
  CHECK(end_on_parabola(completed({.period = 10, .outer_momentum = 0.8F}), 0.1) > 1e6);
}

TEST_CASE("with an outer step that only adds, streaming and coding lose no progress") {
  const Coding coding =
      GENERATE(Coding::kFloat32, Coding::kFloat16, Coding::kBFloat16, Coding::kInt8, Coding::kInt4);
  const std::uint64_t delay = GENERATE(0, 2, 6);
  LoneWorker worker({.period = 6,
                     .wire_type = coding,
                     .outer_rate = 1,
                     .outer_momentum = 0,
                     .fragments = 3,
                     .delay = delay});
  ToyValues expected = worker.own.values;
  // Without error feedback, int4 would never carry the small moves beside the large.
  const auto move = [](ToyValues& values) {
    for (const std::size_t tensor : {0, 3, 5}) {
      for (std::size_t i = 0; i < values[tensor].size(); ++i)
        values[tensor][i] += i % 2 == 0 ? 0.01F : 0.0003F;
    }
  };
  for (int step = 0; step < 200; ++step) {
    move(expected);
    move(worker.own.values);
    worker.steps.after_step(1);
  }
  worker.steps.synchronize();
  CAPTURE(coding, delay);
  CHECK(largest_difference(worker.own.values, expected) < (coding == Coding::kInt4 ? 0.01 : 1e-3));
  CHECK((worker.on_servers() == worker.own.values));
}

TEST_CASE("the outer momentum warms up, and a short round gets its share of it") {
  LoneWorker worker({.period = 2,
                     .outer_rate = 0.7F,
                     .outer_momentum = 0.9F,
                     .warms_up = true,
                     .fragments = 1,
                     .delay = 0});
  float& weight = worker.own.values[4][0];
  double expected = weight;
  double momentum = 0;
  const auto step = [&] {
    weight -= 0.5F;
    worker.steps.after_step(1);
  };
  for (int round = 0; round < 20; ++round) {
    step();
    step();
    const double decay = std::min(0.9, 1 - 1.0 / std::max(1, round - 3));
    momentum = decay * momentum + 1;
    expected -= std::max(0.7, 1 - decay) * (1 + decay * momentum);
    REQUIRE(weight == Approx(expected).margin(1e-4));
  }
  const float before = weight;
  worker.steps.synchronize();
  CHECK(weight == before);
  step();
  worker.steps.synchronize();
  CHECK(weight == Approx(before - 0.7 * (0.5 + 0.45 * (0.95 * momentum + 0.5))));
}

TEST_CASE("a merge can mix the own weights with the shared ones") {
  LoneWorker worker({.period = 4, .fragments = 1, .delay = 1, .own_share = 0.25F});
  float& weight = worker.own.values[4][0];
  const float first = weight;
  for (int step = 0; step < 5; ++step) {
    weight += 1;
    worker.steps.after_step(1);
  }
  CHECK(weight == Approx(first + 0.25 * 5 + 0.75 * 4));
}

TEST_CASE("after a restart, training is as if it had begun with those weights") {
  const LocalOptions options{.period = 4, .wire_type = Coding::kInt4};
  LoneWorker restarted(options);
  restarted.train(40);
  LoneWorker fresh(options, {}, 2);
  restarted.own.values = fresh.own.values;
  restarted.steps.restart();
  for (LoneWorker* worker : {&restarted, &fresh}) {
    worker->train(33);
    worker->steps.synchronize();
  }
  CHECK((restarted.own.values == fresh.own.values));
}

TEST_CASE("own weights that are not finite never reach the shared ones") {
  const Coding coding = GENERATE(Coding::kFloat32, Coding::kFloat16, Coding::kInt4);
  const std::size_t tensor = GENERATE(1, 5);
  LoneWorker worker({.period = 4, .wire_type = coding});
  worker.train(5);
  worker.own.values[tensor][3] = std::numeric_limits<float>::infinity();
  CHECK_THROWS_WITH(worker.train(9), Says("'key" + std::to_string(tensor) + "' has a NaN"));
  std::vector<float> shared(kToySizes[tensor]);
  worker.steps.read_shared(tensor, shared);
  CHECK(std::isfinite(shared[3]));
  CHECK_THROWS_WITH(worker.store.close(), Says("was not sent"));
}

#if defined(__x86_64__)
TEST_CASE("the shared weights keep subnormal numbers, even if the program flushes them") {
  constexpr unsigned kFlushesBothWays = 0x8040;
  constexpr float kSubnormal = 1e-40F;
  const unsigned usual = _mm_getcsr();
  _mm_setcsr(usual | kFlushesBothWays);
  LoneWorker worker({.period = 2, .wire_type = Coding::kInt4});
  _mm_setcsr(usual);
  worker.own.values[4][0] = kSubnormal;
  worker.steps.restart();
  worker.steps.after_step(1);
  worker.steps.synchronize();
  CHECK(worker.own.values[4][0] == kSubnormal);
}
#endif

TEST_CASE("a key of local steps that is changed in another way is noticed") {
  LoneWorker worker({.period = 2, .wire_type = Coding::kInt8});
  const std::vector<float> other(kToySizes[0], 3);
  worker.store.overwrite("key0", KeyArray::kValues, other).wait();
  CHECK_THROWS_WITH(worker.train(4), Says("copy of key 'key0' differs"));
  CHECK_THROWS(worker.store.close());
}

TEST_CASE("a checkpoint at any step changes no byte, and neither does a resume from it") {
  const LocalOptions options{.period = 6, .wire_type = Coding::kInt4, .fragments = 3, .delay = 3};
  const auto finish = [](LoneWorker& worker, int steps) {
    worker.train(steps);
    worker.steps.synchronize();
    return worker.own.values;
  };
  LoneWorker undisturbed(options);
  const ToyValues expected = finish(undisturbed, 50);
  for (const int step : {1, 38, 39, 40, 42}) {
    CAPTURE(step);
    const TempDir first;
    const TempDir second;
    {
      LoneWorker saving(options, {.save_model = false, .run_directory = first.path()});
      saving.train(step);
      saving.steps.save();
      saving.store.checkpoint(step, "{}");
      CHECK((finish(saving, 50 - step) == expected));
    }
    const StoreConfig config{.save_model = false,
                             .run_directory = second.path(),
                             .checkpoints = {.resume = first.path()}};
    if (step == 42) {
      LoneWorker other({.period = 5}, config, 9);
      CHECK_FALSE(other.steps.restore());
      CHECK((other.own.values == other.on_servers()));
      CHECK(distance_from_targets(other.own.values) < 1);
      continue;
    }
    LoneWorker resumed(options, config, 9);
    REQUIRE(resumed.steps.restore());
    CHECK((finish(resumed, 50 - step) == expected));
  }
}

TEST_CASE("a state of many tensors is restored whole, though it takes several reads") {
  const std::vector<std::uint64_t> sizes(100, 12'001);
  const LocalOptions options{.period = 4, .wire_type = Coding::kInt8};
  const auto finish = [](LoneWorker& worker) {
    worker.train(2);
    worker.steps.synchronize();
    return worker.own.values;
  };
  const TempDir first;
  const TempDir second;
  ToyValues expected;
  {
    LoneWorker saving(options, {.save_model = false, .run_directory = first.path()}, 1, sizes);
    saving.train(3);
    saving.steps.save();
    saving.store.checkpoint(3, "{}");
    expected = finish(saving);
  }
  const StoreConfig config{
      .save_model = false, .run_directory = second.path(), .checkpoints = {.resume = first.path()}};
  LoneWorker resumed(options, config, 9, sizes);
  REQUIRE(resumed.store.resumed().value().states.at("local-steps-0") > kMostStateBytesAsked);
  REQUIRE(resumed.steps.restore());
  CHECK((finish(resumed) == expected));
}

}  // namespace
}  // namespace paceline::test
