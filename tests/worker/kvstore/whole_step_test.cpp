#include <algorithm>
#include <cmath>
#include <limits>

#include "common/base/random.h"
#include "tests/support/catch.h"
#include "tests/support/late_device.h"
#include "worker/kvstore/exchange/slice.h"
#include "worker/kvstore/kvstore.h"

namespace paceline {
namespace {

constexpr Optimizer kSkippingDescent{.learning_rate = 1, .skips_overflow = true};

// Keys that start at zero, on devices that run late.
class SteppedKeys {
 public:
  using Array = std::vector<float>;

  SteppedKeys(const StoreConfig& config, const std::vector<std::uint64_t>& sizes, int devices = 1)
      : gradients(devices), store(config) {
    for (int index = 0; index < devices; ++index) {
      devices_.push_back(test::make_late_device(index, false));
      for (const std::uint64_t size : sizes) gradients[index].emplace_back(size);
    }
    weights = gradients.front();
    for (std::size_t key = 0; key < sizes.size(); ++key) store.init(key, view(weights[key], 0));
  }

  Ticket push(std::size_t key, const PushOptions& options) {
    Values values;
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      values.push_back(view(gradients[index][key], index));
    }
    return store.pushpull(key, values, view(weights[key], 0), options);
  }

  // Returns the norm.
  double step(const Optimizer& optimizer, const CommitOptions& options) {
    const WholeStep whole;
    for (std::size_t key = weights.size(); key-- > 0;) {
      push(key, {.optimizer = optimizer, .whole_step = whole});
    }
    store.commit(whole, options).wait();
    store.wait_all();
    return whole.norm();
  }

 private:
  MutableTensorView view(Array& array, std::size_t device) const {
    return {array.data(), array.size(), DType::kFloat32, devices_[device].get()};
  }

  std::vector<std::unique_ptr<Device>> devices_;

