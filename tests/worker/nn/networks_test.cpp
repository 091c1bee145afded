#include "worker/nn/networks.h"

#include <algorithm>
#include <limits>
#include <nlohmann/json.hpp>
#include <set>

#include "common/base/error_types.h"
#include "tests/support/catch.h"
#include "worker/nn/describe.h"

namespace paceline {
namespace {

constexpr ImageShape square(int side) { return {3, side, side}; }

const Parameter& named(const Graph& graph, const std::string& name) {
  const auto found = std::ranges::find(graph.parameters(), name, &Parameter::name);
  REQUIRE(found != graph.parameters().end());
  return *found;
}

TEST_CASE("networks have the published numbers of trainable tensors and parameters") {
  struct Case {
    NetworkOptions options;
    std::size_t tensors;
    std::size_t parameters;
  };
  const std::vector<Case> cases = {
      {{"resnet", 152, square(224), 1000}, 463, 60'185'262},
      {{"resnet", 152, square(32), 10}, 461, 58'148'944},
      {{"resnet", 152, square(28), 10}, 460, 2'411'296},
      {{"resnet", 110, square(28), 10}, 334, 1'730'784},
      {{"resnet", 20, square(28), 10}, 64, 272'544},
      {{"resnet", 50, square(224), 1000}, 157, 25'549'486},
      {{"resnet", 18, square(224), 1000}, 61, 11'691'950},
      {{"alexnet", 0, square(224), 1000}, 16, 50'844'008},
      {{"alexnet", 0, square(227), 1000}, 16, 62'378'344},
      {{"mlp", 0, {1, 28, 28}, 10}, 6, 109'386},
      {{"lenet", 0, {1, 28, 28}, 10}, 8, 431'080},
      {{"resnet18", 0, square(224), 1000}, 62, 11'689'512},
      {{"resnet34", 0, square(224), 1000}, 110, 21'797'672},
      {{"resnet50", 0, square(224), 1000}, 161, 25'557'032},
      {{"resnet101", 0, square(224), 1000}, 314, 44'549'160},
      {{"resnet152", 0, square(224), 1000}, 467, 60'192'808},
      {{"vgg16", 0, square(224), 1000}, 32, 138'357'544},
      {{"vgg16", 0, square(32), 1000}, 32, 138'357'544},
      {{"alexnet-tv", 0, square(224), 1000}, 16, 61'100'840},
      {{"alexnet-tv", 0, square(63), 1000}, 16, 61'100'840},
  };
  for (const Case& expected : cases) {
    CAPTURE(expected.options.name, expected.options.num_layers, expected.options.input.height);
    const Graph graph = build_network(expected.options);
    std::size_t tensors = 0;
    std::size_t parameters = 0;
    for (const Parameter& parameter : graph.parameters()) {
      if (is_running_statistic(parameter.kind)) continue;
      ++tensors;
      parameters += parameter.count;
    }
    CHECK(tensors == expected.tensors);
    CHECK(parameters == expected.parameters);
  }
}

TEST_CASE("parameters have unique names and lie aligned in forward order") {
  for (const std::string& name : network_names()) {
    CAPTURE(name);
    const Graph graph = build_network({name, name == "resnet" ? 50 : 0, {3, 97, 120}, 7});
    CHECK(graph.classes() == 7);
    std::set<std::string> names;
    std::size_t end = 0;
    std::size_t layer = 0;
    for (const Parameter& parameter : graph.parameters()) {
      REQUIRE(names.insert(parameter.name).second);
      REQUIRE(parameter.offset % 16 == 0);
      REQUIRE(parameter.offset >= end);
      REQUIRE(parameter.layer >= layer);
      REQUIRE_NOTHROW(validate(parameter.layout));
      end = parameter.offset + parameter.count;
      layer = parameter.layer;
    }
    CHECK(end <= graph.parameter_floats());
  }
}

TEST_CASE("parameters carry the names and file shapes of their home framework") {
  const Graph resnet = build_network({"resnet50", 0, square(224), 1000});
  CHECK(shape_in_file(named(resnet, "conv1.weight").layout) == Shape{64, 3, 7, 7});
  CHECK(named(resnet, "layer2.0.downsample.1.running_mean").counter_name ==
        "layer2.0.downsample.1.num_batches_tracked");

  const Graph v2 = build_network({"resnet", 50, square(224), 1000});
  CHECK(shape_in_file(named(v2, "stage1_unit1_sc_weight").layout) == Shape{256, 64, 1, 1});
  CHECK(named(v2, "bn_data_moving_mean").counter_name.empty());

  const Graph alexnet = build_network({"alexnet", 0, square(224), 1000});
  CHECK(named(alexnet, "fc1_weight").layout ==
        TensorLayout{{4096, 5, 5, 256}, {0, 3, 1, 2}, {4096, 6400}});
}

TEST_CASE("options that cannot work are usage errors that name the cause") {
  const std::vector<std::pair<NetworkOptions, std::string>> cases = {
      {{"resnet5O", 0, square(224), 10}, "no network 'resnet5O'.\nChoose --network from mlp"},
      {{"resnet", 0, square(224), 10}, "needs --num-layers"},
      {{"resnet", 110, square(32), 10}, "18, 34, 50"},
      {{"resnet", 21, square(28), 10}, "6n+2"},
      {{"resnet", 170, square(28), 10}, "9n+2"},
      {{"resnet", -4, square(28), 10}, "no form with -4 layers"},
      {{"resnet", 9'000'002, square(28), 10}, "to 2000"},
      {{"resnet18", 50, square(224), 10}, "depth is fixed"},
      {{"vgg16", 0, square(28), 10}, "28x28 are too small for vgg16"},
      {{"alexnet-tv", 0, {3, 224, 62}, 10}, "at layer features.12"},
      {{"mlp", 0, square(0), 10}, "height of the images"},
      {{"mlp", 0, square(70'000), 10}, "to 65536"},
      {{"mlp", 0, square(28), 0}, "number of classes"},
      {{"vgg16", 0, square(224), 10, 1.0F}, "below 1"},
      {{"vgg16", 0, square(224), 10, std::numeric_limits<float>::quiet_NaN()}, "below 1"},
      {{"resnet18", 0, square(224), 10, 0.5F}, "no dropout layer"},
  };
  for (const auto& refused : cases) {
    CHECK_THROWS_AS(build_network(refused.first), UsageError);
    CHECK_THROWS_WITH(build_network(refused.first), Says(refused.second));
  }
}

TEST_CASE("the dropout option overrides the rate and zero removes the layers") {
  const auto rates = [](std::optional<float> dropout) {
    const Graph graph = build_network({"alexnet", 0, square(224), 10, dropout});
    std::vector<float> found;
    for (const Layer& layer : graph.layers()) {
      if (const auto* op = std::get_if<Dropout>(&layer.operation)) found.push_back(op->rate);
    }
    return found;
  };
  CHECK(rates({}) == std::vector{0.5F, 0.5F});
  CHECK(rates(0.1F) == std::vector{0.1F, 0.1F});
  CHECK(rates(0.0F).empty());
}

TEST_CASE("the description gives each layer's inputs and attributes and parameters") {
  const Graph graph = build_network({"resnet18", 0, square(64), 10});
  const auto layers = nlohmann::json::parse(describe_json(graph));
  REQUIRE(layers.size() == graph.layers().size());
  CHECK(layers[1] == nlohmann::json::parse(R"({
    "name": "conv1", "type": "convolution", "activation": "none", "size": 7, "stride": 2,
    "padding": 3, "inputs": ["input"], "output": [64, 32, 32],
    "parameters": {"weight": "conv1.weight"}})"));
  CHECK(layers[7]["inputs"] == std::vector<std::string>{"layer1.0.conv2", "maxpool"});
  CHECK(layers[7]["epsilon"] == 1e-5);
  CHECK(layers[7]["parameters"]["running_variance"] == "layer1.0.bn2.running_var");
}

}  // namespace
}  // namespace paceline
