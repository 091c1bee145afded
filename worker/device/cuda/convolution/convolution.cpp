// Chooses the form in which cuDNN is given a layer, brings the layer's arrays into that form, and
// the results back.

#include <optional>
#include <utility>

#include "common/program/console.h"
#include "worker/device/cuda/convolution/convolution_plans.h"
#include "worker/device/cuda/convolution/staged_array.h"
#include "worker/device/cuda/trial.h"

namespace paceline::cuda {

// How a layer is computed. Plans that it will not need are absent.
struct ConvolutionMethod {
  ConvolutionForm form;
  std::optional<ConvolutionPlans> output;
  std::optional<ConvolutionPlans> fused_output;  // with bias and ReLU, for full batches
  std::optional<ConvolutionPlans> input_gradient;
  std::optional<ConvolutionPlans> weight_gradient;
  std::string fallback;
};

namespace {

class ConvolutionKernel final : public CudaKernel {
 public:
  ConvolutionKernel(Gpu& gpu, const KernelSpec& spec, std::shared_ptr<ConvolutionMethod> method,
                    bool fuses)
      : CudaKernel(gpu, spec),
        operation_(std::get<Convolution>(spec.operation)),
        method_(std::move(method)),
        fuses_(fuses) {}

  std::string method() const override {
    const auto name = [](const auto& plans) { return plans ? plans->method() : "-"; };
    std::string text =
        fmt::format("cuDNN {} {} {}", name(fuses_ ? method_->fused_output : method_->output),
                    name(method_->input_gradient), name(method_->weight_gradient));
    if (fuses_) text += ", fused";
    if (form().type != spec().type) text += ", in float32";
    if (form().folded) text += ", folded";
    if (form().input != spec().input) text += fmt::format(", {} channels", form().input.channels);
    return text;
  }

  std::string fallback() const override { return method_->fallback; }

 private:
  const ConvolutionForm& form() const { return method_->form; }

  std::optional<kernels::Folding> folding(ImageShape plain, ImageShape folded, int padding) const {
    if (!form().folded) return std::nullopt;
    return kernels::Folding{plain, folded, operation_.window.stride, padding};
  }

  StagedArray input(const Launch& launch) const {
    const ImageShape& wanted = form().input;
    return {{spec().type, spec().input.channels},
            {form().type, wanted.channels},
            wanted.size() / wanted.channels * launch.pass.live,
            gpu().layers().staged_input,
            folding(spec().input, wanted, operation_.window.padding)};
  }

  StagedArray output(const Launch& launch) const {
    return {{spec().type, 1}, {form().type, 1}, launch.output_count, gpu().layers().staged_output};
  }

  // The weights have the layer's type, and their gradient is float32.
  StagedArray weights(DType type) const {
    const int side = operation_.window.size;
    return {{type, spec().input.channels},
            {form().type, form().input.channels},
            form().weight_rows(),
            gpu().layers().staged_weights,
            folding({spec().input.channels, side, side}, form().filter(), 0)};
  }

  StagedArray bias() const {
    const auto channels = static_cast<std::size_t>(form().output.channels);
    return {{DType::kFloat32, 1}, {form().type, 1}, channels, gpu().layers().staged_bias};
  }

  void run_forward(const Launch& launch) override {
    CudaStream& stream = launch.stream;
    const StagedArray result = output(launch);
    ConvolutionArrays arrays{input(launch).bring(stream, launch.input),
                             weights(spec().type).bring(stream, product_weights(launch)),
                             result.address(launch.output)};
    const bool fuses = fuses_ && launch.pass.live == spec().batch;
    if (fuses) arrays.bias = bias().bring(stream, launch.parameters.bias);
    (fuses ? method_->fused_output : method_->output)->run(launch.pass.live, arrays);
    result.take_back(stream, launch.output);
    if (!fuses) activate(launch, operation_.activation);
  }

  void run_backward(const Launch& launch) override {
    invariant(method_->weight_gradient && (method_->input_gradient || !launch.input_gradient),
              "a convolution computes only the gradients that it was prepared for");
    CudaStream& stream = launch.stream;
    deactivate(launch, operation_.activation);
    const void* gradient = output(launch).bring(stream, launch.output_gradient);
    const StagedArray in = input(launch);
    const StagedArray weight_gradient = weights(DType::kFloat32);
    method_->weight_gradient->run(
        launch.pass.live, {in.bring(stream, launch.input),
                           weight_gradient.address<void>(launch.gradients.weight), gradient});
    weight_gradient.take_back(stream, launch.gradients.weight);
    if (launch.input_gradient == nullptr) return;
    method_->input_gradient->run(
        launch.pass.live, {in.address(launch.input_gradient),
                           weights(spec().type).bring(stream, product_weights(launch)), gradient});
    in.take_back(stream, launch.input_gradient, spec().accumulates);
  }

