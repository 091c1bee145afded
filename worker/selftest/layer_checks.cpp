// Every operation on the first device against a CPU device in float32: a full batch, a short one,
// and one outside training.

#include "worker/selftest/check.h"
#include "worker/selftest/layer_reference.h"

namespace paceline::selftest {
namespace {

constexpr int kBatch = 6;
constexpr int kShortBatch = 3;
constexpr auto kRelu = Activation::kRelu;
constexpr auto kTanh = Activation::kTanh;

struct Case {
  Operation operation;
  ImageShape input;
  bool accumulates = false;
};

// The kinds of layer that the networks have, with channels that do and do not fill a pack.
std::vector<Case> cases() {
  return {{Normalize{}, {3, 12, 12}},
          {Normalize{}, {1, 7, 5}},
          {Convolution{16, {7, 2, 3}}, {3, 22, 20}},
          {Convolution{16, {11, 4, 2}, true, kRelu}, {3, 35, 35}},
          {Convolution{20, {5}, true, kTanh}, {1, 14, 14}},
          {Convolution{50, {5}, true, kTanh}, {20, 8, 8}, true},
          {Convolution{32, {3, 1, 1}, true, kRelu}, {32, 9, 8}},
          {Convolution{32, {3, 2, 1}}, {16, 10, 10}, true},
          {Convolution{64, {1}}, {32, 7, 7}, true},
          {Convolution{32, {1, 2}}, {64, 8, 8}},
          {Convolution{32, {1, 2}}, {64, 8, 8}, true},
          {Dense{128, kRelu}, {16, 3, 3}},
          {Dense{50, kTanh}, {35, 1, 1}},
          {Dense{10}, {128, 1, 1}},
          {BatchNorm{}, {32, 14, 14}},
          {BatchNorm{.relu = true}, {32, 14, 14}},
          {BatchNorm{.relu = true}, {64, 5, 5}, true},
          {BatchNorm{.relu = true, .adds = true}, {64, 9, 9}},
          {BatchNorm{.relu = true, .adds = true}, {6, 9, 9}},
          {BatchNorm{.epsilon = 2e-5F, .fixed_scale = true}, {3, 16, 16}},
          {Add{}, {16, 5, 5}},
          {Add{}, {3, 5, 5}},
          {MaxPool{{3, 2, 1}}, {16, 12, 11}},
          {MaxPool{{3, 2}}, {32, 13, 13}},
          {MaxPool{{2, 2}}, {50, 9, 8}},
          {AdaptiveAveragePool{1}, {64, 7, 7}},
          {AdaptiveAveragePool{6}, {16, 8, 11}},
          {AdaptiveAveragePool{7}, {5, 2, 2}},
          // Far stronger than a network's, whose effect would hide below the rounding.
          {LocalResponseNorm{.alpha = 4}, {24, 5, 5}},
          {Dropout{0.5F, 7}, {100, 1, 1}},
          {SoftmaxLoss{}, {1000, 1, 1}},
          {SoftmaxLoss{}, {10, 1, 1}}};
}

// Whether a GPU has more than one way to compute it.
bool is_tuned(const Operation& op) {
  return std::holds_alternative<Convolution>(op) || std::holds_alternative<BatchNorm>(op) ||
         std::holds_alternative<LocalResponseNorm>(op);
}

Outcome compare(Device& device, const Case& layer, DType type) {
  if (!device.operations().computes_in(type)) return unsupported(device, type);
  const ImageShape output = output_shape(layer.operation, layer.input);
  const KernelSpec spec =
      with_test_settings({layer.operation, layer.input, output, kBatch, type, layer.accumulates});
  LayerReference reference(spec);
  const auto kernel = device.operations().prepare(spec);

  Comparison comparison(error_limit(layer.operation, type));
  struct Kind {
    const char* prefix;
    int live;
    bool training;
  };
  for (const Kind& kind : {Kind{"", kBatch, true}, Kind{"a short batch's ", kShortBatch, true},
                           Kind{"validation's ", kBatch, false}}) {
    const LayerValues values = reference.values(kind.live);
    const LayerResults expected = reference.results(values, kind.training);
    for (const auto& [name, got] : LayerRun(device, spec, values, kind.training).results(*kernel)) {
      comparison.add(kind.prefix + name, got, expected.at(name));
    }
  }
  return with_method(comparison.outcome(), *kernel);
}

}  // namespace

void add_layer_checks(const Options& options, std::vector<Check>& checks) {
  for (const Tuning tuning : {Tuning::kDeterministic, Tuning::kLibrary}) {
    const bool tuned = tuning == Tuning::kLibrary;
    for (const DType type : options.types) {
      for (const Case& layer : cases()) {
        if (tuned && (options.gpus.empty() || !is_tuned(layer.operation))) continue;
        checks.push_back({tuned ? "tuned" : "layer", type,
                          layer_name(layer.operation, layer.input, layer.accumulates),
                          [=](TestDevices& tested) {
                            return compare(*tested.open(tuning).front(), layer, type);
                          }});
      }
    }
  }
}

}  // namespace paceline::selftest
