#include "scheduler/checkpoint/checkpoint_coordinator.h"

#include <fmt/format.h>

#include <algorithm>
#include <limits>
#include <numeric>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/protocol/wire_conversion.h"
#include "common/tensor/update_rule.h"
#include "scheduler/checkpoint/checkpoint_fit.h"

namespace paceline {
namespace {

constexpr std::uint64_t kUntilRegrouped = std::numeric_limits<std::uint64_t>::max();

}  // namespace

CheckpointCoordinator::CheckpointCoordinator(int servers, const CheckpointOptions& options,
                                             std::optional<ResumePoint> resumed, Events events)
    : events_(std::move(events)), layout_(servers), resumed_(std::move(resumed)) {
  terms_.set_enabled(options.keep != 0);
  terms_.set_every_steps(terms_.enabled() ? options.every_steps.value_or(0) : 0);
  terms_.set_stop_seconds(options.stop_seconds);
  if (!resumed_) return;
  Checkpoint& saved = resumed_->checkpoint;
  terms_.set_resumed(true);
  terms_.set_step(saved.step);
  terms_.set_program_state(saved.program_state);
  for (KeyState& key : std::exchange(saved.keys, {})) {
    const std::string name = key.name;
    unclaimed_[name] = std::move(key);
  }
}

void CheckpointCoordinator::agreed(const wire::Barrier& barrier) {
  // The barrier after a declaration is init's second, when the servers have the keys.
  hand_out();
  resident_ = resident_ || barrier.resident();
  if (barrier.has_description()) describe(barrier.description());
  if (barrier.has_declaration()) declare(barrier.declaration());
}

void CheckpointCoordinator::describe(const wire::RunDescription& description) {
  blank_.model_json = description.model_json();
  blank_.settings.clear();
  for (const wire::Setting& setting : description.settings()) {
    if (!setting.local()) blank_.settings.emplace_back(setting.name(), setting.value());
  }
  if (!resumed_) return;
  for (const wire::Setting& phrase : description.phrases()) {
    if (phrase.name() == "other-model") other_way_ = " " + phrase.value();
  }
  const Checkpoint& saved = resumed_->checkpoint;
  if (const std::string found = model_difference(saved.model_json, blank_.model_json);
      !found.empty()) {
    refuse(found);
  }
  for (const std::string& change : changed_settings(saved.settings, blank_.settings)) {
    events_.warn("since the checkpoint, " + change);
  }
}

void CheckpointCoordinator::declare(const wire::Declaration& declaration) {
  // A program may add keys as it goes on, but only after those that it had.
  const bool required = !unclaimed_.empty();
  for (const wire::Key& key : declaration.keys()) {
    const TensorLayout layout = layout_of(key);
    const std::uint32_t number = layout_.add_key(element_count(layout.shape));
    blank_.keys.push_back({key.name(), key.counter_name(), layout});
    if (resumed_) claim(number, required);
    // A key without an optimizer of its own gets one with each push, which may be Adam.
    const Optimizer optimizer =
        key.has_optimizer() ? from_wire(key.optimizer()) : Optimizer{UpdateRule::kAdam};
    most_bytes_ += layout_.elements(number) * sizeof(float) * (1 + state_arrays(optimizer));
  }
  check_memory();
}

// Only a warning: the program may never take one, and a fast disk needs room for just one.
void CheckpointCoordinator::check_memory() {
  constexpr std::uint64_t kMostHeld = 3;  // being gathered, waiting, and being written
  // Not worth a look at the host after each of many small declarations.
  constexpr std::uint64_t kSlightBytes = std::uint64_t{64} << 20;
  if (!terms_.enabled() || warned_of_memory_ || most_bytes_ < kSlightBytes) return;
  const std::uint64_t free = events_.free_memory();
  if (kMostHeld * most_bytes_ <= free) return;
  warned_of_memory_ = true;
  events_.warn(
      fmt::format("a checkpoint of this job takes up to {} with its optimizer state. The scheduler "
                  "holds up to three, and only {} of its host's memory is free. Start the job from "
                  "a host with more, or pass --keep-checkpoints 0.",
                  format_bytes(most_bytes_), format_bytes(free)));
}

void CheckpointCoordinator::claim(std::uint32_t number, bool required) {
  const KeyState& declared = blank_.keys[number];
  auto saved = unclaimed_.extract(declared.name);
  if (!saved && required) refuse(fmt::format("it has no key '{}'", declared.name));
  if (!saved) {
    return events_.warn(fmt::format(
        "key '{}' is not in the checkpoint, and starts from init's values", declared.name));
  }
  KeyState& key = saved.mapped();
  if (shape_in_file(key.layout) != shape_in_file(declared.layout)) {
    refuse(fmt::format("key '{}' has shape ({}) there and ({}) here", key.name,
                       fmt::join(shape_in_file(key.layout), ", "),
                       fmt::join(shape_in_file(declared.layout), ", ")));
  }
  change_layout(key, declared.layout);
  claimed_[number] = std::move(key);
}

void CheckpointCoordinator::hand_out() {
  if (claimed_.empty() || workers_.empty()) return;
  std::vector<int> ranks;
  for (const auto& [rank, taken] : workers_) ranks.push_back(rank);
  for (const auto& [number, key] : std::exchange(claimed_, {})) {
    for (int server = 0; server < layout_.servers(); ++server) {
      restorer_.add_state(wire::SERVER, server, number, key, layout_.chunks_on(number, server));
    }
    if (resident_) {
      std::vector<std::uint32_t> all(layout_.chunks(number));
      std::iota(all.begin(), all.end(), 0);
      restorer_.add_state(wire::WORKER, ranks.front(), number, key, all);
    }
    // A worker adds up what it is handed, so with fewer workers no gradient is lost.
    for (const auto& [worker, residual] : key.residuals) {
      restorer_.add_residual(ranks[worker % ranks.size()], number, residual);
    }
  }
}

void CheckpointCoordinator::require_all_claimed() {
  if (unclaimed_.empty()) return;
  refuse(fmt::format("it has key '{}', and this job has not", unclaimed_.begin()->first));
}

void CheckpointCoordinator::refuse(const std::string& difference) {
  refused_ = true;
  fail(
      "cannot resume {}, which is a checkpoint of another model: {}.\n  Use the flags of the run "
      "that took it.{}",
      resumed_->name, difference, other_way_);
}

void CheckpointCoordinator::receive(wire::Role role, int rank,
                                    const Packet<wire::ToScheduler>& packet) {
  const wire::CheckpointPart& part = packet.header.checkpoint();
  if (part.applied()) return restorer_.applied(role, rank);
  if (!terms_.enabled() || part.number() != gathered_ + 1) {
    fail<StrayMessage>("its checkpoint is out of turn");
  }
  require_all_claimed();
  if (!gathering_) gathering_.emplace(blank_, layout_);
  gathering_->add(role, rank, part, packet.payloads);
  if (role == wire::WORKER && !early_history_) early_history_ = events_.history();
  if (role == wire::WORKER || part.last()) advance();
}

void CheckpointCoordinator::advance() {
  if (!gathering_) return;
  const std::uint64_t number = gathered_ + 1;
  bool began = true;
  bool finished = gathering_->servers_finished();
  for (const auto& [rank, taken] : workers_) {
    if (taken >= number) continue;
    began = began && gathering_->began(rank);
    finished = finished && gathering_->finished(rank);
  }
  if (began && !late_history_) late_history_ = events_.history();
  if (!finished) return;

  if (gathering_->has_step() && (number < unsound_from_ || number > unsound_to_)) {
    Checkpoint checkpoint = gathering_->take();
    // A worker's reports up to the cut come before its first part. In sync mode no later step can
    // end before all have sent that. In async mode one can, but there they had all regrouped.
    checkpoint.history =
        (late_history_->steps <= checkpoint.step ? late_history_ : early_history_)->text;
    events_.gathered(std::move(checkpoint));
  } else {
    events_.warn("a checkpoint was dropped, because a worker was lost while it was taken");
  }
  gathering_.reset();
  early_history_.reset();
  late_history_.reset();
  gathered_ = number;
  for (const auto& [rank, taken] : workers_) tell_gathered(rank);
}

void CheckpointCoordinator::tell_gathered(int worker) {
  wire::CheckpointPart& part = orders_.emplace_back(CheckpointOrder{wire::WORKER, worker}).part;
  part.set_number(gathered_);
  part.set_gathered(true);
}

void CheckpointCoordinator::worker_entered(int rank, std::uint64_t taken) {
  workers_[rank] = taken;
  if (gathered_ > 0) tell_gathered(rank);
}

void CheckpointCoordinator::worker_left(int rank) {
  require_all_claimed();
  workers_.erase(rank);
  advance();
}

void CheckpointCoordinator::worker_lost(int rank) {
  restorer_.forget(wire::WORKER, rank);
  const auto worker = workers_.extract(rank);
  if (!worker) return;
  const bool did_its_part = gathering_ && gathering_->finished(rank);
  const std::uint64_t first = std::max(worker.mapped(), gathered_ + (did_its_part ? 1 : 0)) + 1;
  unsound_from_ = unsound_to_ > gathered_ ? std::min(unsound_from_, first) : first;
  unsound_to_ = kUntilRegrouped;
  advance();
}

void CheckpointCoordinator::regrouped(std::uint64_t taken) {
  unsound_to_ = std::min(unsound_to_, taken);
}

std::vector<CheckpointOrder> CheckpointCoordinator::take_orders() {
  restorer_.release(orders_);
  return std::exchange(orders_, {});
}

}  // namespace paceline
