// The networks of MXNet's image-classification example, under its parameter names.

#include "common/base/error.h"
#include "worker/nn/architectures.h"
#include "worker/nn/graph_builder.h"

namespace paceline {
namespace {

constexpr auto kTanh = Activation::kTanh;
constexpr BatchNorm kNormRelu{.epsilon = 2e-5F, .relu = true};

// Images up to these heights get three stages, and a stem that keeps their size.
constexpr int kThreeStageHeight = 28;
constexpr int kSmallStemHeight = 32;
constexpr int kMaxDepth = 2000;

ResNetStages choose_stages(int depth, int height) {
  const std::string problem = depth == 0 ? "resnet needs --num-layers"
                                         : fmt::format("resnet has no form with {} layers", depth);
  if (height > kThreeStageHeight) {
    if (const auto stages = imagenet_stages(depth)) return *stages;
    fail<UsageError>(
        "{}.\nFor images higher than {} pixels, --num-layers is 18, 34, 50, 101, 152, 200 or 269.",
        problem, kThreeStageHeight);
  }
  const bool bottleneck = depth >= 164;
  const int step = bottleneck ? 9 : 6;
  if (depth < 8 || depth > kMaxDepth || (depth - 2) % step != 0) {
    fail<UsageError>(
        "{}.\nFor images up to {} pixels high, --num-layers is 6n+2 below 164 (8, 14, 20, "
        "...), or 9n+2 from 164 to {}.",
        problem, kThreeStageHeight, kMaxDepth);
  }
  return {bottleneck, 16, bottleneck ? std::vector{64, 128, 256} : std::vector{16, 32, 64},
          std::vector(3, (depth - 2) / step)};
}

struct Unit {
  std::string prefix;
  int width = 0;
  int stride = 1;
  bool bottleneck = false;
  bool projects = false;
};

std::size_t preactivation_unit(GraphBuilder& net, std::size_t input, const Unit& unit) {
  const std::string& p = unit.prefix;
  const std::size_t activated = net.batch_norm(p + "bn1", input, kNormRelu);
  std::size_t x = 0;
  if (unit.bottleneck) {
    x = net.convolution(p + "conv1", activated, {unit.width / 4, {1}});
    x = net.batch_norm(p + "bn2", x, kNormRelu);
    x = net.convolution(p + "conv2", x, {unit.width / 4, {3, unit.stride, 1}});
    x = net.batch_norm(p + "bn3", x, kNormRelu);
    x = net.convolution(p + "conv3", x, {unit.width, {1}});
  } else {
    x = net.convolution(p + "conv1", activated, {unit.width, {3, unit.stride, 1}});
    x = net.batch_norm(p + "bn2", x, kNormRelu);
    x = net.convolution(p + "conv2", x, {unit.width, {3, 1, 1}});
  }
  const std::size_t shortcut =
      unit.projects ? net.convolution(p + "sc", activated, {unit.width, {1, unit.stride}}) : input;
  return net.add(p + "add", x, shortcut);
}

}  // namespace

Graph build_mlp(const NetworkOptions& options) {
  GraphBuilder net(options.name, Naming::kMxnet, options.input);
  std::size_t x = net.dense("fc1", GraphBuilder::kImages, {128, kRelu});
  x = net.dense("fc2", x, {64, kRelu});
  return net.finish(net.dense("fc3", x, {options.classes}));
}

// MXNet's script leaves these layers unnamed, so they have its automatic names.
Graph build_lenet(const NetworkOptions& options) {
  GraphBuilder net(options.name, Naming::kMxnet, options.input);
  std::size_t x = net.convolution("convolution0", GraphBuilder::kImages, {20, {5}, true, kTanh});
  x = net.max_pool("pooling0", x, {2, 2});
  x = net.convolution("convolution1", x, {50, {5}, true, kTanh});
  x = net.max_pool("pooling1", x, {2, 2});
  x = net.dense("fullyconnected0", x, {500, kTanh});
  return net.finish(net.dense("fullyconnected1", x, {options.classes}));
}

Graph build_alexnet(const NetworkOptions& options) {
  const float rate = options.dropout.value_or(kDefaultDropout);
  GraphBuilder net(options.name, Naming::kMxnet, options.input);
  std::size_t x = net.convolution("conv1", GraphBuilder::kImages, {96, {11, 4}, true, kRelu});
  x = net.max_pool("pool1", net.local_response_norm("lrn1", x), {3, 2});
  x = net.convolution("conv2", x, {256, {5, 1, 2}, true, kRelu});
  x = net.max_pool("pool2", net.local_response_norm("lrn2", x), {3, 2});
  x = net.convolution("conv3", x, {384, {3, 1, 1}, true, kRelu});
  x = net.convolution("conv4", x, {384, {3, 1, 1}, true, kRelu});
  x = net.convolution("conv5", x, {256, {3, 1, 1}, true, kRelu});
  x = net.max_pool("pool3", x, {3, 2});
  x = net.dropout("dropout1", net.dense("fc1", x, {4096, kRelu}), rate);
  x = net.dropout("dropout2", net.dense("fc2", x, {4096, kRelu}), rate);
  return net.finish(net.dense("fc3", x, {options.classes}));
}

Graph build_resnet_v2(const NetworkOptions& options) {
  const ResNetStages stages = choose_stages(options.num_layers, options.input.height);
  GraphBuilder net(options.name, Naming::kMxnet, options.input);
  std::size_t x = net.batch_norm("bn_data", GraphBuilder::kImages,
                                 {.epsilon = kNormRelu.epsilon, .fixed_scale = true});
  if (options.input.height <= kSmallStemHeight) {
    x = net.convolution("conv0", x, {stages.stem_width, {3, 1, 1}});
  } else {
    x = net.convolution("conv0", x, {stages.stem_width, {7, 2, 3}});
    x = net.max_pool("pool0", net.batch_norm("bn0", x, kNormRelu), {3, 2, 1});
  }
  for (std::size_t stage = 0; stage < stages.units.size(); ++stage) {
    for (int unit = 0; unit < stages.units[stage]; ++unit) {
      x = preactivation_unit(net, x,
                             {.prefix = fmt::format("stage{}_unit{}_", stage + 1, unit + 1),
                              .width = stages.widths[stage],
                              .stride = unit == 0 && stage > 0 ? 2 : 1,
                              .bottleneck = stages.bottleneck,
                              .projects = unit == 0});
    }
  }
  x = net.average_pool("pool1", net.batch_norm("bn1", x, kNormRelu), 1);
  return net.finish(net.dense("fc1", x, {options.classes}));
}

}  // namespace paceline
