#include "worker/device/cuda/convolution/convolution_graph.h"

#include <array>
#include <deque>
#include <exception>
#include <iterator>
#include <utility>

#include "worker/device/cuda/libraries/descriptors.h"

namespace paceline::cuda {
namespace {

using Numbers = std::vector<std::int64_t>;
using Name = BackendDescriptor::Name;

// The last two are virtual: they exist only inside a fused kernel.
enum TensorId : std::int64_t { kInputId = 1, kWeightsId, kOutputId, kBiasId, kSumId, kBiasedId };

// cuDNN has other names for the same things in each direction.
struct OperationNames {
  cudnnBackendDescriptorType_t type;
  Name input, weights, output, convolution, alpha, beta;
};

constexpr std::array<OperationNames, 3> kOperationNames{
    {{CUDNN_BACKEND_OPERATION_CONVOLUTION_FORWARD_DESCRIPTOR,
      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_X, CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_Y,
      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_CONV_DESC,
      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_ALPHA,
      CUDNN_ATTR_OPERATION_CONVOLUTION_FORWARD_BETA},
     {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_DATA_DESCRIPTOR,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DX, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_W,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_DY,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_CONV_DESC,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_ALPHA,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_DATA_BETA},
     {CUDNN_BACKEND_OPERATION_CONVOLUTION_BACKWARD_FILTER_DESCRIPTOR,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_X, CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DW,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_DY,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_CONV_DESC,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_ALPHA,
      CUDNN_ATTR_OPERATION_CONVOLUTION_BWD_FILTER_BETA}}};

// Packed NHWC. The sizes come in the order N, C, H, W whatever the layout.
BackendDescriptor make_tensor(TensorId id, DType type, int samples, ImageShape shape) {
  const std::int64_t row = std::int64_t{shape.width} * shape.channels;
  BackendDescriptor tensor(CUDNN_BACKEND_TENSOR_DESCRIPTOR);
  tensor.set(CUDNN_ATTR_TENSOR_UNIQUE_ID, std::int64_t{id});
  tensor.set(CUDNN_ATTR_TENSOR_DATA_TYPE, cudnn_type(type));
  tensor.set(CUDNN_ATTR_TENSOR_DIMENSIONS,
             Numbers{samples, shape.channels, shape.height, shape.width});
  tensor.set(CUDNN_ATTR_TENSOR_STRIDES, Numbers{row * shape.height, 1, row, shape.channels});
  tensor.set(CUDNN_ATTR_TENSOR_BYTE_ALIGNMENT, std::int64_t{16});
  tensor.set(CUDNN_ATTR_TENSOR_IS_VIRTUAL, id >= kSumId);
  tensor.finalize("a tensor");
  return tensor;
}

BackendDescriptor make_convolution(const Window& window) {
  BackendDescriptor convolution(CUDNN_BACKEND_CONVOLUTION_DESCRIPTOR);
  convolution.set(CUDNN_ATTR_CONVOLUTION_COMP_TYPE, CUDNN_DATA_FLOAT);
  convolution.set(CUDNN_ATTR_CONVOLUTION_CONV_MODE, CUDNN_CROSS_CORRELATION);
  convolution.set(CUDNN_ATTR_CONVOLUTION_SPATIAL_DIMS, std::int64_t{2});
  convolution.set(CUDNN_ATTR_CONVOLUTION_PRE_PADDINGS, Numbers(2, window.padding));
  convolution.set(CUDNN_ATTR_CONVOLUTION_POST_PADDINGS, Numbers(2, window.padding));
  convolution.set(CUDNN_ATTR_CONVOLUTION_DILATIONS, Numbers(2, 1));
  convolution.set(CUDNN_ATTR_CONVOLUTION_FILTER_STRIDES, Numbers(2, window.stride));
  convolution.finalize("a convolution's window");
  return convolution;
}

// Gathers operations, and keeps all that they refer to.
class GraphBuilder {
 public:
  void convolve(const ConvolutionProblem& problem, const BackendDescriptor& output) {
    const ConvolutionForm& form = problem.form;
    const OperationNames& names = kOperationNames[static_cast<int>(problem.direction)];
    BackendDescriptor operation(names.type);
    operation.set(names.input, keep(make_tensor(kInputId, form.type, problem.samples, form.input)));
    operation.set(names.weights,
                  keep(make_tensor(kWeightsId, form.type, form.output.channels, form.filter())));
    operation.set(names.output, output);
    operation.set(names.convolution, keep(make_convolution(form.window)));
    operation.set(names.alpha, kOne);
    operation.set(names.beta, problem.accumulates ? kOne : kZero);
    operation.finalize("a convolution");
    operations_.push_back(std::move(operation));
  }

