#include "worker/selftest/layer_run.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <numeric>
#include <utility>

namespace paceline::selftest {
namespace {

constexpr DType kFloats = DType::kFloat32;

// No two values in a 4x4 window are equal, as libraries differ in who wins a tie.
void make_distinct(Floats& input, const ImageShape& shape) {
  for (std::size_t i = 0; i < input.size(); ++i) {
    const std::size_t pixel = i / shape.channels;
    const std::size_t position =
        pixel / shape.width % shape.height % 4 * 4 + pixel % shape.width % 4;
    const std::uint64_t mix = derive_seed(i / shape.size(), i % shape.channels);
    input[i] = static_cast<float>((position * (mix | 1) + (mix >> 8)) % 16) / 8 - 1;
  }
}

}  // namespace

LayerValues::LayerValues(const KernelSpec& spec, int samples) : live(samples) {
  const OperandCounts counts = count_operands(spec.operation, spec.input);
  const std::size_t inputs = spec.input.size() * live;
  const std::size_t outputs = spec.output.size() * live;
  input = random_values(inputs, 1);
  addend = random_values(counts.addend ? outputs : 0, 2);
  weight = random_values(counts.weights, 3);
  bias = random_values(counts.biases, 4);
  output_gradient = random_values(outputs, 5);
  earlier_input_gradient = random_values(spec.accumulates ? inputs : 0, 6);
  if (counts.statistics) {
    mean = random_values(counts.biases, 7);
    variance = random_values(counts.biases, 8);
    for (float& value : variance) value += 2;
  } else if (counts.weights > 0) {
    // Keeps tanh out of saturation. A power of two changes no rounding.
    const int halvings = std::ilogb(counts.weights / spec.output.channels) / 2;
    for (float& value : weight) value = std::ldexp(value, -halvings);
  }
  if (std::holds_alternative<MaxPool>(spec.operation)) make_distinct(input, spec.input);

  Random random(9);
  images.resize(inputs);
  for (std::uint8_t& pixel : images) pixel = static_cast<std::uint8_t>(random.bits());
  for (int sample = 0; sample < live; ++sample) {
    const std::size_t classes = spec.input.size();
    labels.push_back(static_cast<std::int32_t>(random.below(classes)));
    seeds.push_back(random.bits());
    // Some labels win, tie or nearly win, so that the metrics have something to count.
    if (outputs == 0)
      input[sample * classes + labels.back()] = 1 - static_cast<float>(sample) / 128;
  }
}

LayerRun::LayerRun(Device& device, const KernelSpec& spec, const LayerValues& values, bool training,
                   SampleOrder order)
    : device_(&device),
      operation_(spec.operation),
      type_(spec.type),
      distinct_(values.live),
      order_(std::move(order)),
      stream_(device.make_stream()) {
  if (order_.empty()) {
    order_.resize(distinct_);
    std::iota(order_.begin(), order_.end(), 0);
  }
  input_ = &samples(values.input);
  addend_ = &samples(values.addend);
  output_ = &array(type_, spec.output.size() * order_.size());
  metrics_ = &array(kFloats, sizeof(BatchMetrics) / 4);
  pass_ = {.training = training,
           .live = static_cast<int>(order_.size()),
           .images = raw_samples(values.images),
           .labels = raw_samples(values.labels),
           .sample_seeds = raw_samples(values.seeds),
           .gradient_scale = 64,
           .statistics_scale = 0.5F,
           .metrics = metrics_->data<BatchMetrics>()};
  const auto parameter = [&](const Floats& contents) {
    return array(kFloats, contents).data<float>();
  };
  operands_ = {.input = input_->data(),
               .addend = addend_->data(),
               .output = output_->data(),
               .parameters = {parameter(values.weight), parameter(values.bias),
                              parameter(values.mean), parameter(values.variance)}};
  if (type_ != kFloats && !std::holds_alternative<BatchNorm>(operation_)) {
    operands_.rounded_weights = array(type_, values.weight).data();
  }
  has_backward_ = training && !std::holds_alternative<Normalize>(operation_);
  if (has_backward_) add_gradients(spec, values);
}

template <typename Contents>
DeviceArray& LayerRun::array(DType type, const Contents& contents) {
  return arrays_.emplace_back(*device_, *stream_, type, contents);
}

void LayerRun::arrange(const DeviceArray& from, DeviceArray& to, std::size_t sample_bytes) {
  if (sample_bytes == 0) return;
  for (std::size_t position = 0; position < order_.size(); ++position) {
    stream_->copy(from.data<std::byte>() + order_[position] * sample_bytes,
                  to.data<std::byte>() + position * sample_bytes, sample_bytes);
  }
}

DeviceArray& LayerRun::samples(const Floats& values) {
  const std::size_t size = values.size() / distinct_;
  DeviceArray& batch = array(type_, size * order_.size());
  arrange(array(type_, values), batch, size * size_of(type_));
  return batch;
}

template <typename T>
const T* LayerRun::raw_samples(const std::vector<T>& values) {
  const auto words = [&](std::size_t bytes) -> DeviceArray& {
    return array(kFloats, (bytes + 3) / 4);
  };
  const std::size_t sample_bytes = values.size() / distinct_ * sizeof(T);
  DeviceArray& distinct = words(sample_bytes * distinct_);
  distinct.set<T>(values);
  DeviceArray& batch = words(sample_bytes * order_.size());
  arrange(distinct, batch, sample_bytes);
  return batch.data<T>();
}

void LayerRun::add_gradients(const KernelSpec& spec, const LayerValues& values) {
  DeviceArray& output_gradient = samples(values.output_gradient);
  operands_.output_gradient = output_gradient.data();
  if (!values.addend.empty()) sample_gradients_["addend gradient"] = &output_gradient;
  if (spec.wants_input_gradient) {
    DeviceArray& input_gradient = spec.accumulates
                                      ? samples(values.earlier_input_gradient)
                                      : array(type_, spec.input.size() * order_.size());
    sample_gradients_["input gradient"] = &input_gradient;
    operands_.input_gradient = input_gradient.data();
  }
  const auto gradient = [&](const char* name, const Floats& like) {
    return (parameter_gradients_[name] = &array(kFloats, like.size()))->data<float>();
  };
  operands_.gradients = {gradient("weight gradient", values.weight),
                         gradient("bias gradient", values.bias), gradient("mean", values.mean),
                         gradient("variance", values.variance)};
}

LayerResults LayerRun::results(Kernel& kernel, const SampleReader& reader) {
  const auto read = [&](const std::string& name, const DeviceArray& batch) {
    return reader ? reader(name, batch) : batch.values();
  };
  kernel.forward(*stream_, operands_, pass_);
  LayerResults results{{"output", read("output", *output_)}};
  if (std::holds_alternative<SoftmaxLoss>(operation_)) {
    BatchMetrics totals;
    std::memcpy(&totals, metrics_->raw().data(), sizeof(totals));
    results["loss"] = {static_cast<float>(totals.loss)};
    results["hits"] = {static_cast<float>(totals.top_1), static_cast<float>(totals.top_k)};
  }
  if (!has_backward_) return results;

  const BackwardReads reads = backward_reads(operation_);
  if (!reads.input) input_->poison();
  if (!reads.output) output_->poison();
  addend_->poison();
  kernel.backward(*stream_, operands_, pass_);
  for (const auto& [name, batch] : sample_gradients_) results[name] = read(name, *batch);
  for (const auto& [name, gradient] : parameter_gradients_) results[name] = gradient->values();
  return results;
}

// The time of `passes` in a row, divided by their number.
Seconds LayerRun::time_passes(Kernel& kernel, int passes, bool backward) {
  stream_->synchronize();
  const Time start = Clock::now();
  for (int pass = 0; pass < passes; ++pass) {
    kernel.forward(*stream_, operands_, pass_);
    if (backward) kernel.backward(*stream_, operands_, pass_);
  }
  stream_->synchronize();
  return Seconds(Clock::now() - start) / passes;
}

LayerTimes LayerRun::times(Kernel& kernel) {
  constexpr Seconds kLongEnough(0.01);
  constexpr double kMostPasses = 50;
  // The first pass may load code and allocate.
  time_passes(kernel, 1, has_backward_);
  const double fitting = kLongEnough / time_passes(kernel, 1, has_backward_);
  const int passes = static_cast<int>(std::clamp(fitting, 1.0, kMostPasses));
  const auto best = [&](bool backward) {
    return std::min(time_passes(kernel, passes, backward), time_passes(kernel, passes, backward));
  };
  const Seconds forward = best(false);
  // Backward may only follow a forward, so it is timed as the difference.
  return {forward, has_backward_ ? std::max(best(true) - forward, Seconds(0)) : Seconds(0)};
}

}  // namespace paceline::selftest
