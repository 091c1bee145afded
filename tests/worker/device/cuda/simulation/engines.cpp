// The engines behind the graph API: which are listed, and how each plans and runs.

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cmath>
#include <string>
#include <thread>

#include "common/base/random.h"
#include "tests/worker/device/cuda/simulation/convolution.h"

namespace paceline::simulation {
namespace {

enum Engine : std::int64_t {
  kUnrepeatable,   // is not deterministic, and refuses to run an odd batch
  kSound,          // needs more workspace for an odd batch
  kLeavesNans,     // listed with the quirk "nan-engine"
  kReverses,       // with "reversing-engine"
  kOmitsExtras,    // with "omitting-engine": it neither accumulates nor adds a bias
  kRefusesToPlan,  // as most real ones do for some shapes
  kGreedy,         // wants far more workspace than its limit
  kReducesPrecision,
  kConvertsInputs,
  kCompiles,
  kLastResort,  // has no tensor cores, nor has kSound with "plain-engine"
};

std::vector<Engine> list_engines(const BackendObject& heuristics) {
  const GraphConvolution convolution(heuristics.part(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH));
  if (has("no-16-bit-convolutions") && convolution.input().type != DType::kFloat32) return {};
  if (has("no-16-channels") && convolution.input().shape.channels == 16) return {};
  if (has("no-fusion") && convolution.fused()) return {};
  if (heuristics.one<cudnnBackendHeurMode_t>(CUDNN_ATTR_ENGINEHEUR_MODE) ==
      CUDNN_HEUR_MODE_FALLBACK) {
    return {kLastResort};
  }
  std::vector<Engine> engines{kReducesPrecision, kConvertsInputs, kRefusesToPlan, kGreedy};
  if (has("nan-engine")) engines.push_back(kLeavesNans);
  if (has("reversing-engine")) engines.push_back(kReverses);
  if (has("omitting-engine")) engines.push_back(kOmitsExtras);
  // With two that work they are timed, which for a large layer takes long on a CPU.
  if (convolution.products() < 20'000'000) engines.push_back(kUnrepeatable);
  engines.insert(engines.end(), {kSound, kCompiles});
  return engines;
}

std::vector<cudnnBackendNumericalNote_t> numerical_notes(Engine engine) {
  if (engine == kLastResort || (engine == kSound && has("plain-engine"))) return {};
  std::vector notes{CUDNN_NUMERICAL_NOTE_TENSOR_CORE};
  if (engine == kUnrepeatable) notes.push_back(CUDNN_NUMERICAL_NOTE_NONDETERMINISTIC);
  if (engine == kConvertsInputs) notes.push_back(CUDNN_NUMERICAL_NOTE_DOWN_CONVERT_INPUTS);
  if (engine == kReducesPrecision) {
    notes.push_back(CUDNN_NUMERICAL_NOTE_REDUCED_PRECISION_REDUCTION);
  }
  return notes;
}

// Here a configuration holds the attributes of its engine.
Engine engine_of(const BackendObject& object) {
  return object.one<Engine>(CUDNN_ATTR_ENGINE_GLOBAL_INDEX);
}

struct Plan {
  explicit Plan(const BackendObject& plan)
      : configuration(plan.part(CUDNN_ATTR_EXECUTION_PLAN_ENGINE_CONFIG)),
        engine(engine_of(configuration)),
        convolution(configuration.part(CUDNN_ATTR_ENGINE_OPERATION_GRAPH)),
        odd(convolution.input().samples % 2 == 1) {}

  std::int64_t workspace() const {
    if (engine == kGreedy) return std::int64_t{1} << 30;
    return engine != kSound ? 0 : odd ? 2048 : 1024;
  }