  // `second` is null for a function of one argument.
  void apply(cudnnPointwiseMode_t mode, const BackendDescriptor& first,
             const BackendDescriptor* second, const BackendDescriptor& result) {
    BackendDescriptor function(CUDNN_BACKEND_POINTWISE_DESCRIPTOR);
    function.set(CUDNN_ATTR_POINTWISE_MODE, mode);
    function.set(CUDNN_ATTR_POINTWISE_MATH_PREC, CUDNN_DATA_FLOAT);
    if (mode == CUDNN_POINTWISE_RELU_FWD) {
      function.set(CUDNN_ATTR_POINTWISE_NAN_PROPAGATION, CUDNN_PROPAGATE_NAN);
    }
    function.finalize("a pointwise function");
    BackendDescriptor operation(CUDNN_BACKEND_OPERATION_POINTWISE_DESCRIPTOR);
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_PW_DESCRIPTOR, keep(std::move(function)));
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_XDESC, first);
    if (second != nullptr) operation.set(CUDNN_ATTR_OPERATION_POINTWISE_BDESC, *second);
    operation.set(CUDNN_ATTR_OPERATION_POINTWISE_YDESC, result);
    operation.finalize("a pointwise operation");
    operations_.push_back(std::move(operation));
  }

  const BackendDescriptor& keep(BackendDescriptor part) {
    return parts_.emplace_front(std::move(part));
  }

  // The graph, followed by its parts. Each comes before those that it refers to.
  std::vector<BackendDescriptor> finish(const PlanTarget& target) && {
    std::vector<BackendDescriptor> all;
    BackendDescriptor& graph = all.emplace_back(CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR);
    graph.set(CUDNN_ATTR_OPERATIONGRAPH_OPS, operations_);
    if (target.handle != nullptr) graph.set(CUDNN_ATTR_OPERATIONGRAPH_HANDLE, target.handle);
    graph.finalize("the graph");
    std::ranges::move(operations_, std::back_inserter(all));
    std::ranges::move(parts_, std::back_inserter(all));
    return all;
  }

 private:
  std::deque<BackendDescriptor> parts_;
  std::vector<BackendDescriptor> operations_;
};

std::vector<BackendDescriptor> build_graph(const PlanTarget& target,
                                           const ConvolutionProblem& problem) {
  const ConvolutionForm& form = problem.form;
  GraphBuilder builder;
  const auto like_output = [&](TensorId id, DType type) -> const BackendDescriptor& {
    return builder.keep(make_tensor(id, type, problem.samples, form.output));
  };
  const BackendDescriptor& output = like_output(kOutputId, form.type);
  if (problem.fuses_bias_relu) {
    // With a bias of any other type, only engines that compile at run time would be left.
    const BackendDescriptor& bias =
        builder.keep(make_tensor(kBiasId, form.type, 1, {form.output.channels, 1, 1}));
    const BackendDescriptor& sum = like_output(kSumId, DType::kFloat32);
    const BackendDescriptor& biased = like_output(kBiasedId, DType::kFloat32);
    builder.convolve(problem, sum);
    builder.apply(CUDNN_POINTWISE_ADD, sum, &bias, biased);
    builder.apply(CUDNN_POINTWISE_RELU_FWD, biased, nullptr, output);
  } else {
    builder.convolve(problem, output);
  }
  return std::move(builder).finish(target);
}

std::vector<BackendDescriptor> ask_heuristics([[maybe_unused]] const PlanTarget& target,
                                              const BackendDescriptor& graph,
                                              cudnnBackendHeurMode_t mode) {
  BackendDescriptor heuristics(CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR);
  heuristics.set(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH, graph);
  heuristics.set(CUDNN_ATTR_ENGINEHEUR_MODE, mode);
#if CUDNN_VERSION >= 90800
  if (target.handle == nullptr)
    heuristics.set(CUDNN_ATTR_ENGINEHEUR_DEVICEPROP, *target.description);
#endif
  heuristics.finalize("to list engines");
  return heuristics.get_descriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS,
                                    CUDNN_BACKEND_ENGINECFG_DESCRIPTOR,
                                    heuristics.count_descriptors(CUDNN_ATTR_ENGINEHEUR_RESULTS));
}

