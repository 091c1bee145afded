#pragma once

#include <string>

#include "worker/kvstore/local/local_steps.h"
#include "worker/train/loop/weight_sharing.h"
#include "worker/train/model/device_weights.h"

namespace paceline {

// A store that runs alone, for a model that takes the steps of its own optimizer on its devices.
KVStore make_own_store();

// Local steps: the model trains on such a store, and its weights meet the other workers' in `job`.
class LocalTraining final : public WeightSharing {
 public:
  // Collective. The arguments outlive it. `model` has been initialised on `own`, and now gets the
  // shared weights.
  LocalTraining(const Settings& settings, Model& model, KVStore& own, KVStore& job);

  bool keeps_own_weights() const override { return true; }
  void restore() override;
  void after_step() override { steps_.after_step(model_->step_samples()); }
  void settle() override { steps_.synchronize(); }
  void save() override;

 private:
  std::string optimizer_state_name() const;
  void save_optimizer();
  bool restore_optimizer();

  const Settings* settings_;
  Model* model_;
  KVStore* own_;
  KVStore* job_;
  DeviceWeights weights_;
  LocalSteps steps_;
};

}  // namespace paceline
