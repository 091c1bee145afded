#include "worker/device/cuda/trial.h"

#include <algorithm>
#include <limits>
#include <utility>

namespace paceline::cuda {
namespace {

// Far above the rounding of any type, and far below the error of a wrong layout or formula.
constexpr double kAgreement = 0.05;

// Of each end of an array.
constexpr std::size_t kMostSampled = 1 << 15;

class ChosenKernel final : public Kernel {
 public:
  ChosenKernel(const KernelSpec& spec, std::unique_ptr<Kernel> own, std::unique_ptr<Kernel> library,
               KernelChoice choice)
      : batch_(spec.batch),
        own_(std::move(own)),
        library_(std::move(library)),
        choice_(std::move(choice)) {}

  void forward(Stream& stream, const Operands& operands, const Pass& pass) override {
    kernel_for(pass).forward(stream, operands, pass);
  }
  void backward(Stream& stream, const Operands& operands, const Pass& pass) override {
    kernel_for(pass).backward(stream, operands, pass);
  }
  std::string method() const override { return choice_.method; }
  std::string fallback() const override { return choice_.fallback; }

 private:
  // cuDNN's is used only as it was tried.
  Kernel& kernel_for(const Pass& pass) const {
    return library_ && pass.training && pass.live == batch_ ? *library_ : *own_;
  }

