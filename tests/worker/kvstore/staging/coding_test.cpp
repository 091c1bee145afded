// Coded values, from the kernels to a whole store, and what a worker holds for a checkpoint.

#include <hwy/targets.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <limits>

#include "common/base/random.h"
#include "common/tensor/codec.h"
#include "server/shard.h"
#include "tests/support/catch.h"
#include "tests/support/late_device.h"
#include "tests/support/messages.h"
#include "tests/worker/kvstore/pulled.h"
#include "tests/worker/kvstore/staging/pipeline_rig.h"
#include "worker/kvstore/exchange/client.h"
#include "worker/kvstore/kvstore.h"

namespace paceline {
namespace {

using Floats = std::vector<float>;
using Bits = std::vector<std::uint32_t>;

constexpr float kInfinity = std::numeric_limits<float>::infinity();
const GradientCompression kTwoBit{"2bit", 0.5F};

Bits bits_of(std::span<const float> values) {
  Bits bits;
  for (const float value : values) bits.push_back(std::bit_cast<std::uint32_t>(value));
  return bits;
}

// Multiples of 1/64 in [-1, 1], whose sums are exact.
Floats coarse_values(std::size_t count, Random& random) {
  Floats values(count);
  for (float& value : values) value = static_cast<float>(random.below(129)) / 64 - 1;
  return values;
}

Floats plainly_rounded(Floats values, DType type) {
  Floats narrowed(values.size());
  narrow(values, type, narrowed.data());
  widen(narrowed.data(), type, values);
  return values;
}

template <typename Body>
void on_every_instruction_set(Body body) {
  for (const auto target : hwy::SupportedAndGeneratedTargets()) {
    CAPTURE(hwy::TargetName(target));
    hwy::SetSupportedTargetsForTest(target);
    body();
  }
  hwy::SetSupportedTargetsForTest(0);
}

TEST_CASE("16-bit coding has the bits of the plain conversions on every instruction set") {
  const DType type = GENERATE(DType::kFloat16, DType::kBFloat16);
  // Every exponent and sign, at and beside the ties of both types, and of subnormal float16.
  Floats values;
  for (std::uint32_t top = 0; top < 0x10000; ++top) {
    for (const std::uint32_t low :
         {0U, 1U, 0xfffU, 0x1000U, 0x3000U, 0x7fffU, 0x8000U, 0xefffU, 0xf000U}) {
      values.push_back(std::bit_cast<float>(top << 16 | low));
    }
  }
  Floats expected_words(values.size() / 2);
  narrow(values, type, expected_words.data());
  const Bits expected = bits_of(plainly_rounded(values, type));
  on_every_instruction_set([&] {
    Floats words(expected_words.size());
    Floats got(values.size());
    CHECK(encode(values, type, words) == (type == DType::kBFloat16));
    CHECK((bits_of(words) == bits_of(expected_words)));
    decode(words, coding_of(type), 0, got);
    CHECK((bits_of(got) == expected));
    got = values;
    round_to(got, type, got);
    CHECK((bits_of(got) == expected));
  });
}

TEST_CASE("tails of every length are coded as bodies are and padded with zeros") {
  const DType type = GENERATE(DType::kFloat16, DType::kBFloat16);
  Random random(1);
  on_every_instruction_set([&] {
    for (std::size_t count = 1; count < 50; ++count) {
      Floats values(count);
      for (float& value : values) value = static_cast<float>(random.normal());
      Floats expected(coded_words(coding_of(type), count));
      narrow(values, type, expected.data());
      Floats words(expected.size(), 1);
      CHECK(encode(values, type, words));
      CHECK(bits_of(words) == bits_of(expected));
      Floats got(count);
      decode(words, coding_of(type), 0, got);
      CHECK(got == plainly_rounded(values, type));
      values[random.below(count)] = -65520;
      CHECK(encode(values, type, words) == (type == DType::kBFloat16));
    }
  });
}

TEST_CASE("2bit packs as MXNet does") {
  const Floats values{0.5F, -0.5F, 0.49F, 2, -0.49F, -3};
  on_every_instruction_set([&] {
    Floats residual(values.size());
    Floats word{1};
    REQUIRE(encode_two_bit(values, 1, 0.5F, residual, word));
    const std::array<std::uint8_t, 4> expected{0b11'10'00'11, 0b00'10'00'00, 0, 0};
    CHECK(std::memcmp(word.data(), expected.data(), expected.size()) == 0);
    CHECK(residual == Floats{0, 0, 0.49F, 1.5F, -0.49F, -2.5F});
    Floats got(values.size());
    decode(word, Coding::kTwoBit, 0.5F, got);
    CHECK(got == Floats{0.5F, -0.5F, 0, 0.5F, 0, -0.5F});
  });
}

TEST_CASE("what 2bit has sent and its residual add up to the true sum") {
  Random random(2);
  on_every_instruction_set([&] {
    for (const std::size_t count : {1, 15, 16, 17, 203}) {
      Floats residual(count);
      Floats unsent(count);
      Floats words(coded_words(Coding::kTwoBit, count));
      Floats sent(count);
      for (int round = 0; round < 20; ++round) {
        const Floats values = coarse_values(count, random);
        REQUIRE(encode_two_bit(values, 3, 0.75F, residual, words));
        decode(words, Coding::kTwoBit, 0.75F, sent);
        Floats expected(count);
        for (std::size_t i = 0; i < count; ++i) {
          unsent[i] += 3 * values[i];
          if (std::abs(unsent[i]) >= 0.75F) expected[i] = std::copysign(0.75F, unsent[i]);
          unsent[i] -= sent[i];
        }
        REQUIRE(sent == expected);
        REQUIRE(residual == unsent);
      }
    }
  });
}

TEST_CASE("a value that is not finite leaves the residual alone wherever it lies") {
  const float poison = GENERATE(NAN, kInfinity, -kInfinity, 3e38F);
  on_every_instruction_set([&] {
    for (std::size_t at = 0; at < 37; ++at) {
      Floats values(37, 1);
      values[at] = poison;
      Floats residual(values.size(), 0.25F);
      Floats words(3, 1);
      CHECK_FALSE(encode_two_bit(values, 2, 0.5F, residual, words));
      CHECK(residual == Floats(values.size(), 0.25F));
      decode(words, Coding::kTwoBit, 0.5F, values);
      CHECK(std::isnan(values[at]));
      CHECK(std::ranges::count(values, 0) == 36);
    }
  });
}

TEST_CASE("a wire type rounds pushes and pulls but not the weights or running statistics") {
  const DType type = GENERATE(DType::kFloat16, DType::kBFloat16);
  KVStore store({.type = GENERATE("local", "device"), .wire_type = type});
  const auto device = test::make_late_device(0, true);
  Floats start(20'001, 1 + 0x1p-13F);
  const std::vector<KeyInit> keys{
      {"w", {start.data(), start.size(), DType::kFloat32, device.get()}},
      {"variance", start, {}, Optimizer{.rule = UpdateRule::kRunningAverage}}};
  store.init(keys);
  store.set_optimizer({.learning_rate = 1});
  CHECK((pulled(store, "w", start.size()) == Floats(start.size(), 1)));
  CHECK((pulled(store, "variance", start.size()) == start));
  store.push("w", start);
  CHECK((pulled(store, "w", start.size()) == Floats(start.size(), 0x1p-13F)));
  Floats large(start.size(), 1e6F + 1);
  store.pushpull_in_place("variance", large).wait();
  CHECK((large == Floats(start.size(), 1e6F + 1)));
  store.close();
}

TEST_CASE("a value too large for float16 is named unless the loss scale may fall") {
  KVStore store({.type = "local", .wire_type = DType::kFloat16});
  const Floats zero{0};
  const Floats large{70'000};
  store.init("w", zero);
  CHECK(store.push("w", large, {.optimizer = Optimizer{.skips_overflow = true}}).overflowed());
  CHECK(pulled(store, "w", 1) == zero);
  store.init("large", large);
  if (GENERATE(false, true)) {
    CHECK_THROWS_WITH(store.push("w", large).wait(),
                      Says("'w'") && Says("70000") && Says("bfloat16"));
  } else {
    CHECK_THROWS_WITH(pulled(store, "large", 1),
                      Says("'large'") && Says("70000") && Says("bfloat16"));
  }
}

TEST_CASE("residuals do not depend on the loss scale and survive its overflows") {
  KVStore store({.type = "local", .compression = kTwoBit});
  const Floats zero{0};
  store.init("w", zero);
  const auto overflows = [&](float gradient, float scale) {
    Floats value{gradient * scale};
    const Optimizer optimizer{.learning_rate = -1, .rescale = 1 / scale, .skips_overflow = true};
    return store
        .push("w", value, {.weight = 4, .reduction = Reduction::kMean, .optimizer = optimizer})
        .overflowed();
  };
  CHECK_FALSE(overflows(0.0625F, 1024));
  CHECK(overflows(kInfinity, 1024));
  CHECK(pulled(store, "w", 1) == zero);
  CHECK_FALSE(overflows(0.0625F, 512));
  CHECK(pulled(store, "w", 1) == Floats{0.125F});
  const Floats bad{NAN};
  CHECK_THROWS_WITH(store.push("w", bad, {.optimizer = Optimizer{}}).wait(),
                    Says("NaN") && Says("key 'w' in step 3"));
}

TEST_CASE("compression that cannot be had is refused") {
  const auto device = test::make_late_device(0, true);
  KVStore store({.type = "device"});
  CHECK_THROWS_WITH(store.set_gradient_compression({"1bit"}),
                    Says("no gradient compression '1bit'"));
  for (const float threshold : {0.0F, -1.0F, kInfinity, NAN}) {
    CHECK_THROWS_WITH(store.set_gradient_compression({"2bit", threshold}), Says("positive number"));
  }
  Floats value{1};
  store.init("w", {value.data(), 1, DType::kFloat32, device.get()});
  CHECK_THROWS_WITH(store.set_gradient_compression(kTwoBit), Says("before init"));
}

// A pipeline with a client and a server, whose messages are delivered by hand.
struct Rig : PipelineRig {
  explicit Rig(const KeyTable::Rules& rules)
      : PipelineRig(rules, [this](const auto& transfers) { serve(transfers); }) {}
  ~Rig() override { pipeline.stop(); }

  void init(const KeyInit& key) {
    KeyTable::Added added = keys.add({&key, 1});
    client.declare(added.declaration);
    pipeline.submit(std::move(added.calls)).wait();
  }

  void serve(const std::vector<Transfer>& transfers) {
    for (const Transfer& transfer : transfers) client.start(transfer);
    while (auto request = client.next_request(0)) shard.receive(std::move(*request));
    shard.work(std::numeric_limits<std::uint64_t>::max());
    while (const auto reply = shard.next_reply(0)) pipeline.on_finished(client.receive(0, *reply));
  }

  Floats step(TensorView gradient, const Optimizer& optimizer) {
    Floats weights(gradient.count);
    pipeline.submit(keys.pushpull({{"w", gradient, weights, {.optimizer = optimizer}}})).wait();
    return weights;
  }

  void restore(const std::vector<States>& packets) {
    for (const States& packet : packets) pipeline.restore_state(packet, [] {});
  }

  Client client{test::welcome(0, 1, 1)};
  Shard shard{test::welcome(0, 1, 1)};
};

TEST_CASE("one worker takes over the residuals of several and sends all that they held") {
  Random random(3);
  const Floats zeros(5 * kChunkElements + 7);
  const Optimizer add{.learning_rate = -1};
  Floats owed(zeros.size());
  Rig heir({.compression = kTwoBit});
  heir.init({"w", zeros});
  for (int worker = 0; worker < 3; ++worker) {
    Rig rig({.compression = kTwoBit});
    rig.init({"w", zeros});
    const Floats gradient = coarse_values(zeros.size(), random);
    const Floats sent = rig.step(gradient, add);
    for (std::size_t i = 0; i < owed.size(); ++i) owed[i] += gradient[i] - sent[i];
    heir.restore(rig.pipeline.copy_state());
  }
  Floats held;
  for (const States& packet : heir.pipeline.copy_state()) {
    CHECK(packet.header.residual());
    for (const Payload& frame : packet.payloads)
      held.insert(held.end(), frame.values.begin(), frame.values.end());
  }
  CHECK((held == owed));
  heir.step(zeros, add);
  heir.step(zeros, add);
  for (float& value : owed) value = std::trunc(value * 2) / 2;
  CHECK((heir.step(zeros, add) == owed));
}

TEST_CASE("a key that lives on a device goes on from its saved state bit for bit") {
  const Optimizer optimizer = GENERATE(Optimizer{.momentum = 0.9F}, Optimizer{UpdateRule::kAdam});
  const auto device = test::make_late_device(0, false);
  Random random(4);
  const Floats values = coarse_values(5 * kChunkElements + 7, random);
  const TensorView on_device(values.data(), values.size(), DType::kFloat32, device.get());
  Rig first({.resident = true});
  Rig second({.resident = true});
  first.init({"w", on_device});
  second.init({"w", on_device});
  for (int step = 0; step < 3; ++step) first.step(on_device, optimizer);
  std::vector<States> saved = first.pipeline.copy_state();
  const Floats expected = first.step(on_device, optimizer);
  second.restore(saved);
  CHECK((second.step(on_device, optimizer) == expected));

  saved.back().header.set_chunks(0, 6);
  second.restore(saved);
  CHECK_THROWS_WITH(second.pipeline.copy_state(), Says("key 'w' does not fit"));
}

TEST_CASE("a frame that would overflow float16 is refused before it leaves") {
  Rig rig({.wire_type = DType::kFloat16});
  Floats values(3);
  rig.init({"w", values});
  values[2] = -1e5F;
  CHECK_THROWS_WITH(rig.step(values, {}),
                    Says("worker 0's gradient for key 'w' in step 0 holds -100000"));
}

}  // namespace
}  // namespace paceline
