#include "worker/nn/initializer.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/error_types.h"
#include "tests/support/catch.h"
#include "worker/nn/networks.h"
#include "worker/nn/orthogonal.h"

namespace paceline {
namespace {

struct Model {
  Model(const NetworkOptions& network, const InitOptions& options)
      : graph(build_network(network)), flat(graph.parameter_floats(), -9) {
    initialize_parameters(graph, options, flat);
  }

  double root_mean_square(const std::string& name) const {
    const auto found = std::ranges::find(graph.parameters(), name, &Parameter::name);
    REQUIRE(found != graph.parameters().end());
    const float* values = &flat[found->offset];
    return std::sqrt(std::inner_product(values, values + found->count, values, 0.0) /
                     static_cast<double>(found->count));
  }

  Graph graph;
  std::vector<float> flat;
};

NetworkOptions lenet() { return {"lenet", 0, {1, 28, 28}, 10}; }

TEST_CASE("each scheme gives weights its spread and leaves biases at zero") {
  // The second convolution has a fan-in of 500 and a fan-out of 1250.
  const std::vector<std::pair<std::string, double>> spreads = {
      {"default", std::sqrt(2.0 / 500)},
      {"xavier", std::sqrt(1.0 / 875)},
      {"msra", std::sqrt(2 / (1.0625 * 875))},
      {"orthogonal", 1.414 / std::sqrt(500.0)},
      {"normal", 0.01},
      {"uniform", 0.07 / std::sqrt(3.0)},
      {"one", 1},
      {"zero", 0}};
  CHECK(spreads.size() == initializer_names().size());
  for (const auto& spread : spreads) {
    CAPTURE(spread.first);
    const Model model(lenet(), {.scheme = spread.first});
    CHECK(model.root_mean_square("convolution1_weight") == Approx(spread.second).epsilon(0.02));
    CHECK(model.root_mean_square("convolution1_bias") == 0);
    CHECK(std::ranges::count(model.flat, -9.0F) == 0);
  }
}

TEST_CASE("a torchvision ResNet starts as torchvision starts it") {
  const Model model({"resnet18", 0, {3, 32, 32}, 1000}, {.zero_init_residual = true});
  CHECK(model.root_mean_square("layer2.0.conv1.weight") ==
        Approx(std::sqrt(2.0 / (128 * 9))).epsilon(0.02));
  CHECK(model.root_mean_square("fc.weight") == Approx(1 / std::sqrt(3.0 * 512)).epsilon(0.02));
  CHECK(model.root_mean_square("fc.bias") == Approx(1 / std::sqrt(3.0 * 512)).epsilon(0.1));
  CHECK(model.root_mean_square("layer2.0.bn1.weight") == 1);
  CHECK(model.root_mean_square("layer2.0.downsample.1.weight") == 1);
  CHECK(model.root_mean_square("layer2.0.bn2.weight") == 0);
  CHECK(model.root_mean_square("layer2.0.bn2.running_var") == 1);
  CHECK(model.root_mean_square("layer2.0.bn2.running_mean") == 0);
}

TEST_CASE("a pre-activation ResNet silences a branch by its last convolution") {
  const Model model({"resnet", 8, {3, 28, 28}, 10}, {.zero_init_residual = true});
  CHECK(model.root_mean_square("stage2_unit1_conv2_weight") == 0);
  CHECK(model.root_mean_square("stage2_unit1_bn2_gamma") == 1);
  CHECK(model.root_mean_square("stage2_unit1_sc_weight") > 0);
}

TEST_CASE("the seed alone decides the weights") {
  CHECK((Model(lenet(), {.seed = 1}).flat == Model(lenet(), {.seed = 1}).flat));
  CHECK((Model(lenet(), {.seed = 1}).flat != Model(lenet(), {.seed = 2}).flat));
}

TEST_CASE("an initializer that cannot apply is a usage error") {
  CHECK_THROWS_AS(Model(lenet(), {.scheme = "he"}), UsageError);
  CHECK_THROWS_WITH(Model(lenet(), {.scheme = "he"}), Says("default, xavier"));
  CHECK_THROWS_WITH(Model(lenet(), {.zero_init_residual = true}), Says("no residual blocks"));
}

TEST_CASE("an orthogonal matrix is dense and orthogonal along its shorter side") {
  const std::size_t rows = GENERATE(1, 11, 40);
  const std::size_t columns = GENERATE(1, 11, 301);
  std::vector<float> matrix(rows * columns);
  Random random(3);
  fill_orthogonal(matrix, rows, 2, random);
  CHECK(std::ranges::count(matrix, 0.0F) == 0);
  const auto at = [&](std::size_t vector, std::size_t i) {
    return rows <= columns ? matrix[vector * columns + i] : matrix[i * columns + vector];
  };
  for (std::size_t a = 0; a < std::min(rows, columns); ++a) {
    for (std::size_t b = 0; b <= a; ++b) {
      double product = 0;
      for (std::size_t i = 0; i < std::max(rows, columns); ++i) product += at(a, i) * at(b, i);
      REQUIRE(product == Approx(a == b ? 4 : 0).margin(1e-5));
    }
  }
}

}  // namespace
}  // namespace paceline
