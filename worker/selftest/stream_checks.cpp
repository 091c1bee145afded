// A stream's own arithmetic, on every device, against the host's.

#include <algorithm>
#include <array>
#include <cstring>
#include <limits>

#include "common/base/mapping.h"
#include "common/tensor/update_kernels.h"
#include "worker/selftest/check.h"
#include "worker/selftest/device_array.h"

namespace paceline::selftest {
namespace {

constexpr DType kWide = DType::kFloat32;
// No multiple of any block or pack.
constexpr std::size_t kCount = 70'001;

using Body = void (*)(Device&, Stream&, DType, Comparison&);

bool is_set(const DeviceArray& flag) {
  return flag.raw() != std::vector<std::byte>(sizeof(std::uint32_t));
}

void check_sum(Device& device, Stream& stream, DType type, Comparison& comparison) {
  // More terms than one kernel takes.
  constexpr int kTerms = 11;
  std::vector<DeviceArray> arrays;
  std::vector<const void*> terms;
  Floats expected(kCount);
  for (int term = 0; term < kTerms; ++term) {
    const Floats values = random_values(kCount, term);
    for (std::size_t i = 0; i < kCount; ++i) expected[i] += values[i] / 4;
    terms.push_back(arrays.emplace_back(device, stream, type, values).data());
  }
  const DeviceArray total(device, stream, kWide, kCount);
  stream.sum(terms, type, 0.25F, total.data<float>(), kCount);
  comparison.add(device.name(), total.values(), expected);
}

void check_narrow(Device& device, Stream& stream, DType type, Comparison& comparison) {
  for (const std::size_t count : {kCount, std::size_t{4096}}) {
    Floats values = random_values(count, 1);
    for (std::size_t i = 0; i < count; ++i) values[i] *= 1 + static_cast<float>(i % 997) / 1024;
    const DeviceArray from(device, stream, kWide, values);
    const DeviceArray to(device, stream, type, count);
    const DeviceArray flag(device, stream, kWide, Floats{0});
    const auto is_too_large = [&](const DeviceArray& array) {
      stream.narrow(array.data<float>(), type, to.data(), count, flag.data<std::uint32_t>());
      return is_set(flag);
    };
    if (is_too_large(from)) fail("{} took a value that fits float16 for too large", device.name());
    comparison.add(device.name(), to.values(), DeviceArray(device, stream, type, values).values());
    values.back() = -70'000;
    if (!is_too_large(DeviceArray(device, stream, kWide, values))) {
      fail("{} missed a value that is too large for float16", device.name());
    }
  }
}

// The store copies tensors that adjoin as one, although they may have been pinned one by one.
void check_copy(Device& device, Stream& stream, DType type, Comparison& comparison) {
  constexpr std::size_t kQuarter = std::size_t{1} << 16;
  const Mapping pages = Mapping::anonymous(4 * kQuarter);
  const std::span<std::byte> host = pages.bytes();
  const std::array pins{device.pin(host.subspan(kQuarter, kQuarter)),
                        device.pin(host.subspan(2 * kQuarter, kQuarter))};
  const Floats values = random_values(host.size() / size_of(type), 1);
  const DeviceArray from(device, stream, type, values);
  const DeviceArray to(device, stream, type, values.size());
  stream.copy(from.data(), host.data(), host.size());
  stream.synchronize();
  stream.copy(host.data(), to.data(), host.size());
  comparison.add(device.name(), to.values(), values);

  // Half of the values, in rows that lie apart on the host and do not start at the ranges' edges.
  constexpr std::size_t kRow = kQuarter / 8;
  const std::size_t rows = host.size() / (2 * kRow) - 1;
  const DeviceArray half(device, stream, type, rows * kRow / size_of(type));
  stream.copy_rows(from.data(), &host[3 * kRow / 2], {rows, kRow, kRow, 2 * kRow});
  stream.synchronize();
  stream.copy_rows(&host[3 * kRow / 2], half.data(), {rows, kRow, 2 * kRow, kRow});
  comparison.add("rows on " + device.name(), half.values(),
                 std::span(values).first(rows * kRow / size_of(type)));
}

// The weights, the gradient and two moments, on the host and on the device, with an output.
struct UpdatedArrays {
  UpdatedArrays(Device& device, Stream& stream, DType type, std::size_t count)
      : host{random_values(count, 1), random_values(count, 2), Floats(count), Floats(count)},
        weights(device, stream, kWide, host[0]),
        gradient(device, stream, type, host[1]),
        first(device, stream, kWide, host[2]),
        second(device, stream, kWide, host[3]),
        output(device, stream, type, count),
        flag(device, stream, kWide, Floats{0}),
        update{.count = count,
               .weights = weights.data<float>(),
               .first_moment = first.data<float>(),
               .second_moment = second.data<float>(),
               .gradient = gradient.data(),
               .gradient_type = type,
               .factor = 0.5F,
               .nonfinite = flag.data<std::uint32_t>(),
               .output = output.data(),
               .output_type = type,
               .clip = 0.75F} {
    for (float& value : host[1]) value = value * update.factor * update.clip;
  }

  bool flagged() const { return is_set(flag); }