 public:
  std::vector<std::vector<Array>> gradients;  // by device and key
  std::vector<Array> weights;
  KVStore store;  // last, so that it ends first
};

TEST_CASE("a step is clipped by the norm of all its keys with the same bits in every store") {
  const int devices = GENERATE(1, 2);
  const auto train = [&](const std::string& type) {
    SteppedKeys keys({.type = type}, {5, 3 * kChunkElements + 7, kSliceElements + 33}, devices);
    Random random(1);
    for (auto& of_device : keys.gradients) {
      for (auto& gradient : of_device) {
        for (float& value : gradient) value = static_cast<float>(random.uniform(-8, 8));
      }
    }
    const double norm = keys.step({.learning_rate = 1, .rescale = 0.3F}, {2.0, 0.125F});
    double expected = 0;
    double moved = 0;
    for (std::size_t key = 0; key < keys.weights.size(); ++key) {
      for (std::size_t i = 0; i < keys.weights[key].size(); ++i) {
        double sum = 0;
        for (const auto& of_device : keys.gradients) sum += of_device[key][i];
        expected += sum * sum;
        moved += double{keys.weights[key][i]} * keys.weights[key][i];
      }
    }
    CHECK(norm == Approx(std::sqrt(expected) * 0.3 / 8).epsilon(1e-6));
    CHECK(std::sqrt(moved) == Approx(2).epsilon(1e-6));
    return std::pair(norm, keys.weights);
  };
  CHECK((train("local") == train("device")));
}

TEST_CASE("gradients that are in no key count in a step's norm") {
  SteppedKeys keys({.type = GENERATE("local", "device")}, {2});
  keys.gradients[0] = {{3, 0}};
  CHECK(keys.step(kSkippingDescent, {.max_norm = 1, .other_norm = 4}) == 5);
  CHECK(std::isinf(keys.step(kSkippingDescent, {.other_norm = INFINITY})));
  CHECK(keys.weights[0][0] == Approx(-0.6));
}

TEST_CASE("a norm beyond float32 clips and a norm below the limit changes nothing") {
  SteppedKeys keys({.type = GENERATE("local", "device")}, {2, 2});
  keys.gradients[0] = {{3, 0}, {0, 4}};
  CHECK(keys.step(kSkippingDescent, {.max_norm = 6}) == 5);
  CHECK(keys.weights == std::vector<SteppedKeys::Array>{{-3, 0}, {0, -4}});
  keys.gradients[0] = {{3e38F, 3e38F}, {3e38F, 3e38F}};
  CHECK(keys.step(kSkippingDescent, {.max_norm = 20}) == Approx(6e38));
  CHECK(keys.weights[0][1] == Approx(-10));
}

TEST_CASE("an overflow in one key leaves every key and its state as if no step had been made") {
  const StoreConfig config =
      GENERATE(values<StoreConfig>({{.type = "local"},
                                    {.type = "device"},
                                    {.type = "local", .wire_type = DType::kFloat16},
                                    {.type = "local", .compression = {"2bit", 0.5F}}}));
  const int devices = GENERATE(1, 2);
  const bool named = GENERATE(false, true);
  const auto train = [&](const std::vector<float>& last_elements) {
    SteppedKeys keys(config, {4, 2 * kChunkElements, 4}, devices);
    const Optimizer adam{.rule = UpdateRule::kAdam, .skips_overflow = true};
    for (const float last : last_elements) {
      for (auto& gradient : keys.gradients.back()) std::ranges::fill(gradient, 0.3F);
      keys.gradients.back()[1].back() = last;
      const std::optional<WholeStep> step = named ? std::optional(WholeStep()) : std::nullopt;
      std::vector<Ticket> tickets;
      for (std::size_t key = 0; key < 3; ++key) {
        tickets.push_back(keys.push(key, {.optimizer = adam, .whole_step = step}));
      }
      if (step) tickets.push_back(keys.store.commit(*step));
      for (const Ticket& ticket : tickets) CHECK(ticket.overflowed() == !std::isfinite(last));
    }
    return keys.weights;
  };
  const auto plain = train({1, -2, 3});
  CHECK(plain[0][0] < 0);
  CHECK((train({NAN, 1, INFINITY, -2, 3, -INFINITY}) == plain));
}

TEST_CASE("a running average is skipped with its step but is neither measured nor clipped") {
  SteppedKeys keys({.type = GENERATE("local", "device")}, {1, 1});
  const auto step = [&](float gradient, float statistic) {
    keys.gradients[0] = {{gradient}, {statistic}};
    const WholeStep whole;
    const Optimizer average{
        .rule = UpdateRule::kRunningAverage, .momentum = 0.5F, .skips_overflow = true};
    keys.push(0, {.optimizer = kSkippingDescent, .whole_step = whole});
    keys.push(1, {.optimizer = average, .whole_step = whole});
    keys.store.commit(whole, {.max_norm = 1});
    keys.store.wait_all();
    return whole.norm();
  };
  CHECK(step(4, 100) == 4);
  CHECK(step(INFINITY, 8) == HUGE_VAL);
  CHECK(step(4, INFINITY) == HUGE_VAL);
  CHECK(keys.weights[0][0] == Approx(-1));
  CHECK(keys.weights[1][0] == 50);
}

TEST_CASE("a gradient that is not finite fails a clipped step that does not skip overflow") {
  SteppedKeys keys({.type = GENERATE("local", "device")}, {1, 1});
  keys.gradients[0] = {{1}, {NAN}};
  CHECK_THROWS_WITH(keys.step({}, {.max_norm = 1}), Says("NaN") && Says("key '1' in step 0"));
  CHECK(keys.weights[0][0] == 0);
}

TEST_CASE("steps that are open together have their own norms and fates") {
  SteppedKeys keys({.type = GENERATE("local", "device")}, {1, 1, 1});
  keys.gradients[0] = {{3}, {INFINITY}, {4}};
  const WholeStep sound;
  const WholeStep spoiled;
  for (const std::size_t key : {0, 1, 2}) {
    keys.push(key, {.optimizer = kSkippingDescent, .whole_step = key == 1 ? spoiled : sound});
  }
  CHECK(keys.store.commit(spoiled).overflowed());
  CHECK_FALSE(keys.store.commit(sound).overflowed());
  keys.store.wait_all();
  CHECK(sound.norm() == 5);
  CHECK(keys.weights == std::vector<SteppedKeys::Array>{{-3}, {0}, {-4}});
  const WholeStep empty;
  keys.store.commit(empty).wait();
  CHECK(empty.norm() == 0);
}

TEST_CASE("the store's own step lasts through pulls and ends when a key is pushed again") {
  KVStore store({.type = "local"});
  std::vector<float> zero{0};
  std::vector<float> one{1};
  std::vector<float> infinite{INFINITY};
  std::vector<std::vector<float>> seen(40, {9});
  for (const char* key : {"a", "b"}) store.init(key, zero);
  store.set_optimizer(kSkippingDescent);
  store.push("a", one);
  store.pull("a", seen[0]);
  store.push("b", infinite);
  store.push("a", one);
  store.push("b", one);
  // More than a key has room for.
  for (auto& each : std::span(seen).subspan(1)) store.pull("a", each);
  store.wait_all();
  CHECK(seen[0][0] == 0);
  CHECK(seen.back()[0] == -1);
  const Ticket polled = store.pushpull("b", one, seen[0]);
  while (!polled.done(Seconds(1))) continue;
  CHECK(seen[0][0] == -2);
}

TEST_CASE("a call that could never end is refused and the step goes on") {
  SteppedKeys keys({.type = "local"}, {1, 1});
  keys.gradients[0] = {{2}, {2}};
  const WholeStep step;
  const PushOptions options{.optimizer = kSkippingDescent, .whole_step = step};
  const Ticket pushed = keys.push(0, options);
  CHECK_FALSE(pushed.done());
  CHECK_THROWS_WITH(pushed.wait(), Says("Commit the step"));
  CHECK_THROWS_WITH(keys.store.wait_all(), Says("not committed"));
  CHECK_THROWS_WITH(keys.push(0, options), Says("key '0'") && Says("not committed"));
  CHECK_THROWS_WITH(keys.store.pull(0, keys.weights[0]), Says("not committed"));
  CHECK_THROWS_WITH(step.norm(), Says("known only once"));
  CHECK_THROWS_WITH(KVStore({.type = "local"}).commit(step), Says("another store"));
  for (const double limit : {0.0, -1.0, std::numeric_limits<double>::quiet_NaN()}) {
    CHECK_THROWS_WITH(keys.store.commit(step, {limit}), Says("above 0"));
  }
  CHECK_THROWS_WITH(keys.store.commit(step, {.unscale = 0}), Says("unscaled"));
  keys.store.commit(step);
  CHECK_THROWS_WITH(keys.store.commit(step), Says("committed already"));
  CHECK_THROWS_WITH(keys.push(1, options), Says("committed already"));
  pushed.wait();
  CHECK(keys.weights[0][0] == -2);
}

TEST_CASE("a step that is left open is skipped at the close and fails with the job") {
  SteppedKeys keys({.type = GENERATE("local", "device")}, {1});
  keys.gradients[0] = {{2}};
  const Ticket pushed = keys.push(0, {.optimizer = kSkippingDescent, .whole_step = WholeStep()});
  if (GENERATE(false, true)) {
    keys.store.abort("it is over");
    CHECK_THROWS_WITH(keys.store.wait_all(), Says("it is over"));
    CHECK_THROWS_WITH(pushed.wait(), Says("it is over"));
  } else {
    keys.store.close();
    CHECK(pushed.overflowed());
  }
  CHECK(keys.weights[0][0] == 0);
}

}  // namespace
}  // namespace paceline
