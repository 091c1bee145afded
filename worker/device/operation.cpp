#include "worker/device/operation.h"

#include <fmt/core.h>

namespace paceline {
namespace {

ImageShape slide(ImageShape input, const Window& window, int channels) {
  const int slack = 2 * window.padding - window.size;
  return {channels, (input.height + slack) / window.stride + 1,
          (input.width + slack) / window.stride + 1};
}

std::string text_of(const Window& window) {
  return fmt::format("{0}x{0}/{1} pad {2}", window.size, window.stride, window.padding);
}

const char* text_of(Activation activation) {
  if (activation == Activation::kNone) return "";
  return activation == Activation::kRelu ? ", relu" : ", tanh";
}

struct Summary {
  std::string operator()(const Normalize& /*op*/) const { return "normalize"; }
  std::string operator()(const Convolution& op) const {
    return fmt::format("convolution {} to {}{}{}", text_of(op.window), op.channels,
                       op.bias ? ", bias" : "", text_of(op.activation));
  }
  std::string operator()(const Dense& op) const {
    return fmt::format("dense to {}{}", op.units, text_of(op.activation));
  }
  std::string operator()(const BatchNorm& op) const {
    return fmt::format("batch norm{}{}{}", op.fixed_scale ? ", fixed scale" : "",
                       op.adds ? ", add" : "", op.relu ? ", relu" : "");
  }
  std::string operator()(const Add& /*op*/) const { return "add"; }
  std::string operator()(const MaxPool& op) const { return "max pool " + text_of(op.window); }
  std::string operator()(const AdaptiveAveragePool& op) const {
    return fmt::format("average pool to {0}x{0}", op.side);
  }
  std::string operator()(const LocalResponseNorm& op) const {
    return fmt::format("local response norm over {}", op.size);
  }
  std::string operator()(const Dropout& op) const { return fmt::format("dropout {}", op.rate); }
  std::string operator()(const SoftmaxLoss& /*op*/) const { return "softmax loss"; }
};

}  // namespace

BackwardReads backward_reads(const Operation& operation) {
  if (const auto* convolution = std::get_if<Convolution>(&operation)) {
    return {.input = true, .output = convolution->activation != Activation::kNone};
  }
  if (const auto* dense = std::get_if<Dense>(&operation)) {
    return {.input = true, .output = dense->activation != Activation::kNone};
  }
  if (const auto* norm = std::get_if<BatchNorm>(&operation)) {
    return {.input = true, .output = norm->relu};
  }
  if (std::holds_alternative<MaxPool>(operation) ||
      std::holds_alternative<LocalResponseNorm>(operation)) {
    return {.input = true, .output = true};
  }
  return {.input = std::holds_alternative<SoftmaxLoss>(operation)};
}

ImageShape output_shape(const Operation& operation, ImageShape input) {
  if (const auto* op = std::get_if<Convolution>(&operation)) {
    return slide(input, op->window, op->channels);
  }
  if (const auto* op = std::get_if<MaxPool>(&operation)) {
    return slide(input, op->window, input.channels);
  }
  if (const auto* op = std::get_if<AdaptiveAveragePool>(&operation)) {
    return {input.channels, op->side, op->side};
  }
  if (const auto* op = std::get_if<Dense>(&operation)) return {op->units, 1, 1};
  return std::holds_alternative<SoftmaxLoss>(operation) ? ImageShape{} : input;
}

OperandCounts count_operands(const Operation& operation, ImageShape input) {
  const auto channels = static_cast<std::size_t>(output_shape(operation, input).channels);
  if (const auto* op = std::get_if<Convolution>(&operation)) {
    return {channels * op->window.size * op->window.size * input.channels, op->bias ? channels : 0};
  }
  if (const auto* op = std::get_if<BatchNorm>(&operation)) {
    return {channels, channels, true, op->adds};
  }
  if (std::holds_alternative<Dense>(operation)) return {channels * input.size(), channels};
  return {.addend = std::holds_alternative<Add>(operation)};
}

double multiply_adds(const Operation& operation, ImageShape input) {
  const auto weights = static_cast<double>(count_operands(operation, input).weights);
  if (std::holds_alternative<Dense>(operation)) return weights;
  if (!std::holds_alternative<Convolution>(operation)) return 0;
  const ImageShape output = output_shape(operation, input);
  return weights * output.height * output.width;
}

std::string summarize(const Operation& operation, ImageShape input) {
  return fmt::format("{}, on {}x{}x{}", std::visit(Summary{}, operation), input.channels,
                     input.height, input.width);
}

}  // namespace paceline