  const BackendObject& configuration;
  Engine engine;
  GraphConvolution convolution;
  bool odd;
};

// The quirks "slow-engine-N", "slow-fused" and "slow-unfused" decide a timing.
void distort(Engine engine, bool fused, Floats& values) {
  if (has("slow-engine-" + std::to_string(engine)) || has(fused ? "slow-fused" : "slow-unfused")) {
    std::this_thread::sleep_for(std::chrono::milliseconds(40));
  }
  if (engine == kLeavesNans) values.back() = NAN;
  if (engine == kReverses) std::ranges::reverse(values);
  if (engine == kUnrepeatable) {
    static std::atomic<std::uint64_t> runs = 0;
    Random random(++runs);
    for (float& value : values) value *= static_cast<float>(1 + random.uniform(-2e-7, 2e-7));
  }
}

template <typename T>
cudnnStatus_t give(const std::vector<T>& values, std::int64_t most, std::int64_t* count, void* to) {
  *count = std::min<std::int64_t>(most, values.size());
  std::copy_n(values.begin(), *count, static_cast<T*>(to));
  return CUDNN_STATUS_SUCCESS;
}

// Like the real one, it counts more than it gives.
cudnnStatus_t give_configurations(const BackendObject& heuristics, std::int64_t most,
                                  std::int64_t* count, void* const* to) {
  const std::vector<Engine> engines = list_engines(heuristics);
  const auto listed = static_cast<std::int64_t>(engines.size());
  *count = most == 0 ? listed + 2 : std::min(most, listed);
  for (std::int64_t i = 0; i < std::min(most, listed); ++i) {
    BackendObject& configuration = BackendObject::of(to[i]);
    configuration.put(CUDNN_ATTR_ENGINE_GLOBAL_INDEX, engines[i]);
    configuration.put(CUDNN_ATTR_ENGINE_OPERATION_GRAPH,
                      heuristics.one<void*>(CUDNN_ATTR_ENGINEHEUR_OPERATION_GRAPH));
    configuration.finalized = true;
  }
  return CUDNN_STATUS_SUCCESS;
}

}  // namespace

extern "C" {

cudnnStatus_t cudnnBackendFinalize(cudnnBackendDescriptor_t descriptor) {
  BackendObject& object = BackendObject::of(descriptor);
  if (object.type == CUDNN_BACKEND_OPERATIONGRAPH_DESCRIPTOR) {
    demand(object.has(CUDNN_ATTR_OPERATIONGRAPH_HANDLE), "a graph has a handle, as before 9.8");
  } else if (object.type == CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR) {
    const auto mode = object.one<cudnnBackendHeurMode_t>(CUDNN_ATTR_ENGINEHEUR_MODE);
    if (has("no-heuristics") && mode != CUDNN_HEUR_MODE_FALLBACK) return CUDNN_STATUS_NOT_SUPPORTED;
  } else if (object.type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    const Engine engine = Plan(object).engine;
    demand(engine != kReducesPrecision && engine != kConvertsInputs, "no engine loses precision");
    demand(engine != kCompiles, "nothing is compiled while an earlier engine works");
    if (engine == kRefusesToPlan) return CUDNN_STATUS_NOT_SUPPORTED;
  }
  object.finalized = true;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor,
                                       cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t /*type*/, std::int64_t most,
                                       std::int64_t* count, void* to) {
  const BackendObject& object = BackendObject::of(descriptor);
  demand(object.finalized, "attributes are read after a descriptor is finalized");
  switch (name) {
    case CUDNN_ATTR_ENGINEHEUR_RESULTS:
      return give_configurations(object, most, count, static_cast<void**>(to));
    case CUDNN_ATTR_ENGINECFG_ENGINE:
      BackendObject::of(*static_cast<void**>(to)) = object;
      *count = 1;
      return CUDNN_STATUS_SUCCESS;
    case CUDNN_ATTR_ENGINE_GLOBAL_INDEX:
      return give(std::vector<std::int64_t>{engine_of(object)}, most, count, to);
    case CUDNN_ATTR_ENGINE_NUMERICAL_NOTE:
      return give(numerical_notes(engine_of(object)), most, count, to);
    case CUDNN_ATTR_ENGINE_BEHAVIOR_NOTE:
      return give(std::vector<cudnnBackendBehaviorNote_t>(engine_of(object) == kCompiles ? 1 : 0,
                                                          CUDNN_BEHAVIOR_NOTE_RUNTIME_COMPILATION),
                  most, count, to);
    case CUDNN_ATTR_EXECUTION_PLAN_WORKSPACE_SIZE:
      return give(std::vector{Plan(object).workspace()}, most, count, to);
    default:
      return CUDNN_STATUS_NOT_SUPPORTED;
  }
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t execution_plan,
                                  cudnnBackendDescriptor_t variant_pack) {
  const BackendObject& object = BackendObject::of(execution_plan);
  const BackendObject& pack = BackendObject::of(variant_pack);
  demand(object.finalized && pack.finalized &&
             object.one<void*>(CUDNN_ATTR_EXECUTION_PLAN_HANDLE) == handle,
         "a finalized plan runs on the handle that it was made for");
  const Plan plan(object);
  demand(plan.engine != kGreedy, "the workspace keeps to its limit");
  if (plan.engine == kUnrepeatable && plan.odd) return CUDNN_STATUS_NOT_SUPPORTED_SHAPE;
  use_workspace(handle, pack.one<void*>(CUDNN_ATTR_VARIANT_PACK_WORKSPACE), plan.workspace(),
                plan.workspace());
  const bool fused = plan.convolution.fused();
  plan.convolution.run(
      handle, pack, plan.engine != kOmitsExtras,
      [engine = plan.engine, fused](Floats& values) { distort(engine, fused, values); });
  return CUDNN_STATUS_SUCCESS;
}

}  // extern "C"
}  // namespace paceline::simulation
