// The distinct layers of whole networks at a training batch, where libraries choose other methods
// than for small arrays: their results, and their times.
//
// The batch is a few samples, each repeated equally often in a shuffled order. So the CPU computes
// only those few, and every sample of the batch is still compared.

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <utility>

#include "worker/nn/networks.h"
#include "worker/nn/replica.h"
#include "worker/selftest/check.h"
#include "worker/selftest/layer_reference.h"
#include "worker/train/config/settings.h"

namespace paceline::selftest {
namespace {

struct NetworkLayer {
  std::string name;
  KernelSpec spec;
  int count = 1;  // of its like in the network
};

// In forward order, and with the specs that training gives them.
std::vector<NetworkLayer> distinct_layers(const std::string& network, int batch, DType type) {
  Flags flags;
  flags.network = network;
  flags.benchmark = true;
  const Graph graph = build_network(choose_settings(flags, {}).network);
  const MemoryPlan plan = plan_memory(graph, true);
  std::vector<NetworkLayer> distinct;
  for (std::size_t i = 0; i < graph.layers().size(); ++i) {
    KernelSpec spec =
        with_test_settings(layer_spec(graph, plan, i, {.batch = batch, .type = type}));
    const std::string name =
        fmt::format("{}: {}", network, layer_name(spec.operation, spec.input, spec.accumulates));
    if (const auto like = std::ranges::find(distinct, name, &NetworkLayer::name);
        like != distinct.end()) {
      ++like->count;
    } else {
      distinct.push_back({name, std::move(spec)});
    }
  }
  return distinct;
}

// The least number from 4 on that divides the batch.
int distinct_samples(int batch) {
  int samples = std::min(batch, 4);
  while (batch % samples != 0) ++samples;
  return samples;
}

// Shuffled, so that an index that is off by a multiple of `samples` does not go unnoticed.
SampleOrder shuffled_repeats(int batch, int samples) {
  SampleOrder order(batch);
  Random random(11);
  for (int position = 0; position < batch; ++position) {
    order[position] = position % samples;
    std::swap(order[position], order[random.below(position + 1)]);
  }
  return order;
}

// Sums over repeated samples grow faster than those over different ones, and must fit float16.
void shrink_gradients(LayerValues& values, int repeats) {
  const int halvings = std::ilogb(repeats) / 2;
  for (Floats* gradient : {&values.output_gradient, &values.earlier_input_gradient}) {
    for (float& value : *gradient) value = std::ldexp(value, -halvings);
  }
}

// Turns the results for some samples into those for a batch that has each `repeats` times.
void repeat_results(LayerResults& results, const KernelSpec& spec, int repeats) {
  const auto scale = [&](const char* name, double factor) {
    if (!results.contains(name)) return;
    for (float& value : results.at(name)) value = static_cast<float>(value * factor);
  };
  for (const char* total : {"weight gradient", "bias gradient", "loss", "hits"}) {
    scale(total, repeats);
  }
  // The unbiased variance divides by one less than the number of pixels.
  const double pixels = static_cast<double>(spec.batch) * spec.input.height * spec.input.width;
  if (pixels > 1) scale("variance", (pixels - repeats) / (pixels - 1));
}

// For each element of `expected`, the value that is furthest from it among the sample's repeats.
Floats worst_repeats(const DeviceArray& batch, DType type, const SampleOrder& order, int samples,
                     const Floats& expected) {
  batch.check_margin();
  const std::size_t size = expected.size() / samples;
  Floats worst = expected;
  Floats wide(size);
  std::vector<std::byte> raw(size * size_of(type));
  std::vector<std::vector<std::byte>> compared(samples);
  for (std::size_t position = 0; position < order.size(); ++position) {
    batch.read(position * raw.size(), raw);
    // Repeats mostly have equal bytes, which is far quicker to see.
    std::vector<std::byte>& last = compared[order[position]];
    if (raw.empty() || (!last.empty() && std::memcmp(raw.data(), last.data(), raw.size()) == 0))
      continue;
    last = raw;
    widen(raw.data(), type, wide);
    for (std::size_t i = 0, at = order[position] * size; i < size; ++i, ++at) {
      const bool further = std::abs(wide[i] - expected[at]) > std::abs(worst[at] - expected[at]);
      if (further || std::isnan(wide[i])) worst[at] = wide[i];
    }
  }
  return worst;
}

Outcome compare_at_full_batch(Device& device, const NetworkLayer& layer) {
  const KernelSpec& spec = layer.spec;
  const int samples = distinct_samples(spec.batch);
  const int repeats = spec.batch / samples;
  KernelSpec few = spec;
  few.batch = samples;
  LayerReference reference(few);
  LayerValues values = reference.values(samples);
  shrink_gradients(values, repeats);
  LayerResults expected = reference.results(values, true);
  repeat_results(expected, spec, repeats);

  const SampleOrder order = shuffled_repeats(spec.batch, samples);
  const auto read = [&](const std::string& name, const DeviceArray& batch) {
    return worst_repeats(batch, spec.type, order, samples, expected.at(name));
  };
  const auto kernel = device.operations().prepare(spec);
  Comparison comparison(error_limit(spec.operation, spec.type));
  for (const auto& [name, got] :
       LayerRun(device, spec, values, true, order).results(*kernel, read)) {
    comparison.add(name, got, expected.at(name));
  }
  return with_method(comparison.outcome(), *kernel);
}

Outcome time_at_full_batch(Device& device, const NetworkLayer& layer) {
  const KernelSpec& spec = layer.spec;
  const int samples = distinct_samples(spec.batch);
  const auto kernel = device.operations().prepare(spec);
  const LayerTimes times = LayerRun(device, spec, LayerValues(spec, samples), true,
                                    shuffled_repeats(spec.batch, samples))
                               .times(*kernel);
  const double forward = times.forward.count() * 1000;
  const double backward = times.backward.count() * 1000;
  return with_method(
      {.detail =
           fmt::format("{} x ({:.3f} ms forward, {:.3f} backward)", layer.count, forward, backward),
       .figures = {{"count", layer.count}, {"forward_ms", forward}, {"backward_ms", backward}}},
      *kernel);
}

}  // namespace

void add_network_layer_checks(const Options& options, std::vector<Check>& checks) {
  const int batch = options.batch > 0 ? options.batch : options.gpus.empty() ? 8 : 128;
  const auto add = [&](const char* group, auto body) {
    for (const DType type : options.types) {
      for (const std::string& network : options.networks) {
        for (const NetworkLayer& layer : distinct_layers(network, batch, type)) {
          checks.push_back({group, type, layer.name, [=](TestDevices& tested) {
                              Device& device = *tested.open(Tuning::kFastest).front();
                              return device.operations().computes_in(type)
                                         ? body(device, layer)
                                         : unsupported(device, type);
                            }});
        }
      }
    }
  };
  add("real", compare_at_full_batch);
  add("time", time_at_full_batch);
}

}  // namespace paceline::selftest
