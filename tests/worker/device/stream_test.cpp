#include <array>
#include <chrono>
#include <future>
#include <limits>
#include <thread>

#include "common/base/error_types.h"
#include "tests/support/catch.h"
#include "tests/worker/device/kernel_rig.h"

namespace paceline::test {
namespace {

std::unique_ptr<Device> late_device() {
  return make_cpu_device(
      {.before_work = [] { std::this_thread::sleep_for(std::chrono::milliseconds(20)); }});
}

TEST_CASE("calls return before their work runs and the work runs in order") {
  std::promise<void> gate;
  const auto device =
      make_cpu_device({.before_work = [open = gate.get_future().share()] { open.wait(); }});
  std::array values = {7, 0, 0};
  const auto stream = device->make_stream();
  stream->copy(&values[0], &values[1], sizeof(int));
  stream->copy(&values[1], &values[2], sizeof(int));
  stream->zero(&values[1], sizeof(int));
  CHECK(values == std::array{7, 0, 0});
  gate.set_value();
  stream->synchronize();
  CHECK(values == std::array{7, 0, 7});
}

TEST_CASE("an event holds a stream of another device until its point") {
  const auto slow = late_device();
  const auto fast = make_cpu_device({.index = 1});
  std::array values = {7, 0, 0};
  const auto event = slow->make_event();
  const auto producer = slow->make_stream();
  const auto consumer = fast->make_stream();
  producer->copy(&values[0], &values[1], sizeof(int));
  producer->record(*event);
  consumer->wait(*event);
  // Recording again, on an idle stream, must not release the earlier wait.
  slow->make_stream()->record(*event);
  consumer->copy(&values[1], &values[2], sizeof(int));
  consumer->synchronize();
  CHECK(values[2] == 7);
}

TEST_CASE("the host can wait through an event or a callback or destruction") {
  const auto device = late_device();
  std::array values = {1, 1, 1};
  const auto event = device->make_event();
  auto stream = device->make_stream();
  event->synchronize();  // never recorded, so neither of these blocks
  stream->wait(*event);

  stream->zero(&values[0], sizeof(int));
  stream->record(*event);
  event->synchronize();
  CHECK(values[0] == 0);

  int seen = -1;
  stream->zero(&values[1], sizeof(int));
  stream->then([&](const std::string&) { seen = values[1]; });
  stream->zero(&values[2], sizeof(int));
  stream.reset();
  CHECK(seen == 0);
  CHECK(values[2] == 0);
}

TEST_CASE("a failure skips later arithmetic and reaches callbacks and waiting streams") {
  const auto broken = make_cpu_device({.before_work = [] { throw Error("broken"); }});
  const auto healthy = make_cpu_device({});
  int value = 1;
  std::string reported;
  const auto event = broken->make_event();
  const auto first = broken->make_stream();
  const auto second = healthy->make_stream();
  first->zero(&value, sizeof value);
  first->record(*event);
  second->wait(*event);
  second->zero(&value, sizeof value);
  second->then([&](const std::string& failure) { reported = failure; });
  CHECK_THROWS_WITH(second->synchronize(), "broken");
  CHECK(reported == "broken");
  CHECK(value == 1);
}

TEST_CASE("a sum adds terms of any type in order") {
  const DType type = GENERATE(DType::kFloat32, DType::kFloat16, DType::kBFloat16);
  constexpr std::size_t kCount = 5003;
  const auto device = make_cpu_device({});
  const auto stream = device->make_stream();
  std::array<std::vector<float>, 3> values;
  std::vector<Memory> stored;
  std::vector<const void*> terms;
  for (std::vector<float>& term : values) {
    term = random_floats(kCount, stored.size());
    stored.push_back(device->allocate(kCount * size_of(type)));
    terms.push_back(stored.back().get());
    stream->narrow(term.data(), type, stored.back().get(), kCount, nullptr);
    stream->synchronize();
    widen(terms.back(), type, term);
  }
  std::vector<float> total(kCount);
  stream->sum(terms, type, 0.3F, total.data(), kCount);
  stream->synchronize();
  for (std::size_t i = 0; i < kCount; ++i) {
    REQUIRE(total[i] == (values[0][i] + values[1][i] + values[2][i]) * 0.3F);
  }
}

TEST_CASE("an update is skipped while its flag is set and still writes its output") {
  const auto device = late_device();
  float weight = 1;
  float output = 0;
  const float gradient = 8;
  std::uint32_t flag = 1;
  const WeightUpdate update{.step = prepare_update({.learning_rate = 0.25F}, 1),
                            .count = 1,
                            .weights = &weight,
                            .gradient = &gradient,
                            .factor = 0.25F,
                            .nonfinite = &flag,
                            .output = &output};
  const auto stream = device->make_stream();
  stream->update({&update, 1});
  stream->synchronize();
  CHECK(output == 1);
  stream->update({&update, 1});
  stream->zero(&flag, sizeof flag);
  stream->update({&update, 1});
  stream->synchronize();
  CHECK(weight == 0.5F);
  CHECK(output == 0.5F);
}

TEST_CASE("memory is aligned and an impossible request is an error") {
  const auto device = make_cpu_device({});
  for (const std::size_t bytes : {1, 1000, 5 << 20}) {
    CHECK(reinterpret_cast<std::uintptr_t>(device->allocate(bytes).get()) % 64 == 0);
  }
  CHECK_THROWS_WITH(device->allocate(std::size_t{1} << 62), Says("out of memory"));
  CHECK_THROWS_WITH(device->allocate(std::numeric_limits<std::size_t>::max()),
                    Says("out of memory"));
}

}  // namespace
}  // namespace paceline::test
