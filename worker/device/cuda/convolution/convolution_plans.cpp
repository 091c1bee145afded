#include "worker/device/cuda/convolution/convolution_plans.h"

#include <algorithm>
#include <array>
#include <limits>
#include <optional>
#include <tuple>
#include <utility>

#include "common/base/units.h"
#include "worker/device/cuda/convolution/plan_trial.h"
#include "worker/device/cuda/convolution/workspace_limit.h"

namespace paceline::cuda {
namespace {

// Of the forty or so that the heuristics list.
constexpr int kMostTimedPlans = 16;

const char* result_name(Direction direction) {
  constexpr std::array kNames{"the output", "the input's gradient", "the weights' gradient"};
  return kNames[static_cast<int>(direction)];
}

// Keeps the first reason for which an engine was passed over.
void note(std::string& first, std::int64_t engine, const std::string& reason) {
  if (first.empty()) first = fmt::format("engine {}: {}", engine, reason);
}

std::optional<ExecutionPlan> build_plan(const Gpu& gpu, Engine engine, std::string& refusal) {
  const std::int64_t index = engine.index;
  try {
    return ExecutionPlan({gpu.layers().cudnn()}, std::move(engine));
  } catch (const Error& error) {
    note(refusal, index, error.what());
    return std::nullopt;
  }
}

// Last resorts and engines without tensor cores can take seconds to run, as others do to compile.
bool could_beat(const Engine& engine, const Engine& best) {
  return engine.recommended && !engine.compiles && (engine.tensor_cores || !best.tensor_cores);
}

ExecutionPlan& fastest(PlanTrial& trial, std::vector<ExecutionPlan>& plans) {
  ExecutionPlan* best = &plans.front();
  if (plans.size() == 1) return *best;
  float least = std::numeric_limits<float>::infinity();
  for (ExecutionPlan& plan : plans) {
    if (const float time = trial.time(plan, least); time < least) {
      best = &plan;
      least = time;
    }
  }
  return *best;
}

}  // namespace

ConvolutionPlans::ConvolutionPlans(Gpu& gpu, const ConvolutionProblem& full)
    : gpu_(&gpu), full_(full) {
  tune();
  reserved_bytes_ = std::max(plans_.at(full.samples).workspace_bytes(),
                             WorkspaceLimit(gpu.properties.totalGlobalMem).spare());
  const std::scoped_lock lock(gpu.launching);
  gpu.layers().workspace.reserve(reserved_bytes_);
}

void ConvolutionPlans::tune() {
  PlanTrial trial(*gpu_, full_);
  const bool timed = gpu_->tuning != Tuning::kDeterministic;
  const std::size_t card = gpu_->properties.totalGlobalMem;
  // Deterministic runs must choose alike, whatever is free.
  WorkspaceLimit limit(card, timed ? gpu_->free_bytes() / 2 : card);

  std::vector<ExecutionPlan> passed;
  std::string refusal;
  std::string mistake;
  bool tried_tensor_cores = false;
  for (Engine& engine : engines_for(full_.samples)) {
    const std::int64_t index = engine.index;
    if (wrong_.contains(index)) continue;
    if (!passed.empty() && !could_beat(engine, passed.front().engine())) continue;
    tried_tensor_cores = tried_tensor_cores || engine.tensor_cores;
    std::optional<ExecutionPlan> plan = build_plan(*gpu_, std::move(engine), refusal);
    if (!plan) continue;
    if (!limit.admits(plan->workspace_bytes())) {
      note(refusal, index, "it needs a workspace of " + format_bytes(plan->workspace_bytes()));
      continue;
    }
    const PlanTrial::Fault fault = trial.check(*plan);
    if (fault.wrong) wrong_.insert(index);
    if (!fault.reason.empty()) {
      note(fault.wrong ? mistake : refusal, index, fault.reason);
      continue;
    }
    passed_.insert(index);
    passed.push_back(std::move(*plan));
    if (!timed || passed.size() == kMostTimedPlans) break;
  }
  if (passed.empty()) give_up(full_.samples, mistake.empty() ? refusal : mistake);

  const bool has_tensor_cores = std::ranges::any_of(
      passed, [](const ExecutionPlan& plan) { return plan.engine().tensor_cores; });
  ExecutionPlan& best = fastest(trial, passed);
  if (!mistake.empty()) {
    fallback_ = fmt::format("for {}, cuDNN's {}", result_name(full_.direction), mistake);
  } else if (!best.engine().recommended) {
    fallback_ = fmt::format("for {}, cuDNN has only a last resort{}{}",
                            result_name(full_.direction), refusal.empty() ? "" : "; ", refusal);
  } else if (tried_tensor_cores && !has_tensor_cores) {
    fallback_ = fmt::format("for {}, no plan with tensor cores runs; {}",
                            result_name(full_.direction), refusal);
  }
  plans_.emplace(full_.samples, std::move(best));
}

void ConvolutionPlans::run(int samples, const ConvolutionArrays& arrays) {
  if (const auto known = plans_.find(samples); known != plans_.end()) {
    check(known->second.execute(gpu_->layers().cudnn(), arrays, gpu_->layers().workspace),
          "cudnnBackendExecute");
  } else {
    plans_.emplace(samples, plan_and_run(samples, arrays));
  }
}

// Nothing can be tried out within a step, so engines that passed at the full batch come first.
ExecutionPlan ConvolutionPlans::plan_and_run(int samples, const ConvolutionArrays& arrays) const {
  std::vector<Engine> engines = engines_for(samples);
  std::erase_if(engines, [&](const Engine& engine) { return wrong_.contains(engine.index); });
  std::ranges::stable_sort(engines, {}, [&](const Engine& engine) {
    return std::tuple(!engine.recommended, engine.compiles, !passed_.contains(engine.index));
  });
  std::string refusal;
  const auto runs = [&](const ExecutionPlan& plan) {
    const cudnnStatus_t status =
        plan.execute(gpu_->layers().cudnn(), arrays, gpu_->layers().workspace);
    if (CUDNN_STATUS_CATEGORY(status) == CUDNN_STATUS_NOT_SUPPORTED) {
      note(refusal, plan.engine().index, explain(status));
      return false;
    }
    check(status, "cudnnBackendExecute");
    return true;
  };
  std::multimap<std::size_t, ExecutionPlan> too_large;
  for (Engine& engine : engines) {
    std::optional<ExecutionPlan> plan = build_plan(*gpu_, std::move(engine), refusal);
    if (!plan) continue;
    if (const std::size_t bytes = plan->workspace_bytes(); bytes > reserved_bytes_) {
      too_large.emplace(bytes, std::move(*plan));
    } else if (runs(*plan)) {
      return std::move(*plan);
    }
  }
  for (auto& [bytes, plan] : too_large) {
    if (runs(plan)) return std::move(plan);
  }
  give_up(samples, refusal);
}

std::vector<Engine> ConvolutionPlans::engines_for(int samples) const {
  ConvolutionProblem problem = full_;
  problem.samples = samples;
  try {
    return find_engines({gpu_->layers().cudnn()}, problem, gpu_->tuning == Tuning::kDeterministic);
  } catch (const Error& error) {
    give_up(samples, error.what());
  }
}

void ConvolutionPlans::give_up(int samples, const std::string& reason) const {
  throw NoPlan(fmt::format("cuDNN has no plan for {} at a batch of {} in {}: {}",
                           result_name(full_.direction), samples, name_of(full_.form.type),
                           reason.empty() ? "it lists no suitable engine" : reason),
               !wrong_.empty());
}

std::string ConvolutionPlans::method() const {
  const Engine& engine = plans_.at(full_.samples).engine();
  return fmt::format("{}{}", engine.index, engine.tensor_cores ? "t" : "");
}

}  // namespace paceline::cuda
