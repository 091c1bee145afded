#include "tests/worker/device/kernel_rig.h"

#include <limits>
#include <numeric>
#include <utility>

#include "common/base/random.h"

namespace paceline::test {
namespace {

// Fills what a kernel must overwrite.
constexpr float kPoison = std::numeric_limits<float>::quiet_NaN();

float* or_null(std::vector<float>& values) { return values.empty() ? nullptr : values.data(); }

ParameterPointers pointers(KernelRig::Arrays& arrays) {
  return {or_null(arrays.weight), or_null(arrays.bias), or_null(arrays.mean),
          or_null(arrays.variance)};
}

}  // namespace

std::vector<float> random_floats(std::size_t count, std::uint64_t seed) {
  Random random(seed);
  std::vector<float> values(count);
  for (float& value : values) value = static_cast<float>(random.uniform(-1, 1));
  return values;
}

KernelSpec spec_for(const Operation& operation, ImageShape input, bool accumulates) {
  return {.operation = operation,
          .input = input,
          .output = output_shape(operation, input),
          .batch = 3,
          .accumulates = accumulates};
}

KernelRig::KernelRig(KernelSpec kernel_spec, int live, int threads)
    : spec(std::move(kernel_spec)),
      pass{.live = live},
      output(spec.output.size() * live, kPoison),
      output_gradient(random_floats(output.size(), 1)),
      labels(live),
      seeds(live),
      device_(make_cpu_device({.threads = threads})),
      kernel_(device_->operations().prepare(spec)),
      stream_(device_->make_stream()) {
  std::iota(labels.begin(), labels.end(), 0);
  std::iota(seeds.begin(), seeds.end(), 100);

  const OperandCounts counts = count_operands(spec.operation, spec.input);
  if (counts.statistics) {
    values.mean.assign(counts.biases, 0.5F);
    values.variance.assign(counts.biases, 4);
  }
  values.input = random_floats(spec.input.size() * live, 2);
  values.addend = random_floats(counts.addend ? output.size() : 0, 3);
  values.weight = random_floats(counts.weights, 4);
  values.bias = random_floats(counts.biases, 5);

  gradients = values;
  for (auto* array : {&gradients.input, &gradients.weight, &gradients.bias, &gradients.mean,
                      &gradients.variance}) {
    array->assign(array->size(), kPoison);
  }
}

Operands KernelRig::operands() {
  pass.images = images.data();
  pass.labels = labels.data();
  pass.sample_seeds = seeds.data();
  pass.metrics = &metrics;
  return {.input = values.input.data(),
          .addend = or_null(values.addend),
          .output = output.data(),
          .parameters = pointers(values),
          .input_gradient = gradients.input.data(),
          .gradients = pointers(gradients)};
}

void KernelRig::forward() {
  kernel_->forward(*stream_, operands(), pass);
  stream_->synchronize();
}

void KernelRig::backward() {
  Operands arrays = operands();
  // The planner reuses what backward does not claim to read.
  const BackwardReads reads = backward_reads(spec.operation);
  if (!reads.input) arrays.input = nullptr;
  if (!reads.output) arrays.output = nullptr;
  arrays.addend = nullptr;
  std::vector<float> consumed = output_gradient;
  arrays.output_gradient = consumed.data();
  kernel_->backward(*stream_, arrays, pass);
  stream_->synchronize();
  if (!values.addend.empty()) gradients.addend = consumed;
}

}  // namespace paceline::test
