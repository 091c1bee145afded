// Sums over the devices and broadcasts to them, through NCCL and each path of the store.

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <deque>
#include <numeric>

#include "common/base/units.h"
#include "common/program/member_config.h"
#include "worker/kvstore/kvstore.h"
#include "worker/selftest/check.h"
#include "worker/selftest/device_array.h"

namespace paceline::selftest {
namespace {

// Keys that adjoin, one of an odd size, and one larger than the store's scratch memory.
constexpr std::array<std::size_t, 4> kSizes{64, 4096, (1 << 21) + 48, 1001};
constexpr std::size_t kTotal = std::accumulate(kSizes.begin(), kSizes.end(), std::size_t{0});

struct Path {
  const char* name;
  const char* store;
  bool resident;
};

struct DeviceBuffers {
  Device* device;
  DType type;
  std::unique_ptr<Stream> stream = device->make_stream();
  std::unique_ptr<Event> ready = device->make_event();
  DeviceArray gradients{*device, *stream, type, kTotal};
  DeviceArray weights{*device, *stream, DType::kFloat32, Floats(kTotal)};

  MutableTensorView view(const DeviceArray& array, DType of, std::size_t first,
                         std::size_t count) const {
    return {array.data<std::byte>() + first * size_of(of), count, of, device, ready.get()};
  }
};

Outcome exchange(const std::vector<Device*>& devices, const Path& path, DType type) {
  std::vector<DeviceBuffers> all;
  for (Device* device : devices) all.push_back({device, type});
  std::vector<DeviceArray> sources;
  KVStore store({.type = path.store});
  store.set_optimizer({.learning_rate = 0.5F});
  Floats expected(kTotal);
  const DeviceBuffers& root = all.front();
  for (const std::size_t size : kSizes) {
    store.init(size, path.resident ? TensorView(root.view(root.weights, DType::kFloat32, 0, size))
                                   : TensorView(expected.data(), size));
  }

  Comparison comparison(0);
  for (std::uint64_t round = 0; round < 2; ++round) {
    for (std::size_t index = 0; index < all.size(); ++index) {
      const Floats values = random_values(kTotal, derive_seed(round, index));
      for (std::size_t i = 0; i < kTotal; ++i) expected[i] -= values[i] / 2;
      sources.emplace_back(*devices[index], *all[index].stream, type, values);
    }
    // The values are still on their way when the store is called, as they are in training.
    for (std::size_t index = 0; index < all.size(); ++index) {
      const DeviceBuffers& buffers = all[index];
      buffers.stream->copy(sources[round * all.size() + index].data(), buffers.gradients.data(),
                           kTotal * size_of(type));
      buffers.stream->record(*buffers.ready);
    }
    std::vector<PushPull> bucket;
    std::size_t first = 0;
    for (const std::size_t size : kSizes) {
      PushPull& item = bucket.emplace_back(PushPull{size});
      for (const DeviceBuffers& buffers : all) {
        item.values.push_back(buffers.view(buffers.gradients, type, first, size));
        item.outputs.push_back(buffers.view(buffers.weights, DType::kFloat32, first, size));
      }
      first += size;
    }
    store.pushpull(std::move(bucket)).wait();
    for (const DeviceBuffers& buffers : all) {
      comparison.add(buffers.device->name(), buffers.weights.values(), expected);
    }
  }
  return comparison.outcome(fmt::format("{} devices", devices.size()));
}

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

// NCCL's own sum and broadcast. A group of one GPU moves nothing between cards, but still finds,
// loads and calls the library.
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

void add_reduction_checks(const Options& options, std::vector<Check>& checks) {
  checks.push_back({"reduce", DType::kFloat32, "NCCL sums and broadcasts",
                    [on_gpus = !options.gpus.empty()](TestDevices& tested) -> Outcome {
                      if (!on_gpus) return {Outcome::kSkipped, "it needs a GPU"};
                      return sum_and_broadcast(distinct_devices(tested.open(Tuning::kFastest)));
                    }});
  // A deterministic run never uses NCCL.
  for (const Tuning tuning : {Tuning::kFastest, Tuning::kDeterministic}) {
    const bool copies = tuning == Tuning::kDeterministic;
    if (copies && options.gpus.size() < 2) continue;
    for (const Path& path : {Path{"summed and updated on the devices", "device", true},
                             Path{"summed on the devices, updated on the host", "device", false},
                             Path{"summed and updated on the host", "local", false}}) {
      for (const DType type : options.types) {
        checks.push_back(
            {"reduce", type, fmt::format("{}{}", path.name, copies ? ", by copies" : ""),
             [=](TestDevices& tested) { return exchange(tested.open(tuning, 2), path, type); }});
      }
    }
  }
}

}  // namespace paceline::selftest
