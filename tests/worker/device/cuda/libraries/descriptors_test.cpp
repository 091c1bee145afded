// Asks the real cuDNN, which needs no driver for this.

#include "worker/device/cuda/libraries/descriptors.h"

#include <array>

#include "tests/support/catch.h"
#include "tests/worker/device/cuda/real_cudnn.h"
#include "worker/nn/networks.h"

namespace paceline::cuda {
namespace {

constexpr int kBatch = 256;

// Samples, channels, height and width.
using Sides = std::array<int, 4>;

// What the product never calls.
struct CudnnReaders {
  static constexpr const char* kProduct = "cuDNN";
  void* library = cudnn_library().library;

  PACELINE_LIBRARY_FUNCTION(cudnnGetLRNDescriptor);
  PACELINE_LIBRARY_FUNCTION(cudnnGetTensorNdDescriptor);
  PACELINE_LIBRARY_FUNCTION(cudnnGetTensorSizeInBytes);
};

Sides sides_of(ImageShape shape) { return {kBatch, shape.channels, shape.height, shape.width}; }

void check_tensor(const TensorDescriptor& tensor, DType type, const Sides& expected) {
  cudnnDataType_t element{};
  Sides sides{};
  Sides strides{};
  int rank = 0;
  std::size_t bytes = 0;
  check(CudnnReaders().cudnnGetTensorNdDescriptor(tensor.get(), 4, &element, &rank, sides.data(),
                                                  strides.data()),
        "cudnnGetTensorNdDescriptor");
  check(CudnnReaders().cudnnGetTensorSizeInBytes(tensor.get(), &bytes),
        "cudnnGetTensorSizeInBytes");
  const auto [n, c, h, w] = expected;
  CHECK(sides == expected);
  CHECK(bytes == size_of(type) * n * c * h * w);
  CHECK((element == CUDNN_DATA_BFLOAT16) == (type == DType::kBFloat16));
  if (n > 1) CHECK(strides == Sides{h * w * c, 1, w * c, c});
}

void check_layer(const Graph& graph, const Layer& layer, DType type) {
  const ImageShape input = graph.layers()[layer.inputs.front()].output;
  const TensorDescriptor tensor = describe_tensor(type, kBatch, input);
  check_tensor(tensor, type, sides_of(input));
  CHECK(output_shape(layer.operation, input) == layer.output);
  if (std::holds_alternative<BatchNorm>(layer.operation)) {
    check_tensor(describe_norm_parameters(tensor), DType::kFloat32, {1, input.channels, 1, 1});
  } else if (const auto* lrn = std::get_if<LocalResponseNorm>(&layer.operation)) {
    unsigned size = 0;
    double alpha = 0;
    double beta = 0;
    double k = 0;
    check(CudnnReaders().cudnnGetLRNDescriptor(describe_lrn(*lrn).get(), &size, &alpha, &beta, &k),
          "cudnnGetLRNDescriptor");
    CHECK(std::array<double, 4>{1.0 * size, alpha, beta, k} ==
          std::array<double, 4>{1.0 * lrn->size, lrn->alpha, lrn->beta, lrn->k});
  }
}

TEST_CASE("cuDNN gives every layer of every network the shape that the graph does") {
  open_real_cudnn();
  const DType type = GENERATE(DType::kFloat32, DType::kFloat16, DType::kBFloat16);
  const ImageShape image = GENERATE(ImageShape{3, 224, 224}, ImageShape{1, 99, 131});
  for (const std::string& name : network_names()) {
    const Graph graph = build_network({name, name == "resnet" ? 50 : 0, image, 1000});
    for (const Layer& layer : graph.layers()) {
      CAPTURE(name, layer.name, name_of(type), image.height);
      if (!layer.inputs.empty()) check_layer(graph, layer, type);
    }
  }
}

}  // namespace
}  // namespace paceline::cuda
