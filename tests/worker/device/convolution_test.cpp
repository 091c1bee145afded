// All the convolution algorithms against the definition.

#include <cmath>

#include "common/base/random.h"
#include "tests/support/catch.h"
#include "tests/worker/device/kernel_rig.h"

namespace paceline::test {
namespace {

struct Reference {
  std::vector<double> output, input_gradient, weight_gradient;
};

// Call before backward: an accumulating kernel starts from the rig's input gradient.
Reference by_definition(const KernelRig& rig) {
  const Window window = std::get<Convolution>(rig.spec.operation).window;
  const ImageShape in = rig.spec.input;
  const ImageShape out = rig.spec.output;
  Reference result{std::vector<double>(rig.output.size()),
                   std::vector<double>(rig.values.input.size()),
                   std::vector<double>(rig.values.weight.size())};
  if (rig.spec.accumulates)
    result.input_gradient.assign(rig.gradients.input.begin(), rig.gradients.input.end());
  const int taps = window.size * window.size;
  for (int o = 0; o < std::ssize(rig.output); ++o) {
    const int pixel = o / out.channels;
    const int sample = pixel / out.width / out.height;
    for (int tap = 0; tap < taps; ++tap) {
      const int y =
          pixel / out.width % out.height * window.stride - window.padding + tap / window.size;
      const int x = pixel % out.width * window.stride - window.padding + tap % window.size;
      if (y < 0 || y >= in.height || x < 0 || x >= in.width) continue;
      for (int c = 0; c < in.channels; ++c) {
        const int i = ((sample * in.height + y) * in.width + x) * in.channels + c;
        const int w = (o % out.channels * taps + tap) * in.channels + c;
        result.output[o] += double{rig.values.input[i]} * rig.values.weight[w];
        result.input_gradient[i] += double{rig.output_gradient[o]} * rig.values.weight[w];
        result.weight_gradient[w] += double{rig.output_gradient[o]} * rig.values.input[i];
      }
    }
  }
  return result;
}

double relative_error(const std::vector<float>& actual, const std::vector<double>& expected) {
  double error = 0;
  double size = 1e-30;
  for (std::size_t i = 0; i < expected.size(); ++i) {
    error += std::pow(actual[i] - expected[i], 2);
    size += expected[i] * expected[i];
  }
  return std::sqrt(error / size);
}

void check_convolution(const KernelSpec& spec, int live, int threads) {
  const Window window = std::get<Convolution>(spec.operation).window;
  CAPTURE(window.size, window.stride, window.padding, spec.input.channels, spec.input.height,
          spec.input.width, spec.output.channels, spec.accumulates, live, threads);
  KernelRig rig(spec, live, threads);
  if (spec.accumulates) rig.gradients.input = random_floats(rig.values.input.size(), 9);
  const Reference expected = by_definition(rig);
  rig.forward();
  rig.backward();
  CHECK(relative_error(rig.output, expected.output) < 3e-6);
  CHECK(relative_error(rig.gradients.input, expected.input_gradient) < 3e-6);
  CHECK(relative_error(rig.gradients.weight, expected.weight_gradient) < 3e-6);
}

TEST_CASE("convolutions of random shapes match the definition in both directions") {
  const std::vector<Window> windows = {{1}, {1, 2},    {3, 1, 1}, {3, 1, 1}, {3, 2, 1},
                                       {5}, {5, 1, 2}, {7, 2, 3}, {11, 4, 2}};
  const std::vector<int> channels = {1, 3, 20, 32, 48, 64, 80};
  Random random(1);
  const auto between = [&](int low, int high) {
    return low + static_cast<int>(random.below(high - low + 1));
  };
  for (int round = 0; round < 150; ++round) {
    const Window window = windows[random.below(windows.size())];
    const int smallest = window.size - 2 * window.padding;
    const ImageShape input{channels[random.below(channels.size())], smallest + between(0, 9),
                           smallest + between(0, 9)};
    const Convolution convolution{channels[random.below(channels.size())], window};
    const KernelSpec spec = spec_for(convolution, input, between(0, 1) == 1);
    const int live = between(1, 3);
    check_convolution(spec, live, between(1, 3));
  }
}

TEST_CASE("convolutions that are worked in several blocks match the definition") {
  const int threads = GENERATE(1, 2);
  const bool accumulates = GENERATE(false, true);
  check_convolution(spec_for(Convolution{48, {3, 1, 1}}, {32, 21, 18}, accumulates), 3, threads);
  check_convolution(spec_for(Convolution{4, {3, 2, 1}}, {64, 57, 56}, accumulates), 3, threads);
}

}  // namespace
}  // namespace paceline::test
