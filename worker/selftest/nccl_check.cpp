// NCCL's own sum and broadcast, in a group of the distinct GPUs. A group of one GPU moves nothing
// between cards, but still finds, loads and calls the library.

#include <fmt/format.h>

#include <algorithm>
#include <deque>

#include "common/base/units.h"
#include "common/program/member_config.h"
#include "worker/selftest/check.h"
#include "worker/selftest/device_array.h"

namespace paceline::selftest {
namespace {

// NCCL refuses the same GPU twice.
std::vector<Device*> distinct_devices(const std::vector<Device*>& devices) {
  std::vector<Device*> distinct;
  for (Device* device : devices) {
    if (std::ranges::count(distinct, device->name(), &Device::name) == 0)
      distinct.push_back(device);
  }
  return distinct;
}

Outcome without_group() {
  for (const char* variable : {"PACELINE_NCCL", "PACELINE_PEER_ACCESS"}) {
    if (environment_variable(variable) == "0") {
      return {Outcome::kSkipped, fmt::format("{} is 0, so copies stand in", variable)};
    }
  }
  return {Outcome::kFellBack, "it did not start, so copies stand in; a warning has the cause"};
}

Outcome sum_and_broadcast(const std::vector<Device*>& devices) {
  constexpr std::size_t kCount = (1 << 18) + 3;
  const std::unique_ptr<DeviceGroup> group = devices.front()->make_group(devices);
  if (!group) return without_group();

  std::deque<DeviceArray> addends;
  std::deque<DeviceArray> totals;
  // After the arrays, so that their work ends before those are freed.
  std::vector<std::unique_ptr<Stream>> owned;
  std::vector<Stream*> streams;
  std::vector<const void*> terms;
  std::vector<void*> copies;
  Floats expected(kCount);
  for (Device* device : devices) {
    Stream& stream = *owned.emplace_back(device->make_stream());
    const Floats values = random_values(kCount, streams.size());
    std::ranges::transform(expected, values, expected.begin(), std::plus());
    streams.push_back(&stream);
    terms.push_back(addends.emplace_back(*device, stream, DType::kFloat32, values).data());
    copies.push_back(totals.emplace_back(*device, stream, DType::kFloat32, kCount).data());
  }
  group->reduce(streams, terms, totals.front().data<float>(), kCount);
  group->broadcast(streams, copies, kCount * sizeof(float));

  Comparison comparison(0);
  for (std::size_t i = 0; i < devices.size(); ++i) {
    comparison.add(devices[i]->name(), totals[i].values(), expected);
  }
  return comparison.outcome("a group of " + format_count(devices.size(), "GPU"));
}

}  // namespace

void add_nccl_check(const Options& options, std::vector<Check>& checks) {
  checks.push_back({"reduce", DType::kFloat32, "NCCL sums and broadcasts",
                    [on_gpus = !options.gpus.empty()](TestDevices& tested) -> Outcome {
                      if (!on_gpus) return {Outcome::kSkipped, "it needs a GPU"};
                      return sum_and_broadcast(distinct_devices(tested.open(Tuning::kFastest)));
                    }});
}

}  // namespace paceline::selftest
