#pragma once

#include <cstdint>

#include "common/base/clock.h"
#include "worker/kvstore/position/batch_assigner.h"
#include "worker/train/loop/program_state.h"
#include "worker/train/loop/stepper.h"
#include "worker/train/loop/weight_sharing.h"
#include "worker/train/weights/epoch_files.h"

namespace paceline {

// The course of a run: epochs, validation and checkpoints, with a regroup between any two. What
// follows a regroup depends only on the program state and the terms, so a worker can join at any of
// them, and a run can be resumed at any. The arguments outlive it.
class Trainer {
 public:
  Trainer(const Flags& flags, const Settings& settings, const Feeds& feeds, Model& model,
          KVStore& store, WeightSharing& sharing, const EpochFiles& files, ProgramState start,
          Balancing* balancing);

  void run();

 private:
  void regroup();
  void join();
  void train();
  void end_epoch();
  void validate_epoch();
  void save_weights(std::uint64_t epochs);
  void checkpoint(const Position& position);
  bool is_cut_short(const Position& position) const;
  void mark(const Position& position);
  bool is_due(std::uint64_t step) const;
  bool wants_checkpoint(bool last) const;
  ProgramState state_at(const Position& position) const;

  const Flags* flags_;
  const Settings* settings_;
  Feeds feeds_;
  Model* model_;
  KVStore* store_;
  WeightSharing* sharing_;
  const EpochFiles* files_;
  Balancing* balancing_;  // null: shares are equal
  ProgramState state_;    // but the assigner has the position, and the model the loss scale
  std::string lasting_state_ = encode_lasting_part(state_);
  Terms terms_;
  BatchAssigner assigner_;
  Stepper stepper_;
  Time epoch_start_ = Clock::now();
};

}  // namespace paceline
