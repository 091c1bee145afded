#include "worker/device/cuda/convolution/plan_trial.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/random.h"
#include "worker/device/cuda/trial.h"

namespace paceline::cuda {
namespace {

constexpr std::size_t kCheckedElements = 256;

}  // namespace

PlanTrial::PlanTrial(Gpu& gpu, const ConvolutionProblem& problem)
    : gpu_(&gpu),
      problem_(problem),
      workspace_(gpu.make_scratch()),
      stream_(gpu),
      lock_(gpu.launching) {
  gpu.layers().bind(stream_.handle());
  input_ = random_array(Direction::kInput);
  weights_ = random_array(Direction::kWeights);
  output_ = random_array(Direction::kOutput);
  arrays_ = {input_.get(), weights_.get(), output_.get()};
  result_ = problem.direction == Direction::kOutput  ? output_.get()
            : problem.direction == Direction::kInput ? input_.get()
                                                     : weights_.get();
  compute_expected();
  if (problem.fuses_bias_relu) add_bias_relu();
}

Memory PlanTrial::random_array(Direction array) {
  const std::size_t count = problem_.elements(array);
  Memory memory = gpu_->allocate(count * size_of(problem_.form.type));
  stream_.run(kernels::FillRandom{{static_cast<Index>(count), problem_.form.type},
                                  memory.get(),
                                  static_cast<std::uint64_t>(array)});
  return memory;
}

void PlanTrial::compute_expected() {
  const std::size_t count = problem_.elements(problem_.direction);
  Random random(1);
  std::vector<Index> elements;
  while (checked_.size() < kCheckedElements) {
    checked_.push_back(random.below(sample_size(count)));
    elements.push_back(static_cast<Index>(sampled_element(checked_.back(), count)));
  }
  const auto terms = static_cast<Index>(problem_.terms());
  const Index parts = std::clamp<Index>(terms / 256, 1, 1024);
  std::vector<float> sums(kCheckedElements * parts);
  const Memory elements_there = gpu_->allocate(elements.size() * sizeof(Index));
  const Memory sums_there = gpu_->allocate(sums.size() * sizeof(float));
  stream_.copy(elements.data(), elements_there.get(), elements.size() * sizeof(Index));
  stream_.run(kernels::ConvolutionReference{{static_cast<Index>(sums.size()), problem_.form.type},
                                            problem_.form,
                                            problem_.direction,
                                            arrays_,
                                            reinterpret_cast<const Index*>(elements_there.get()),
                                            terms,
                                            parts,
                                            floats(sums_there)});
  stream_.copy(sums_there.get(), sums.data(), sums.size() * sizeof(float));
  stream_.synchronize();
  // A plan that accumulates is run twice.
  const float runs = problem_.accumulates ? 2 : 1;
  for (auto first = sums.begin(); first != sums.end(); first += parts) {
    expected_.push_back(runs * std::accumulate(first, first + parts, 0.0F));
  }
}

// The bias is about as large as the sums, so that a wrong one shows.
void PlanTrial::add_bias_relu() {
  const DType type = problem_.form.type;
  const double bound = std::sqrt(static_cast<double>(problem_.terms())) / 2;
  std::vector<float> bias(problem_.form.output.channels);
  Random random(2);
  for (float& value : bias) value = static_cast<float>(random.uniform(-bound, bound));
  std::vector<std::byte> rounded(bias.size() * size_of(type));
  narrow(bias, type, rounded.data());
  bias_ = gpu_->allocate(rounded.size());
  arrays_.bias = bias_.get();
  stream_.copy(rounded.data(), bias_.get(), rounded.size());
  stream_.synchronize();
  for (std::size_t i = 0; i < checked_.size(); ++i) {
    const std::size_t element = sampled_element(checked_[i], problem_.elements(Direction::kOutput));
    expected_[i] = rectify(expected_[i] + bias[element % bias.size()]);
  }
}

// Training reuses memory, so the result starts as NaNs, which a plan must neither read nor leave.
PlanTrial::Fault PlanTrial::check(const ExecutionPlan& plan) {
  const std::size_t count = problem_.elements(problem_.direction);
  const DType type = problem_.form.type;
  PACELINE_CALL(cudaMemsetAsync, result_, problem_.accumulates ? 0 : 0xff, count * size_of(type),
                stream_.handle());
  for (int run = 0; run < (problem_.accumulates ? 2 : 1); ++run) {
    const cudnnStatus_t status = plan.execute(gpu_->layers().cudnn(), arrays_, workspace_);
    if (status != CUDNN_STATUS_SUCCESS) return {explain(status)};
  }
  const std::vector<float> values = sample(stream_, result_, type, count);
  if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
    return {"its result is not finite", true};
  }
  std::vector<float> got;
  for (const std::size_t position : checked_) got.push_back(values[position]);
  return agree(expected_, got) ? Fault{} : Fault{"its result is wrong", true};
}

float PlanTrial::time(const ExecutionPlan& plan, float to_beat) {
  const auto enqueue = [&] {
    cuda::check(plan.execute(gpu_->layers().cudnn(), arrays_, workspace_), "cudnnBackendExecute");
  };
  return time_work(*gpu_, stream_, enqueue, to_beat);
}

}  // namespace paceline::cuda