  std::array<Floats, 4> host;
  DeviceArray weights, gradient, first, second, output, flag;
  WeightUpdate update;
};

void check_update(Device& device, Stream& stream, DType type, Comparison& comparison) {
  const std::array<std::pair<const char*, Optimizer>, 7> rules{{
      {"assignment", {UpdateRule::kAssign}},
      {"plain sgd", {UpdateRule::kSgd, 0.1F, 0, 0.01F}},
      {"sgd", {UpdateRule::kSgd, 0.1F, 0.9F, 0.01F}},
      {"nag", {UpdateRule::kNag, 0.1F, 0.9F, 0.01F}},
      {"adam", {UpdateRule::kAdam, 0.1F, 0, 0.01F}},
      {"adamw", {UpdateRule::kAdamW, 0.1F, 0, 0.01F}},
      {"running average", {UpdateRule::kRunningAverage, 0, 0.9F}},
  }};
  // More arrays than one launch takes.
  std::vector<UpdatedArrays> all;
  for (const std::size_t count :
       {kCount, std::size_t{1}, std::size_t{33}, std::size_t{128}, std::size_t{1000}}) {
    for (std::size_t rule = 0; rule < rules.size(); ++rule)
      all.emplace_back(device, stream, type, count);
  }
  for (int number = 1; number <= 2; ++number) {
    std::vector<WeightUpdate> updates;
    for (UpdatedArrays& arrays : all) {
      auto& [w, g, m, v] = arrays.host;
      arrays.update.step = prepare_update(rules[updates.size() % rules.size()].second, number);
      apply_update(arrays.update.step, {w.data(), g.data(), m.data(), v.data(), w.size()});
      updates.push_back(arrays.update);
    }
    stream.update(updates);
  }
  for (std::size_t i = 0; i < all.size(); ++i) {
    const std::string name = fmt::format("{} on {}", rules[i % rules.size()].first, device.name());
    if (all[i].flagged()) fail("{} took a finite gradient for one that is not", name);
    const Floats weights = all[i].weights.values();
    comparison.add(name, weights, all[i].host[0]);
    comparison.add("the output of " + name, all[i].output.values(),
                   DeviceArray(device, stream, type, weights).values());
  }
}

void check_skip(Device& device, Stream& stream, DType type, Comparison& comparison) {
  for (const float bad : {HUGE_VALF, std::numeric_limits<float>::quiet_NaN()}) {
    UpdatedArrays spoiled(device, stream, type, kCount);
    const UpdatedArrays sound(device, stream, type, 100);
    spoiled.host[1].back() = bad;
    const DeviceArray gradient(device, stream, type, spoiled.host[1]);
    spoiled.update.gradient = gradient.data();
    stream.update(std::array{spoiled.update, sound.update});
    if (!spoiled.flagged()) fail("{} missed {} in a gradient", device.name(), bad);
    if (sound.flagged() || sound.weights.values() == sound.host[0]) {
      fail("{} skipped the update of another array", device.name());
    }
    comparison.add(device.name(), spoiled.weights.values(), spoiled.host[0]);
    comparison.add("the output on " + device.name(), spoiled.output.values(), spoiled.host[0]);
  }
}

// A step's norm must have the bits that a server would find.
void check_squares(Device& device, Stream& stream, DType type, Comparison& /*comparison*/) {
  constexpr float kFactor = 3e33F;  // whose square is beyond float32
  std::vector<DeviceArray> arrays;
  std::vector<DeviceArray> results;
  std::vector<SquareSum> sums;
  // More arrays than one launch takes, and some in float32 among them.
  for (std::size_t number = 0; number < 100; ++number) {
    const std::size_t count = number % 33 == 0 ? kCount : number;
    const DType own = number % 4 == 1 ? kWide : type;
    arrays.emplace_back(device, stream, own, random_values(count, number));
    results.emplace_back(device, stream, kWide, 2 * count_square_blocks(count) * kPartialSquares);
    sums.push_back({arrays.back().data(), own, kFactor, count, results.back().data<double>()});
  }
  stream.sum_squares(sums);
  for (std::size_t number = 0; number < sums.size(); ++number) {
    const Floats values = arrays[number].values();
    std::vector<double> expected(count_square_blocks(values.size()) * kPartialSquares);
    for (std::size_t i = 0; i < values.size(); ++i) {
      const double value = values[i] * kFactor;
      expected[i / kSquareBlock * kPartialSquares + i % kPartialSquares] += value * value;
    }
    if (!std::ranges::equal(results[number].raw(), std::as_bytes(std::span(expected)))) {
      fail("{} found a wrong sum of the squares of {} values", device.name(), values.size());
    }
  }
}

Check on_every_device(DType type, const char* name, double limit, Body body) {
  return {"stream", type, name, [=](TestDevices& tested) {
            Comparison comparison(limit);
            for (Device* device : tested.open(Tuning::kDeterministic)) {
              body(*device, *device->make_stream(), type, comparison);
            }
            return comparison.outcome();
          }};
}

}  // namespace

void add_stream_checks(const Options& options, std::vector<Check>& checks) {
  for (const DType type : options.types) {
    checks.push_back(on_every_device(type, "sum", 0, check_sum));
    checks.push_back(on_every_device(type, "rounding", 0, check_narrow));
    checks.push_back(on_every_device(type, "every update rule", 1e-5, check_update));
    checks.push_back(on_every_device(type, "an update that overflows", 0, check_skip));
    checks.push_back(on_every_device(type, "squares for a norm", 0, check_squares));
  }
  checks.push_back(on_every_device(kWide, "copies across pinned ranges", 0, check_copy));
}

}  // namespace paceline::selftest
