#include "worker/nn/replica.h"

#include <algorithm>
#include <cmath>
#include <limits>
#include <numeric>

#include "common/base/random.h"
#include "tests/support/catch.h"
#include "worker/device/cpu/cpu_device.h"
#include "worker/nn/initializer.h"
#include "worker/nn/networks.h"

namespace paceline {
namespace {

constexpr int kSamples = 4;
constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

// A replica with random weights and four random samples.
struct Rig {
  explicit Rig(const NetworkOptions& network, int batch = kSamples, int threads = 1,
               bool trains = true)
      : graph(build_network(network)),
        weights(graph.parameter_floats()),
        gradients(weights.size()),
        images(kSamples * graph.input().size()),
        device(make_cpu_device({.threads = threads})),
        replica(*device, graph,
                {.batch = batch,
                 .weights = weights.data(),
                 .gradients = trains ? gradients.data() : nullptr,
                 .mean = std::vector<float>(graph.input().channels, 128),
                 .deviation = std::vector<float>(graph.input().channels, 64),
                 .trains = trains}),
        stream(device->make_stream()) {
    initialize_parameters(graph, {.scheme = "xavier"}, weights);
    Random random(1);
    for (std::uint8_t& pixel : images) pixel = static_cast<std::uint8_t>(random.bits());
  }

  void begin(int live, bool training = true) {
    replica.begin({.training = training,
                   .live = live,
                   .images = images.data(),
                   .labels = labels.data(),
                   .sample_seeds = seeds.data(),
                   .metrics = &metrics});
  }

  double loss(int live = kSamples, bool training = true) {
    begin(live, training);
    for (std::size_t i = 0; i < graph.layers().size(); ++i) replica.forward(*stream, i);
    stream->synchronize();
    return metrics.loss;
  }

  std::vector<float> step(int live = kSamples) {
    loss(live);
    for (std::size_t i = graph.layers().size(); i-- > 0;) replica.backward(*stream, i);
    stream->synchronize();
    return gradients;
  }

  Graph graph;
  std::vector<float> weights;
  std::vector<float> gradients;
  std::vector<std::uint8_t> images;
  std::vector<std::int32_t> labels = {2, 0, 1, 2};
  std::vector<std::uint64_t> seeds = {5, 6, 7, 8};
  BatchMetrics metrics;
  std::unique_ptr<Device> device;
  Replica replica;
  std::unique_ptr<Stream> stream;
};

NetworkOptions any_small_network() {
  return GENERATE(
      NetworkOptions{"mlp", 0, {1, 8, 8}, 3}, NetworkOptions{"lenet", 0, {1, 16, 18}, 3},
      NetworkOptions{"convnet", 0, {1, 12, 12}, 3, 0.25F},
      NetworkOptions{"resnet", 14, {3, 12, 12}, 3}, NetworkOptions{"resnet18", 0, {3, 40, 36}, 3});
}

TEST_CASE("the loss changes along each parameter's gradient as the gradient predicts") {
  Rig rig(any_small_network());
  const std::vector<float> gradients = rig.step();
  for (const Parameter& parameter : rig.graph.parameters()) {
    if (is_running_statistic(parameter.kind) || parameter.name == "bn_data_gamma") continue;
    CAPTURE(rig.graph.name(), parameter.name);
    const float* gradient = &gradients[parameter.offset];
    float* weights = &rig.weights[parameter.offset];
    const std::vector<float> original(weights, weights + parameter.count);
    const double squares = std::inner_product(gradient, gradient + parameter.count, gradient, 0.0);
    REQUIRE(squares > 0);
    // Moves the weights far enough that the loss should change by `change`.
    const auto loss_after = [&](double change) {
      for (std::size_t i = 0; i < parameter.count; ++i) {
        weights[i] = static_cast<float>(original[i] + change * gradient[i] / squares);
      }
      return rig.loss();
    };
    constexpr double kChange = 5e-4;
    CHECK(loss_after(kChange) - loss_after(-kChange) == Approx(2 * kChange).epsilon(0.05));
    std::ranges::copy(original, weights);
  }
}

TEST_CASE("a short batch gives the bytes of a replica that was planned for it") {
  const NetworkOptions network = any_small_network();
  Rig roomy(network);
  const std::vector<float> full = roomy.step();
  for (const int live : {3, 1}) {
    CAPTURE(network.name, live);
    CHECK((roomy.step(live) == Rig(network, live).step(live)));
  }
  CHECK((roomy.step() == full));
}

TEST_CASE("equal runs on equal numbers of threads give equal bytes") {
  const NetworkOptions network = any_small_network();
  CHECK((Rig(network, kSamples, 3).step() == Rig(network, kSamples, 3).step()));
}

TEST_CASE("a layer needs its parameters only from its own forward to its own backward") {
  Rig rig(any_small_network());
  const std::vector<float> expected = rig.step();
  const std::vector<float> weights = rig.weights;
  const std::vector<float> poison(weights.size(), kNan);
  std::vector<float> collected(weights.size());
  const auto copy_layer = [&](std::size_t layer, const std::vector<float>& from,
                              std::vector<float>& to) {
    for (const std::size_t index : rig.graph.layers()[layer].parameters) {
      const Parameter& parameter = rig.graph.parameters()[index];
      rig.stream->copy(&from[parameter.offset], &to[parameter.offset],
                       parameter.count * sizeof(float));
    }
  };

  std::ranges::fill(rig.weights, kNan);
  std::ranges::fill(rig.gradients, kNan);
  rig.begin(kSamples);
  for (std::size_t i = 0; i < rig.graph.layers().size(); ++i) {
    copy_layer(i, weights, rig.weights);
    rig.replica.forward(*rig.stream, i);
  }
  for (std::size_t i = rig.graph.layers().size(); i-- > 0;) {
    rig.replica.backward(*rig.stream, i);
    copy_layer(i, rig.gradients, collected);
    copy_layer(i, poison, rig.weights);
  }
  rig.begin(1, false);  // queued work must keep its own pass
  rig.stream->synchronize();
  CHECK((collected == expected));
}

TEST_CASE("outside training a sample's logits depend on neither its batch nor the plan") {
  const NetworkOptions network = any_small_network();
  Rig trainer(network);
  Rig evaluator(network, 1, 1, false);
  trainer.loss(kSamples, false);
  evaluator.loss(1, false);
  for (int c = 0; c < network.classes; ++c) {
    const float expected = static_cast<const float*>(trainer.replica.logits())[c];
    CHECK(expected != 0);
    CHECK(static_cast<const float*>(evaluator.replica.logits())[c] ==
          Approx(expected).margin(1e-5));
  }
}

TEST_CASE("a replica that cannot fit is an error") {
  // Its activations are beyond a 47-bit address space, however much the system overcommits.
  CHECK_THROWS_WITH(Rig({"convnet", 0, {1, 200, 200}, 3}, 1 << 24), Says("out of memory"));
}

}  // namespace
}  // namespace paceline
