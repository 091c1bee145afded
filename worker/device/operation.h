#pragma once

// The ten operations that networks are made of, as plain descriptions. Activations are NHWC.

#include <cstdint>
#include <string>
#include <variant>

#include "worker/image_shape.h"

namespace paceline {

// Applied to an operation's result, in the same pass.
enum class Activation : std::uint8_t { kNone, kRelu, kTanh };

// A square window. The output's side is rounded down.
struct Window {
  int size = 1;
  int stride = 1;
  int padding = 0;
};

// Turns the pass's 8-bit images into (pixel - mean) / deviation, by channel. It has no backward.
struct Normalize {};

// Weights are OHWI.
struct Convolution {
  int channels = 0;
  Window window;
  bool bias = false;
  Activation activation = Activation::kNone;
};

// Weights are (units, the input's elements in memory order). There is always a bias.
struct Dense {
  int units = 0;
  Activation activation = Activation::kNone;
};

// relu(weight * (input - mean) / sqrt(variance + epsilon) + bias + addend), by channel.
struct BatchNorm {
  float epsilon = 1e-5F;
  bool relu = false;
  bool adds = false;         // whether there is an addend
  bool fixed_scale = false;  // the weight counts as 1, and its gradient is zero
};

// input + addend.
struct Add {};

// Padding never wins.
struct MaxPool {
  Window window;
};

// Output i of n along a side of length s averages [floor(i * s / n), ceil((i + 1) * s / n)).
struct AdaptiveAveragePool {
  int side = 1;
};

// input / (k + alpha / size * the sum of squares over `size` neighbouring channels)^beta.
struct LocalResponseNorm {
  int size = 5;
  float alpha = 1e-4F;
  float beta = 0.75F;
  float k = 2;
};

// In training, zeroes a share `rate` of the elements and scales the rest by 1 / (1 - rate). The
// choice depends only on the sample's seed, `salt` and the element's place within its sample.
struct Dropout {
  float rate = 0.5F;
  std::uint64_t salt = 0;
};

// Softmax and cross-entropy against the pass's labels. It writes the pass's metrics, and has
// neither an output nor an output gradient.
struct SoftmaxLoss {};

using Operation = std::variant<Normalize, Convolution, Dense, BatchNorm, Add, MaxPool,
                               AdaptiveAveragePool, LocalResponseNorm, Dropout, SoftmaxLoss>;

// Which of its activations an operation's backward may read, on any device.
struct BackwardReads {
  bool input = false;
  bool output = false;
};

BackwardReads backward_reads(const Operation& operation);

// The size of the result for one sample. Empty for the loss.
ImageShape output_shape(const Operation& operation, ImageShape input);

// How many weights and biases an operation has, and whether it takes an addend. Batch norm's two
// running statistics are each as many as its biases.
struct OperandCounts {
  std::size_t weights = 0;
  std::size_t biases = 0;
  bool statistics = false;
  bool addend = false;
};

OperandCounts count_operands(const Operation& operation, ImageShape input);

// In one sample's forward pass. Only convolutions and dense layers count: the rest is under 1%.
double multiply_adds(const Operation& operation, ImageShape input);

// Such as "convolution 3x3/2 pad 1 to 64, bias, relu, on 32x56x56".
std::string summarize(const Operation& operation, ImageShape input);

}  // namespace paceline
