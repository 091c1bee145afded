#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "common/tensor/dtype.h"
#include "worker/kvstore/position/balancer.h"
#include "worker/kvstore/position/position.h"
#include "worker/train/config/inheritance.h"
#include "worker/train/config/loss_scale.h"
#include "worker/train/config/recipe.h"

namespace paceline {

// What a position refers to, so that a run cannot go on with others.
struct RunIdentity {
  std::uint64_t seed = 0;
  bool async = false;
  std::uint64_t samples = 0;            // in an epoch
  std::optional<std::uint64_t> labels;  // their fingerprint; none: synthetic data
  bool paced = false;                   // so the updates are made up
  std::optional<std::uint64_t> images;  // their fingerprint; the first release kept none

  bool operator==(const RunIdentity&) const = default;
};

// What comes next. Validation follows the last step of an epoch, and of the run.
enum class Phase : std::uint8_t { kTraining, kValidating, kValidated };

// All that the trainer adds to a checkpoint, or hands to a joiner. The learning rate follows
// from the position.
struct ProgramState {
  RunIdentity identity;
  // These two have defaults that follow the number of workers and the length of the run.
  std::uint64_t global_batch = 1;
  double warmup_epochs = 0;
  bool leases_steps = false;  // a step is one worker's batch

  Position position;
  Phase phase = Phase::kTraining;
  std::optional<LossScale> loss_scale;
  std::uint64_t saved_step = 0;  // of the latest checkpoint
  std::optional<DType> dtype;    // none in a checkpoint from before it was recorded

  // Empty in a checkpoint of the first release.
  Inheritance inheritance;
  Recipe recipe;
  std::string run;  // marks the files of --model-prefix as this run's; empty without those

  ShareRecord shares;  // with --balance 1, and only for a joiner
};

// JSON.
std::string encode(const ProgramState& state);
// The same in two parts, since the second is needed for every step. It reads only the position, the
// phase, the loss scale and the saved step.
std::string encode_lasting_part(const ProgramState& state);
std::string encode(const ProgramState& state, std::string lasting_part);

// Throws CannotResume unless `encode` could have written `text`.
ProgramState decode_program_state(const std::string& text);

// Throws CannotResume with every difference in their identities, and every flag that `now` has
// forgotten. With `allow_changes`, only with those that leave the position without a meaning.
void require_same_run(const ProgramState& saved, const ProgramState& now, bool allow_changes);

}  // namespace paceline