  Convolution operation_;
  std::shared_ptr<ConvolutionMethod> method_;
  bool fuses_;
};

std::unique_ptr<Kernel> kernel_for(Gpu& gpu, const KernelSpec& spec,
                                   const std::shared_ptr<ConvolutionMethod>& method) {
  return std::make_unique<ConvolutionKernel>(gpu, spec, method, method->fused_output.has_value());
}

// Leaves the method with fused plans if cuDNN has any that are right and faster.
void try_fusion(Gpu& gpu, KernelSpec spec, const std::shared_ptr<ConvolutionMethod>& method) {
  try {
    method->fused_output.emplace(
        gpu,
        ConvolutionProblem{.form = method->form, .samples = spec.batch, .fuses_bias_relu = true});
  } catch (const NoPlan& refusal) {
    if (refusal.wrong_results) method->fallback = fmt::format("when fused, {}", refusal.what());
    return;
  }
  if (gpu.tuning == Tuning::kLibrary) return;
  spec.trains = false;
  ConvolutionKernel fused(gpu, spec, method, true);
  ConvolutionKernel unfused(gpu, spec, method, false);
  Trial trial(gpu, spec);
  if (trial.time(unfused) <= trial.time(fused)) method->fused_output.reset();
}

// Throws NoPlan.
std::shared_ptr<ConvolutionMethod> plan_form(Gpu& gpu, const KernelSpec& spec,
                                             const ConvolutionForm& form) {
  const auto& operation = std::get<Convolution>(spec.operation);
  auto method = std::make_shared<ConvolutionMethod>();
  method->form = form;
  method->output.emplace(gpu, ConvolutionProblem{form, Direction::kOutput, spec.batch});
  if (spec.trains) {
    method->weight_gradient.emplace(gpu, ConvolutionProblem{form, Direction::kWeights, spec.batch});
  }
  if (spec.trains && spec.wants_input_gradient) {
    // A staged gradient is added when it is taken back.
    const bool in_place = form.type == spec.type && form.input == spec.input;
    method->input_gradient.emplace(
        gpu, ConvolutionProblem{form, Direction::kInput, spec.batch, spec.accumulates && in_place});
  }
  if (operation.bias && operation.activation == Activation::kRelu && form.type == spec.type &&
      gpu.tuning != Tuning::kDeterministic) {
    try_fusion(gpu, spec, method);
  }
  for (const auto* plans : {&method->output, &method->fused_output, &method->input_gradient,
                            &method->weight_gradient}) {
    if (*plans && method->fallback.empty()) method->fallback = (*plans)->fallback();
  }
  return method;
}

// Takes the fastest form that works, or the first if the choice must not depend on timing. Each is
// run once, which reserves the room for its staged arrays.
std::shared_ptr<ConvolutionMethod> choose_form(Gpu& gpu, const KernelSpec& spec, DType type) {
  const auto forms = forms_for(std::get<Convolution>(spec.operation), spec.input, type);
  std::shared_ptr<ConvolutionMethod> best;
  float least = 0;
  std::string refusal = "with more channels its input would be too large";
  std::string fallback;
  for (const ConvolutionForm& form : forms) {
    if (form.input.size() * spec.batch > kMostElements) continue;
    std::shared_ptr<ConvolutionMethod> method;
    try {
      method = plan_form(gpu, spec, form);
    } catch (const NoPlan& error) {
      refusal = error.what();
      if (error.wrong_results || &form == &forms.front()) fallback = refusal;
      continue;
    }
    const std::unique_ptr<Kernel> kernel = kernel_for(gpu, spec, method);
    Trial trial(gpu, spec);
    trial.run(*kernel);
    if (forms.size() == 1 || gpu.tuning == Tuning::kDeterministic) {
      best = method;
      break;
    }
    if (const float time = trial.time(*kernel); !best || time < least) {
      best = method;
      least = time;
    }
  }
  if (!best) throw NoPlan(refusal, false);
  if (!fallback.empty()) best->fallback = "in another form, " + fallback;
  return best;
}

}  // namespace

std::unique_ptr<Kernel> make_kernel(Gpu& gpu, const Convolution& op, const KernelSpec& spec) {
  std::shared_ptr<ConvolutionMethod>& method = gpu.layers().convolutions[tuning_key(spec)];
  try {
    if (!method) method = choose_form(gpu, spec, spec.type);
  } catch (const NoPlan& refusal) {
    if (spec.type == DType::kFloat32) throw;
    method = choose_form(gpu, spec, DType::kFloat32);
    method->fallback = fmt::format("float32 stands in, as {}", refusal.what());
    warn(fmt::format("{} computes {} in float32, which is slower: {}", gpu.name(),
                     summarize(op, spec.input), refusal.what()));
  }
  return kernel_for(gpu, spec, method);
}

}  // namespace paceline::cuda
