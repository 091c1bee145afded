#include "worker/train/loop/local_training.h"

#include <fmt/core.h>

#include <cstring>
#include <span>
#include <vector>

#include "common/base/error.h"
#include "common/program/checkpoint_options.h"

namespace paceline {
namespace {

// Begins the state of a worker's optimizer in a checkpoint. Each parameter's arrays follow.
struct OwnOptimizerHead {
  std::uint64_t updates = 0;
  float loss_scale = 0;  // zero: there is none
  std::int32_t clean_steps = 0;
};

std::vector<LocalTensor> local_tensors_of(const Graph& graph) {
  std::vector<LocalTensor> tensors;
  for (const Parameter& parameter : graph.parameters()) {
    LocalTensor& tensor = tensors.emplace_back();
    tensor.name = parameter.name;
    tensor.layout = parameter.layout;
    tensor.averaged = is_running_statistic(parameter.kind);
    tensor.counter_name = parameter.counter_name;
  }
  return tensors;
}

}  // namespace

KVStore make_own_store() { return KVStore(StoreConfig{.type = "device", .save_model = false}); }

LocalTraining::LocalTraining(const Settings& settings, Model& model, KVStore& own, KVStore& job)
    : settings_(&settings),
      model_(&model),
      own_(&own),
      job_(&job),
      weights_(model, own),
      steps_(job, local_tensors_of(model.graph()), weights_, settings.local_steps.value()) {
  model.note_work_in(job.accounts());
}

// Another optimizer finds no state of its own.
std::string LocalTraining::optimizer_state_name() const {
  return fmt::format("optimizer{}-{}", static_cast<int>(settings_->optimizer.rule), job_->rank());
}

void LocalTraining::save() {
  own_->wait_all();
  steps_.save();
  // Whoever goes on from a job with a quorum starts as a joiner does.
  if (!steps_.has_quorum()) save_optimizer();
}

void LocalTraining::save_optimizer() {
  const std::string name = optimizer_state_name();
  const std::vector<Parameter>& parameters = model_->graph().parameters();
  OwnOptimizerHead head{.updates = own_->resident(parameters.front().name).updates};
  if (const std::optional<LossScale>& scale = model_->loss_scale_state()) {
    head.loss_scale = scale->value();
    head.clean_steps = scale->clean_steps();
  }
  job_->write_state(name, std::as_bytes(std::span(&head, 1)));
  std::vector<float> values;
  for (std::size_t tensor = 0; tensor < parameters.size(); ++tensor) {
    values.resize(parameters[tensor].count);
    for (std::size_t array = 0; array < weights_.state_arrays(tensor); ++array) {
      weights_.read_state(tensor, array, values);
      job_->write_state(name, std::as_bytes(std::span(values)));
    }
  }
}

void LocalTraining::restore() {
  const bool has_own_weights = steps_.restore();
  if (has_own_weights && restore_optimizer()) return;
  if (job_->rank() != 0 || job_->resumed()->states.empty()) return;
  const char* warning =
      has_own_weights
          ? "the checkpoint is of another optimizer, so each worker's starts afresh."
          : "the checkpoint is of other workers or local steps, or of a job without --min-workers. "
            "The steps that its workers had not sent are lost, and each optimizer starts afresh.";
  job_->report(InputReport{.warnings = {warning}});
}

bool LocalTraining::restore_optimizer() {
  const std::string name = optimizer_state_name();
  const std::vector<Parameter>& parameters = model_->graph().parameters();
  std::uint64_t size = sizeof(OwnOptimizerHead);
  for (std::size_t tensor = 0; tensor < parameters.size(); ++tensor)
    size += weights_.state_arrays(tensor) * parameters[tensor].count * sizeof(float);
  const Resumed resumed = job_->resumed().value();
  if (!resumed.states.contains(name) || resumed.states.at(name) != size) return false;

  // In one piece, since each read costs a round trip.
  std::vector<float> state(size / sizeof(float));
  job_->read_state(name, 0, std::as_writable_bytes(std::span(state)));
  OwnOptimizerHead head;
  std::memcpy(static_cast<void*>(&head), state.data(), sizeof(head));
  if (head.loss_scale != 0) {
    if (!(head.loss_scale >= 1 && head.loss_scale <= LossScale::kLargest))
      fail<CannotResume>("the checkpoint's state '{}' has an impossible loss scale", name);
    model_->restore(LossScale(head.loss_scale, head.clean_steps));
  }
  std::span<const float> rest = std::span(state).subspan(sizeof(head) / sizeof(float));
  for (std::size_t tensor = 0; tensor < parameters.size(); ++tensor) {
    const std::size_t count = parameters[tensor].count;
    own_->set_resident_updates(parameters[tensor].name, head.updates);
    for (std::size_t array = 0; array < weights_.state_arrays(tensor); ++array) {
      weights_.write_state(tensor, array, rest.first(count));
      rest = rest.subspan(count);
    }
  }
  return true;
}

}  // namespace paceline