// Completes `engine` from cuDNN's notes on it, and tells whether they allow its use.
bool read_notes(Engine& engine, bool deterministic) {
  const std::vector<BackendDescriptor> described = engine.configuration.get_descriptors(
      CUDNN_ATTR_ENGINECFG_ENGINE, CUDNN_BACKEND_ENGINE_DESCRIPTOR, 1);
  const BackendDescriptor& about = described.at(0);
  const auto numerics = about.get<cudnnBackendNumericalNote_t>(CUDNN_ATTR_ENGINE_NUMERICAL_NOTE,
                                                               CUDNN_NUMERICAL_NOTE_TYPE_COUNT);
  const auto behaviour = about.get<cudnnBackendBehaviorNote_t>(CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE,
                                                               CUDNN_BEHAVIOR_NOTE_TYPE_COUNT);
  const auto has = [](const auto& notes, auto note) { return std::ranges::count(notes, note) > 0; };
  engine.index = about.get_number(CUDNN_ATTR_ENGINE_GLOBAL_INDEX);
  engine.tensor_cores = has(numerics, CUDNN_NUMERICAL_NOTE_TENSOR_CORE);
  engine.compiles = has(behaviour, CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION);
  return !has(numerics, CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS) &&
         !has(numerics, CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION) &&
         !(deterministic && has(numerics, CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC));
}

}  // namespace

std::vector<Engine> find_engines(const PlanTarget& target, const ConvolutionProblem& problem,
                                 bool deterministic) {
  const auto graph =
      std::make_shared<const std::vector<BackendDescriptor>>(build_graph(target, problem));
  std::vector<Engine> engines;
  std::exception_ptr refusal;
  for (const cudnnBackendHeurMode_t mode : {CUDNN_HEUR_MODE_A, CUDNN_HEUR_MODE_FALLBACK}) {
    try {
      for (BackendDescriptor& configuration : ask_heuristics(target, graph->front(), mode)) {
        Engine engine{.graph = graph,
                      .configuration = std::move(configuration),
                      .recommended = mode == CUDNN_HEUR_MODE_A};
        if (read_notes(engine, deterministic)) engines.push_back(std::move(engine));
      }
    } catch (const Error&) {
      // One list may be refused, and the other not.
      if (!refusal) refusal = std::current_exception();
    }
  }
  if (engines.empty() && refusal) std::rethrow_exception(refusal);
  return engines;
}

BackendDescriptor describe_arrays(const ConvolutionArrays& arrays, void* workspace) {
  Numbers ids{kInputId, kWeightsId, kOutputId};
  std::vector<void*> pointers{const_cast<void*>(arrays.input), const_cast<void*>(arrays.weights),
                              const_cast<void*>(arrays.output)};
  if (arrays.bias != nullptr) {
    ids.push_back(kBiasId);
    pointers.push_back(const_cast<void*>(arrays.bias));
  }
  BackendDescriptor pack(CUDNN_BACKEND_VARIANT_PACK_DESCRIPTOR);
  pack.set(CUDNN_ATTR_VARIANT_PACK_DATA_POINTERS, pointers);
  pack.set(CUDNN_ATTR_VARIANT_PACK_UNIQUE_IDS, ids);
  pack.set(CUDNN_ATTR_VARIANT_PACK_WORKSPACE, workspace);
  pack.finalize("a convolution's arrays");
  return pack;
}

ExecutionPlan::ExecutionPlan(const PlanTarget& target, Engine engine)
    : engine_(std::move(engine)), plan_(CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
  plan_.set(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG, engine_.configuration);
  if (target.handle != nullptr) plan_.set(CUDNN_ATTR_EXECUTION_PLAN_HANDLE, target.handle);
#if CUDNN_VERSION >= 90800
  if (target.handle == nullptr)
    plan_.set(CUDNN_ATTR_EXECUTION_PLAN_DEVICEPROP, *target.description);
#endif
  plan_.finalize("the plan");
  workspace_bytes_ = plan_.get_number(CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE);
}

cudnnStatus_t ExecutionPlan::execute(cudnnHandle_t handle, const ConvolutionArrays& arrays,
                                     Scratch& workspace) const {
  const BackendDescriptor pack = describe_arrays(arrays, workspace.reserve(workspace_bytes_));
  return cudnn_library().cudnnBackendExecute(handle, plan_.handle(), pack.handle());
}

}  // namespace paceline::cuda
