// The way between a device with memory of its own and the exchange.

#include <unistd.h>

#include <cmath>
#include <future>

#include "common/base/error.h"
#include "common/base/mapping.h"
#include "common/base/random.h"
#include "tests/support/catch.h"
#include "tests/support/late_device.h"
#include "tests/worker/kvstore/staging/pipeline_rig.h"
#include "worker/kvstore/kvstore.h"
#include "worker/kvstore/staging/pinned_pages.h"

namespace paceline {
namespace {

using Bytes = std::vector<std::byte>;
constexpr std::array kTypes{DType::kFloat32, DType::kFloat16, DType::kBFloat16};

Bytes random_bytes(std::size_t count, DType type, Random& random) {
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random.uniform(-2, 2));
  Bytes bytes(count * size_of(type));
  narrow(values, type, bytes.data());
  return bytes;
}

struct Traffic {
  DType wire;
  bool two_bit;
  DType gradients;
  DType weights;
  int replicas;
  std::vector<std::uint64_t> sizes;
};

// What each replica holds of each key after two steps. `device` is null for host tensors.
std::vector<Bytes> outputs_after(const Traffic& traffic, Device* device) {
  KVStore store({.type = "device",
                 .wire_type = traffic.wire,
                 .compression = {traffic.two_bit ? "2bit" : "none"}});
  store.set_optimizer({.learning_rate = 0.3F, .momentum = 0.5F});
  for (const std::uint64_t size : traffic.sizes) {
    const std::vector<float> ones(size, 1);
    store.init(size, ones);
  }
  Random random(1);
  std::deque<Bytes> outputs;
  for (int step = 0; step < 2; ++step) {
    std::deque<Bytes> gradients;
    std::vector<PushPull> bucket;
    outputs.clear();
    for (const std::uint64_t size : traffic.sizes) {
      PushPull& item = bucket.emplace_back(PushPull{size});
      for (int replica = 0; replica < traffic.replicas; ++replica) {
        gradients.push_back(random_bytes(size, traffic.gradients, random));
        outputs.emplace_back(size * size_of(traffic.weights));
        item.values.emplace_back(gradients.back().data(), size, traffic.gradients, device);
        item.outputs.emplace_back(outputs.back().data(), size, traffic.weights, device);
      }
    }
    store.pushpull(std::move(bucket)).wait();
  }
  return {outputs.begin(), outputs.end()};
}

TEST_CASE("values that leave a device in 16 bits give the bytes of host tensors") {
  const auto device = test::make_late_device(0, false);
  const DType wire = GENERATE(from_range(kTypes));
  const DType gradients = GENERATE(from_range(kTypes));
  const DType weights = GENERATE(from_range(kTypes));
  const bool two_bit = GENERATE(false, true);
  const int replicas = GENERATE(1, 2);
  CAPTURE(wire, gradients, weights, two_bit, replicas);
  const Traffic traffic{wire,    two_bit,  gradients,
                        weights, replicas, {7, kChunkElements, 2 * kChunkElements + 5}};
  CHECK((outputs_after(traffic, device.get()) == outputs_after(traffic, nullptr)));
}

TEST_CASE("a key of several slices gives the bytes of a host tensor") {
  const auto device = test::make_late_device(0, false);
  const DType wire = GENERATE(DType::kFloat32, DType::kFloat16);
  const Traffic traffic{
      wire, false, DType::kFloat32, DType::kBFloat16, 1, {16, kSliceElements + kChunkElements + 3}};
  CHECK((outputs_after(traffic, device.get()) == outputs_after(traffic, nullptr)));
}

TEST_CASE("rounding on a device lets an infinity pass and refuses a value beyond float16") {
  const auto device = test::make_late_device(0, false);
  std::vector<float> values(3 * kChunkElements, 1);
  const MutableTensorView view(values.data(), values.size(), DType::kFloat32, device.get());
  KVStore store({.type = "local", .wire_type = DType::kFloat16});
  store.init("w", values);
  values.back() = HUGE_VALF;
  store.pushpull("w", view, view).wait();
  CHECK(values.front() == 1);
  CHECK(values.back() == HUGE_VALF);
  values.back() = 70'000;
  CHECK_THROWS_WITH(store.pushpull("w", view, view).wait(), Says("'w' in step 1 holds 70000"));
}

TEST_CASE("a large key's first slice reaches the exchange before its last has left the device") {
  std::promise<void> release;
  std::promise<void> exchanging;
  // The first stream to work is the outward one, which zeroes its flags and then has the two
  // downloads.
  const auto stop_before_second = [copies = std::make_shared<std::atomic<int>>(),
                                   outward = std::make_shared<std::thread::id>(),
                                   held = release.get_future().share()] {
    if (*copies == 0) *outward = std::this_thread::get_id();
    if (std::this_thread::get_id() == *outward && ++*copies == 3) held.wait();
  };
  const auto device = make_cpu_device({0, 1, false, stop_before_second});
  std::vector<float> values(2 * kSliceElements, 1);
  std::vector<std::uint32_t> sent;
  PipelineRig rig({}, [&](const std::vector<Transfer>& transfers) {
    sent.push_back(transfers.at(0).slice);
    rig.pipeline.on_finished({transfers.at(0).id()});
    if (sent.size() == 1) exchanging.set_value();
  });
  rig.keys.add(std::vector<KeyInit>{{"w", values}});
  const MutableTensorView view(values.data(), values.size(), DType::kFloat32, device.get());
  const Ticket ticket = rig.pipeline.submit(rig.keys.pushpull({{"w", view, view}}));
  const auto first_left = exchanging.get_future().wait_for(std::chrono::seconds(60));
  release.set_value();
  ticket.wait();
  CHECK(first_left == std::future_status::ready);
  CHECK(sent == std::vector<std::uint32_t>{0, 1});
}

// Notes which pages are pinned.
class PinningDevice final : public Device {
 public:
  std::string name() const override { return "pinning"; }
  bool shares_host_memory() const override { return false; }
  Memory allocate(std::size_t /*bytes*/) override { return nullptr; }
  std::unique_ptr<Stream> make_stream() override { return nullptr; }
  std::unique_ptr<Event> make_event() override { return nullptr; }
  Operations& operations() override { fail("it computes nothing"); }

