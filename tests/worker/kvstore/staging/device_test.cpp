#include <cstring>
#include <limits>
#include <numeric>

#include "common/tensor/update_kernels.h"
#include "tests/support/catch.h"
#include "tests/support/late_device.h"
#include "tests/worker/kvstore/staging/pipeline_rig.h"
#include "worker/kvstore/kvstore.h"

namespace paceline {
namespace {

using Floats = std::vector<float>;

// Keys that adjoin, one that does not end on a cache line, and one larger than a device's scratch.
const std::vector<std::uint64_t> kSizes{64, 32, 10, 50'000, (1 << 21) + 16};
const std::uint64_t kTotal = std::accumulate(kSizes.begin(), kSizes.end(), std::uint64_t{0});

// A device that works as a trainer's would: it never waits for its own stream.
struct Replica {
  std::unique_ptr<Device> device;
  Memory gradients = device->allocate(kTotal * 4);
  Memory weights = device->allocate(kTotal * 4);
  std::unique_ptr<Event> ready = device->make_event();
  std::unique_ptr<Stream> stream = device->make_stream();
};

// Exact in every type.
Floats gradient_of(std::size_t device, int round) {
  Floats values(kTotal);
  for (std::size_t i = 0; i < kTotal; ++i) {
    values[i] = static_cast<float>((i + 3 * device + round) % 17) / 8 - 1;
  }
  return values;
}

std::vector<std::byte> bytes_of(const Floats& values, DType type) {
  std::vector<std::byte> bytes(values.size() * size_of(type));
  narrow(values, type, bytes.data());
  return bytes;
}

void exchange(KVStore& store, std::vector<Replica>& replicas, DType type, int round) {
  std::vector<std::vector<std::byte>> sources;
  for (std::size_t index = 0; index < replicas.size(); ++index) {
    sources.push_back(bytes_of(gradient_of(index, round), type));
  }
  for (std::size_t index = 0; index < replicas.size(); ++index) {
    Replica& replica = replicas[index];
    replica.stream->copy(sources[index].data(), replica.gradients.get(), sources[index].size());
    replica.stream->zero(replica.weights.get(), kTotal * 4);
    replica.stream->record(*replica.ready);
  }
  std::vector<PushPull> bucket;
  std::uint64_t offset = 0;
  for (const std::uint64_t count : kSizes) {
    PushPull& item = bucket.emplace_back(PushPull{count});
    for (Replica& r : replicas) {
      item.values.emplace_back(r.gradients.get() + offset, count, type, r.device.get(),
                               r.ready.get());
      item.outputs.emplace_back(r.weights.get() + offset, count, type, r.device.get(),
                                r.ready.get());
    }
    offset += count * size_of(type);
  }
  store.pushpull(std::move(bucket)).wait();
}

TEST_CASE("late streams give the bits of a plain sum and update on every path") {
  const char* store_type = GENERATE("local", "device");
  const bool starts_on_device = GENERATE(false, true);
  const bool shares_host_memory = GENERATE(false, true);
  const auto [count, type] = GENERATE(table<int, DType>(
      {{1, DType::kFloat32}, {3, DType::kFloat32}, {1, DType::kBFloat16}, {2, DType::kFloat16}}));
  CAPTURE(store_type, starts_on_device, shares_host_memory, count, type);
  std::vector<Replica> replicas;
  for (int index = 0; index < count; ++index) {
    replicas.push_back({test::make_late_device(index, shares_host_memory)});
  }
  KVStore store({.type = store_type});
  const Optimizer optimizer{UpdateRule::kAdam, 0.1F, 0, 0.01F};
  store.set_optimizer(optimizer);
  Replica& first = replicas.front();
  first.stream->zero(first.weights.get(), kTotal * 4);
  first.stream->record(*first.ready);
  Floats weights(kTotal);
  std::vector<KeyInit> keys;
  for (const std::uint64_t size : kSizes) {
    const TensorView on_device(first.weights.get(), size, type, first.device.get(),
                               first.ready.get());
    keys.push_back({size, starts_on_device ? on_device : TensorView(weights.data(), size)});
  }
  store.init(keys);

  Floats m(kTotal);
  Floats v(kTotal);
  for (int round = 1; round <= 2; ++round) {
    exchange(store, replicas, type, round);
    Floats sum(kTotal);
    for (int index = 0; index < count; ++index) {
      std::ranges::transform(sum, gradient_of(index, round), sum.begin(), std::plus());
    }
    apply_update(prepare_update(optimizer, round),
                 {weights.data(), sum.data(), m.data(), v.data(), kTotal});
    const std::vector<std::byte> expected = bytes_of(weights, type);
    for (Replica& replica : replicas) {
      // Read behind the stream's back: the ticket promises that the values are in place.
      CHECK(std::memcmp(replica.weights.get(), expected.data(), expected.size()) == 0);
    }
  }
}

TEST_CASE("a push that is ready leaves while a later and more urgent one awaits its values") {
  const auto device = test::make_late_device(0, GENERATE(false, true));
  const auto stream = device->make_stream();
  const auto early = device->make_event();
  const auto late = device->make_event();
  const Floats value{1};
  PipelineRig rig(
      {}, [&](const std::vector<Transfer>& sent) { rig.pipeline.on_finished({sent[0].id()}); });
  rig.keys.add(std::vector<KeyInit>{{"last layer", value}, {"first layer", value}});
  const auto push = [&](const char* key, const Event& ready, int priority) {
    const TensorView view(value.data(), 1, DType::kFloat32, device.get(), &ready);
    return rig.pipeline.submit(rig.keys.pushpull({{key, view, {}, {.priority = priority}}}));
  };

  std::promise<void> computed;
  stream->record(*early);
  stream->then([&](const std::string&) { computed.get_future().wait(); });
  stream->record(*late);
  // The pipeline's thread is held until it has both calls to choose from.
  std::promise<void> submitted;
  rig.pipeline.restore_state({}, [&] { submitted.get_future().wait(); });
  const Ticket ready = push("last layer", *early, 0);
  const Ticket urgent = push("first layer", *late, 1);
  submitted.set_value();
  CHECK(ready.done(std::chrono::seconds(20)));
  CHECK_FALSE(urgent.done());
  computed.set_value();
  urgent.wait();
}

TEST_CASE("a key that lives on a device refuses a gradient that is not finite") {
  const auto device = test::make_late_device(0, true);
  Floats weights(100, 1);
  Floats gradient(100, 1);
  const MutableTensorView view(weights.data(), 100, DType::kFloat32, device.get());
  KVStore store({.type = "device"});
  store.init("w", view);
  store.set_optimizer({.learning_rate = 1});
  store.pushpull("w", gradient, view).wait();
  gradient[99] = std::numeric_limits<float>::quiet_NaN();
  CHECK_THROWS_WITH(store.pushpull("w", gradient, view).wait(), Says("key 'w' in step 1"));
  CHECK(weights == Floats(100, 0));
}

TEST_CASE("a push that skips overflow leaves weights and state as if it had not been made") {
  const auto device = test::make_late_device(0, false);
  const bool on_device = GENERATE(false, true);
  const auto train = [&](bool overflows) {
    Floats weights(100, 1);
    Floats gradient(100, 64);
    const MutableTensorView view(weights.data(), 100, DType::kFloat32, device.get());
    const TensorView values(gradient.data(), 100, DType::kFloat32, device.get());
    KVStore store({.type = on_device ? "nccl" : "local"});
    store.init("w", view);
    store.set_optimizer({.rule = UpdateRule::kAdam, .rescale = 1.0F / 64, .skips_overflow = true});
    CHECK_FALSE(store.pushpull("w", values, view).overflowed());
    if (overflows) {
      gradient[99] = std::numeric_limits<float>::infinity();
      CHECK(store.pushpull("w", values, view).overflowed());
      CHECK_FALSE(store.pull("w", view).overflowed());
    }
    gradient[99] = 32;
    CHECK_FALSE(store.pushpull("w", values, view).overflowed());
    return weights;
  };
  const Floats plain = train(false);
  CHECK(plain.front() == Approx(0.98));
  CHECK(train(true) == plain);
}

TEST_CASE("momentum lasts through a change to Nesterov's form only where PyTorch is followed") {
  const auto device = test::make_late_device(0, false);
  const char* store_type = GENERATE("local", "nccl");
  const bool as_torch = GENERATE(false, true);
  Floats weights{0};
  Floats gradient{1};
  const MutableTensorView view(weights.data(), 1, DType::kFloat32, device.get());
  const TensorView values(gradient.data(), 1, DType::kFloat32, device.get());
  KVStore store({.type = store_type});
  store.init("w", view);
  for (const UpdateRule rule : {UpdateRule::kSgd, UpdateRule::kNag}) {
    store.set_optimizer(
        {.rule = rule, .learning_rate = 1, .momentum = 0.5F, .rounds_as_torch = as_torch});
    store.pushpull("w", values, view).wait();
  }
  CHECK(weights.front() == (as_torch ? -2.75F : -2.5F));
}

// The stream is held until the push has ended, or has clearly not, so the outcome is no matter of
// luck.
TEST_CASE("without the wait for its event a push reads stale values from a late stream") {
  const char* store_type = GENERATE("local", "device");
  const bool waits = GENERATE(false, true);
  const auto first = test::make_late_device(0, false);
  const auto second = test::make_late_device(1, false);
  Floats weights{0};
  Floats early{1};
  Floats late{100};
  const Floats fresh{2};
  const auto ready = second->make_event();
  const auto stream = second->make_stream();
  const MutableTensorView view(weights.data(), 1, DType::kFloat32, first.get());
  KVStore store({.type = store_type});
  store.init("w", view);

  std::promise<void> release;
  stream->then([held = release.get_future().share()](const std::string&) { held.wait(); });
  stream->copy(fresh.data(), late.data(), sizeof(float));
  stream->record(*ready);
  const Ticket ticket = store.pushpull(
      "w",
      {TensorView(early.data(), 1, DType::kFloat32, first.get()),
       TensorView(late.data(), 1, DType::kFloat32, second.get(), waits ? ready.get() : nullptr)},
      view);
  CHECK(ticket.done(std::chrono::milliseconds(waits ? 50 : 60'000)) == !waits);
  release.set_value();
  ticket.wait();
  CHECK(weights.front() == (waits ? 3 : 101));
}

}  // namespace
}  // namespace paceline