  int batch_;
  std::unique_ptr<Kernel> own_;
  std::unique_ptr<Kernel> library_;  // may be null
  KernelChoice choice_;
};

KernelChoice compare_kernels(Gpu& gpu, const KernelSpec& spec, Kernel& own,
                             const std::function<std::unique_ptr<Kernel>()>& make_library) {
  // Declared first, so that it outlives the trial's stream.
  std::unique_ptr<Kernel> library;
  Trial trial(gpu, spec);
  const Trial::Results expected = trial.run(own);
  try {
    library = make_library();
    if (!library) return {false, "own kernel"};
    if (!std::ranges::equal(expected, trial.run(*library), agree)) {
      return {false, "own kernel", "cuDNN's results differ"};
    }
  } catch (const Error& refusal) {
    return {false, "own kernel", refusal.what()};
  }
  const float ours = trial.time(own);
  const float theirs = trial.time(*library);
  if (theirs <= ours || gpu.tuning == Tuning::kLibrary) {
    return {true, fmt::format("cuDNN, {:.3f} ms; own kernel {:.3f} ms", theirs, ours)};
  }
  return {false, fmt::format("own kernel, {:.3f} ms; cuDNN {:.3f} ms", ours, theirs)};
}

}  // namespace

Trial::Trial(Gpu& gpu, const KernelSpec& spec)
    : gpu_(&gpu), trains_(spec.trains), pass_{.live = spec.batch}, stream_(gpu) {
  const OperandCounts counts = count_operands(spec.operation, spec.input);
  const std::size_t inputs = spec.input.size() * spec.batch;
  const std::size_t outputs = spec.output.size() * spec.batch;
  const auto parameters = [&](std::vector<Array>& list, std::size_t weights) {
    const auto array = [&](std::size_t count) {
      return static_cast<float*>(add(list, DType::kFloat32, count));
    };
    const std::size_t statistics = counts.statistics ? counts.biases : 0;
    return ParameterPointers{array(weights), array(counts.biases), array(statistics),
                             array(statistics)};
  };
  operands_.input = add(read_, spec.type, inputs);
  operands_.addend = add(read_, spec.type, counts.addend ? outputs : 0);
  const bool multiplies = counts.weights > 0 && !counts.statistics;
  if (multiplies && spec.type != DType::kFloat32) {
    operands_.rounded_weights = add(read_, spec.type, counts.weights);
  }
  operands_.parameters = parameters(read_, operands_.rounded_weights ? 0 : counts.weights);
  operands_.output = add(written_, spec.type, outputs);
  if (trains_) {
    operands_.output_gradient = add(written_, spec.type, outputs);
    operands_.input_gradient = add(written_, spec.type, spec.wants_input_gradient ? inputs : 0);
    operands_.gradients = parameters(written_, counts.weights);
  }
  keeps_output_gradient_ = counts.addend;
  fill(read_, 0);
}

void* Trial::add(std::vector<Array>& list, DType type, std::size_t count) {
  if (count == 0) return nullptr;
  list.push_back({gpu_->allocate(count * size_of(type)), type, count});
  return list.back().memory.get();
}

void Trial::fill(const std::vector<Array>& list, std::uint64_t seed) {
  for (const Array& array : list) {
    stream_.run(kernels::FillRandom{
        {static_cast<Index>(array.count), array.type}, array.memory.get(), ++seed});
  }
}

void Trial::enqueue(Kernel& kernel) {
  kernel.forward(stream_, operands_, pass_);
  if (trains_) kernel.backward(stream_, operands_, pass_);
}

Trial::Results Trial::run(Kernel& kernel) {
  fill(written_, read_.size());
  enqueue(kernel);
  Results results;
  for (const Array& array : written_) {
    if (array.memory.get() == operands_.output_gradient && !keeps_output_gradient_) continue;
    results.push_back(sample(stream_, array.memory.get(), array.type, array.count));
  }
  return results;
}

float Trial::time(Kernel& kernel) {
  return time_work(*gpu_, stream_, [&] { enqueue(kernel); });
}

float time_work(const Gpu& gpu, CudaStream& stream, const std::function<void()>& enqueue,
                float to_beat) {
  CudaEvent start(gpu, cudaEventDefault);
  CudaEvent stop(gpu, cudaEventDefault);
  float least = std::numeric_limits<float>::max();
  for (int repeat = 0; repeat < 3; ++repeat) {
    // Keeps the GPU busy while the timed work is queued, so that the host's share does not count.
    enqueue();
    stream.record(start);
    enqueue();
    stream.record(stop);
    stop.synchronize();
    float milliseconds = 0;
    PACELINE_CALL(cudaEventElapsedTime, &milliseconds, start.handle(), stop.handle());
    least = std::min(least, milliseconds);
    if (least > 2 * to_beat) break;
  }
  return least;
}

std::size_t sample_size(std::size_t count) { return 2 * std::min(count, kMostSampled); }

std::size_t sampled_element(std::size_t position, std::size_t count) {
  const std::size_t size = sample_size(count);
  return position < size / 2 ? position : count - (size - position);
}

std::vector<float> sample(CudaStream& stream, const void* array, DType type, std::size_t count) {
  std::vector<float> values(sample_size(count));
  const std::size_t end = values.size() / 2;
  const std::size_t bytes = end * size_of(type);
  std::vector<std::byte> raw(2 * bytes);
  stream.copy(array, raw.data(), bytes);
  stream.copy(static_cast<const std::byte*>(array) + (count - end) * size_of(type), &raw[bytes],
              bytes);
  stream.synchronize();
  widen(raw.data(), type, values);
  return values;
}

bool agree(const std::vector<float>& ours, const std::vector<float>& theirs) {
  double size = 0;
  double error = 0;
  for (std::size_t i = 0; i < ours.size(); ++i) {
    size += double{ours[i]} * ours[i];
    error += (double{ours[i]} - theirs[i]) * (double{ours[i]} - theirs[i]);
  }
  return error <= kAgreement * kAgreement * size;
}

std::string tuning_key(const KernelSpec& spec) {
  return fmt::format("{} {} {} {} {} {}", summarize(spec.operation, spec.input), spec.batch,
                     name_of(spec.type), spec.accumulates, spec.trains, spec.wants_input_gradient);
}

std::unique_ptr<Kernel> choose(Gpu& gpu, const KernelSpec& spec, std::unique_ptr<Kernel> own,
                               const std::function<std::unique_ptr<Kernel>()>& make_library) {
  KernelChoice choice{false, "own kernel"};
  if (gpu.tuning != Tuning::kDeterministic && spec.trains) {
    const std::string key = tuning_key(spec);
    if (!gpu.layers().choices.contains(key))
      gpu.layers().choices.emplace(key, compare_kernels(gpu, spec, *own, make_library));
    choice = gpu.layers().choices.at(key);
  }
  return std::make_unique<ChosenKernel>(spec, std::move(own),
                                        choice.library ? make_library() : nullptr, choice);
}

}  // namespace paceline::cuda