  Memory pin(std::span<std::byte> host) override {
    for (std::size_t at = 0; at < host.size(); at += ::getpagesize()) pages.insert(&host[at]);
    return nullptr;
  }

  std::multiset<const std::byte*> pages;
};

TEST_CASE("each page under the ranges is pinned once and no other") {
  const std::size_t page = ::getpagesize();
  const Mapping memory = Mapping::anonymous(64 * page);
  Random random(GENERATE(range(0, 20)));
  PinningDevice device;
  PinnedPages pinned;
  std::set<const std::byte*> expected;
  for (int call = 0; call < 6; ++call) {
    std::vector<std::span<std::byte>> ranges;
    while (ranges.size() < 3) {
      const std::size_t first = random.below(60 * page);
      const std::size_t last = first + random.below(4 * page);
      ranges.push_back(memory.bytes().subspan(first, last - first + 1));
      for (std::size_t number = first / page; number <= last / page; ++number) {
        expected.insert(&memory.bytes()[number * page]);
      }
    }
    pinned.cover(device, ranges);
    REQUIRE(std::ranges::equal(device.pages, expected));
  }
}

TEST_CASE("a caller's array shares no page with a staging array") {
  Arena arena([](std::uint32_t, std::size_t bytes) { return Mapping::anonymous(bytes); });
  Random random(1);
  std::map<std::uintptr_t, Arena::Use> uses;  // by page
  for (int i = 0; i < 200; ++i) {
    const auto use = static_cast<Arena::Use>(random.below(2));
    const std::span<float> array = arena.allocate(1 + random.below(2000), use);
    for (const float* end : {&array.front(), &array.back()}) {
      const auto page = reinterpret_cast<std::uintptr_t>(end) / ::getpagesize();
      REQUIRE(uses.try_emplace(page, use).first->second == use);
    }
  }
}

}  // namespace
}  // namespace paceline
