#include "scheduler/checkpoint/checkpoint_coordinator.h"

#include <algorithm>
#include <limits>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/protocol/byte_frames.h"
#include "common/protocol/checkpoint_part.h"
#include "common/protocol/table_conversion.h"
#include "common/protocol/wire_conversion.h"

namespace paceline {
namespace {

constexpr std::uint64_t kUntilRegrouped = std::numeric_limits<std::uint64_t>::max();
constexpr std::uint64_t kLastCheckpoint = kUntilRegrouped - 1;  // the number that no worker reaches
// How long training may wait for a disk that does nothing, and for one that is slow.
constexpr Seconds kLongestStall{3};
constexpr Seconds kLongestHold{30};
// Within this time of the workers, a shard opens a checkpoint, unless it has missed the marker.
constexpr Seconds kTimeToOpen{2};

// Enough to fill a fast link, as far as the members' windows together stay small.
std::uint64_t window_for(const JobConfig& job) {
  constexpr std::uint64_t kMiB = std::uint64_t{1} << 20;
  return std::clamp(64 * kMiB / (job.workers + job.servers), kMiB, 8 * kMiB);
}

}  // namespace

CheckpointCoordinator::CheckpointCoordinator(const JobConfig& job, const CheckpointOptions& options,
                                             std::optional<ResumePoint> resumed,
                                             CheckpointSink& sink, Events events)
    : sink_(&sink), events_(std::move(events)), job_(job.servers) {
  terms_.set_enabled(options.keep != 0);
  terms_.set_stop_seconds(options.stop_seconds);
  terms_.set_window_bytes(window_for(job));
  if (terms_.enabled()) {
    terms_.set_every_steps(options.every_steps.value_or(0));
    terms_.set_every_seconds(60 * options.every_minutes.value_or(kUsualCheckpointMinutes));
    terms_.set_asked_by_time(options.every_minutes > 0);
  }
  if (terms_.asked_by_time()) terms_.set_option("--checkpoint-minutes");
  if (terms_.every_steps() > 0) terms_.set_option("--checkpoint-steps");
  if (!options.resume.empty()) terms_.set_option("--resume");
  if (!resumed) return;
  terms_.set_resumed(true);
  terms_.set_step(saved_step_ = resumed->outline.step);
  terms_.set_program_state(resumed->outline.program_state);
  for (const auto& [name, bytes] : resumed->states) {
    wire::StatePiece& state = *terms_.add_states();
    state.set_name(name);
    state.set_bytes(bytes);
  }
  for (const ManifestTable& table : resumed->outline.tables) terms_.add_tables(table.name);
  restorer_.emplace(std::move(*resumed), job_);
}

void CheckpointCoordinator::on_event(const job_event::Any& event) {
  if (const auto* received = std::get_if<job_event::Received>(&event)) {
    const Member& from = *received->from;
    if (received->packet.header.has_checkpoint())
      receive(from.join.role(), from.is_worker() ? from.rank : received->shard, received->packet);
  } else if (const auto* started = std::get_if<job_event::Started>(&event)) {
    for (const Member* worker : started->roster->active()) workers_[worker->rank] = 0;
  } else if (const auto* barrier = std::get_if<job_event::Agreed>(&event)) {
    agreed(barrier->barrier);
  } else if (const auto* left = std::get_if<job_event::Left>(&event)) {
    worker_left(left->rank);
  } else if (const auto* lost = std::get_if<job_event::Lost>(&event)) {
    worker_lost(lost->worker.rank);
  } else if (const auto* entered = std::get_if<job_event::Entered>(&event)) {
    workers_[entered->worker->rank] = entered->checkpoints_taken;
    if (gathered_ > 0) tell_gathered(wire::WORKER, entered->worker->rank);
  } else if (const auto* regrouped = std::get_if<job_event::Regrouped>(&event)) {
    // Until now the workers' state did not owe the samples of those that were lost.
    unsound_to_ = std::min(unsound_to_, regrouped->checkpoints_taken);
    last_.regrouped();
  } else if (const auto* moved = std::get_if<job_event::ShardMoved>(&event)) {
    shard_moved(moved->shard);
  }
}

void CheckpointCoordinator::agreed(const wire::Barrier& barrier) {
  // The barrier after a declaration is init's second, when the servers have the keys.
  if (restorer_) restorer_->hand_out(workers_in(kLastCheckpoint), resident_);
  resident_ = resident_ || barrier.resident();
  if (barrier.has_description()) {
    job_.model_json = barrier.description().model_json();
    job_.settings.clear();
    for (const wire::Setting& setting : barrier.description().settings()) {
      if (!setting.local()) job_.settings.emplace_back(setting.name(), setting.value());
    }
    if (restorer_)
      std::ranges::for_each(restorer_->check_description(barrier.description()), events_.warn);
  }
  const std::uint32_t first = job_.layout.keys();
  for (const wire::Key& key : barrier.declaration().keys()) {
    const std::uint32_t number = job_.layout.add_key(element_count(layout_of(key).shape));
    job_.keys.emplace_back();
    if (key.has_table()) {
      job_.tables[number] = {key.name(), from_wire(key.table())};
    } else if (!key.transient()) {
      job_.keys.back() = {key.name(), key.counter_name(), layout_of(key)};
    }
  }
  if (restorer_) std::ranges::for_each(restorer_->claim_keys(first), events_.warn);
}

std::vector<int> CheckpointCoordinator::workers_in(std::uint64_t number) const {
  std::vector<int> ranks;
  for (const auto& [rank, taken] : workers_) {
    if (taken < number) ranks.push_back(rank);
  }
  return ranks;
}

void CheckpointCoordinator::receive(wire::Role role, int rank,
                                    const Packet<wire::ToScheduler>& packet) {
  const wire::CheckpointPart& part = packet.header.checkpoint();
  const bool worker = role == wire::WORKER;
  if (part.applied() && restorer_) {
    restorer_->applied(role, rank);
  } else if (part.number() == 0 && part.has_piece() && worker && restorer_) {
    restorer_->ask(rank, part.piece());
  } else if (part.has_mark() && worker) {
    last_.add_mark(rank, part.mark(), workers_in(kLastCheckpoint), job_.keys.size(), now_);
  } else if (part.has_held() && !worker && last_.has_begun()) {
    last_.on_answer(rank, part.held());
  } else if (part.number() == 0 || !terms_.enabled()) {
    fail<StrayMessage>("its checkpoint is out of turn");
  } else if (part.marker_lost()) {
    if (part.number() > gathered_ && !(round_ && round_->parts.finished(role, rank)))
      moved_.insert(rank);
  } else {
    gather(role, rank, packet);
  }
}

void CheckpointCoordinator::gather(wire::Role role, int rank,
                                   const Packet<wire::ToScheduler>& packet) {
  const wire::CheckpointPart& part = packet.header.checkpoint();
  if (part.waiting() > wire::CheckpointPart::TO_GO_ON) sink_->insist();
  // It was on its way when its checkpoint was given up, or when the job failed.
  const bool current = round_ && part.number() == round_->parts.number();
  if (!current && (part.number() <= gathered_ || failed_)) return;
  if (!current && (round_ || part.number() != gathered_ + 1))
    fail<StrayMessage>("its checkpoint is out of turn");
  if (!round_) round_.emplace(Round{{part.number(), job_, *sink_, terms_.window_bytes()}});
  if (part.out_of_room() || part.waiting() == wire::CheckpointPart::TO_GO_ON)
    round_->held_since = round_->held_since.value_or(now_);
  if (part.waiting() == wire::CheckpointPart::TO_LEAVE_AT_CUT) round_->idle.insert(rank);
  if (part.has_contents() && role == wire::SERVER) moved_.erase(rank);
  if (part.has_contents() && role == wire::WORKER) {
    if (restorer_) restorer_->require_all_claimed();
    if (!round_->early_history) round_->early_history = events_.history(std::nullopt);
  }
  round_->parts.add(role, rank, part, packet.payloads);
  drop_if_unsound();
  if (part.has_contents() || part.last()) advance();
}

void CheckpointCoordinator::advance() {
  if (!round_ || !round_->parts.step()) return;
  CheckpointGathering& parts = round_->parts;
  const std::uint64_t step = *parts.step();
  bool finished = true;
  for (const int rank : last_.has_begun() ? std::vector<int>() : workers_in(parts.number())) {
    if (!parts.opened(wire::WORKER, rank)) return;
    finished = finished && parts.finished(wire::WORKER, rank);
  }
  // A worker's reports up to the cut come before it opens. In sync mode no later step can end
  // before all have opened. In async mode one can, but there they had all regrouped.
  if (!round_->history) {
    round_->history =
        events_.steps() <= step ? events_.history(std::nullopt) : round_->early_history;
  }
  parts.plan_if_ready();
  if (!finished || !parts.shards_finished()) return;
  parts.finish(*round_->history);
  saved_step_ = step;
  gave_way_ = false;
  end_round(parts.number());
}

void CheckpointCoordinator::drop_if_unsound() {
  if (!round_ || last_.has_begun()) return;
  const std::uint64_t number = round_->parts.number();
  if (number < unsound_from_ || number > unsound_to_) return;
  events_.warn("a checkpoint was dropped, because a worker was lost while it was taken");
  give_up();
}

void CheckpointCoordinator::give_up() {
  sink_->give_up();
  end_round(round_->parts.number());
  for (int shard = 0; shard < job_.layout.servers(); ++shard) tell_gathered(wire::SERVER, shard);
}

void CheckpointCoordinator::take_again(const std::string& why) {
  events_.warn("a checkpoint is taken again, because " + why);
  give_up();
  next_due_ = now_;
}

void CheckpointCoordinator::end_round(std::uint64_t number) {
  round_.reset();
  next_due_.reset();
  gathered_ = number;
  if (failed_) return;
  for (const auto& [rank, taken] : workers_) tell_gathered(wire::WORKER, rank);
}

void CheckpointCoordinator::tell_gathered(wire::Role role, int rank) {
  wire::CheckpointPart& part = orders_.emplace_back(CheckpointOrder{role, rank}).part;
  part.set_number(gathered_);
  part.set_gathered(true);
}

void CheckpointCoordinator::worker_left(int rank) {
  if (restorer_) restorer_->require_all_claimed();
  // One that was interrupted may not have sent all of its part.
  if (round_ && round_->parts.has_heard(wire::WORKER, rank) &&
      !round_->parts.finished(wire::WORKER, rank)) {
    return worker_lost(rank);
  }
  workers_.erase(rank);
  advance();
}

void CheckpointCoordinator::worker_lost(int rank) {
  if (restorer_) restorer_->forget_worker(rank);
  const auto worker = workers_.extract(rank);
  if (!worker) return;
  last_.worker_lost(rank);
  const bool did_its_part = round_ && round_->parts.finished(wire::WORKER, rank);
  const std::uint64_t first = std::max(worker.mapped(), gathered_ + (did_its_part ? 1 : 0)) + 1;
  unsound_from_ = unsound_to_ > gathered_ ? std::min(unsound_from_, first) : first;
  unsound_to_ = kUntilRegrouped;
  drop_if_unsound();
  advance();
}

void CheckpointCoordinator::shard_moved(int shard) {
  last_.shard_moved();
  moved_.insert(shard);
  if (round_ && !round_->parts.finished(wire::SERVER, shard)) round_->parts.restart(shard);
}

std::vector<CheckpointRead> CheckpointCoordinator::take_reads() {
  return restorer_ ? restorer_->take_reads() : std::vector<CheckpointRead>();
}

void CheckpointCoordinator::steer(Job& job, Time now) {
  now_ = now;
  failed_ = job.phase() == JobPhase::kFailed;
  job.hold_members_on_failure(terms_.enabled());
  if (job.stopping() || job.ended()) sink_->insist();
  last_.note_history();
  if (round_ && !round_->parts.fault().empty()) take_again(round_->parts.fault());
  const bool needed = job.holds_members() && !abandoned_ && rescue(job);
  if (job.phase() == JobPhase::kRunning) {
    watch_disk(job);
    watch_moved_shards();
    call_if_due(job);
  }
  if (round_ && job.ended() && !needed) give_up();
  if (round_) {
    round_->parts.ask_for_tables(orders_);
    round_->parts.make_room(orders_);
  }
  for (CheckpointOrder& order : std::exchange(orders_, {})) job.send(std::move(order));
  if (job.holds_members() && !needed) job.release_members();
}

void CheckpointCoordinator::call_if_due(Job& job) {
  if (round_) return;
  if (!next_due_ && terms_.every_seconds() > 0) next_due_ = now_ + Seconds(terms_.every_seconds());
  if (next_due_ && now_ >= *next_due_ && job.call_checkpoint()) next_due_.reset();
}

// Giving up two in a row for a disk that is only slow could mean that none is ever saved.
void CheckpointCoordinator::watch_disk(const Job& job) {
  if (!round_ || !round_->held_since || sink_->has_room()) return;
  // It may be the one that the job stops for, which has a time limit of its own.
  if (job.stopping() && !round_->parts.step()) return;
  const bool stalled = sink_->stalled_for() >= kLongestStall;
  if (!stalled && (gave_way_ || now_ - *round_->held_since < kLongestHold)) return;
  events_.missed(stalled ? "training would have had to wait for a disk that has stalled"
                         : "training would have had to wait even longer for a slow disk");
  gave_way_ = true;
  give_up();
}

// A shard that has missed the cut still holds it only if the workers have pushed nothing since.
void CheckpointCoordinator::watch_moved_shards() {
  if (!round_ || !round_->history) return;
  const std::uint64_t number = round_->parts.number();
  const bool at_cut = round_->idle.size() >= workers_in(number).size();
  bool orphaned = false;
  for (const int shard : std::set(moved_)) {
    if (round_->parts.opened(wire::SERVER, shard)) continue;
    orphaned = !at_cut;
    if (orphaned) break;
    wire::CheckpointPart& part = orders_.emplace_back(CheckpointOrder{wire::SERVER, shard}).part;
    part.set_number(number);
    part.set_take(0);
    moved_.erase(shard);
  }
  if (!orphaned) return round_->orphaned_since.reset();
  if (!round_->orphaned_since) round_->orphaned_since = now_;
  if (now_ - *round_->orphaned_since < kTimeToOpen) return;
  take_again("a server was lost while it was taken");
}

bool CheckpointCoordinator::rescue(const Job& job) {
  for (int shard = 0; shard < job_.layout.servers(); ++shard) {
    if (job.reaches(wire::SERVER, shard)) continue;
    if (last_.has_begun())
      events_.warn("there is no last checkpoint, because a server was lost as well");
    return false;
  }
  if (round_ && (last_.has_begun() || can_finish_round(job))) return true;
  if (round_) give_up();
  return gathered_ != kLastCheckpoint && search(job);
}

bool CheckpointCoordinator::can_finish_round(const Job& job) const {
  const CheckpointGathering& parts = round_->parts;
  // A worker that has died may have taken its markers with it.
  bool markers_come = false;
  for (const int rank : workers_in(parts.number())) {
    const bool there = job.reaches(wire::WORKER, rank);
    if (!there && !parts.finished(wire::WORKER, rank)) return false;
    markers_come = markers_come || there;
  }
  for (int shard = 0; shard < job_.layout.servers(); ++shard) {
    if (!parts.opened(wire::SERVER, shard) && (!markers_come || moved_.contains(shard)))
      return false;
  }
  return round_->history.has_value();
}

bool CheckpointCoordinator::search(const Job& job) {
  if (refused()) return false;
  const bool has_workers = std::ranges::any_of(
      workers_, [&](const auto& worker) { return job.reaches(wire::WORKER, worker.first); });
  const LastCheckpoint::Situation situation{job_.layout.servers(), saved_step_,
                                            restorer_.has_value(), has_workers,
                                            Seconds(terms_.stop_seconds())};
  if (!last_.search(job, situation, now_, orders_)) return true;
  if (last_.found() != nullptr) take_last(*last_.found());
  return last_.found() != nullptr;
}

void CheckpointCoordinator::take_last(const MarkedStep& step) {
  events_.print(fmt::format("The job has failed. Saving a last checkpoint, after {}.",
                            format_count(step.step, "step")));
  if (restorer_) restorer_->require_all_claimed();
  Round& round = round_.emplace(Round{{kLastCheckpoint, job_, *sink_, terms_.window_bytes()}});
  round.parts.set_cut(step.step, step.program_state, step.keys);
  round.history = last_.history_after(step.step);
  for (const auto& [name, value] : step.states) {
    sink_->add(checkpoint_write::StateBytes{name, 0, value.size(),
                                            to_frames(std::as_bytes(std::span(value)))});
  }
  for (int shard = 0; shard < job_.layout.servers(); ++shard) {
    wire::CheckpointPart& part = orders_.emplace_back(CheckpointOrder{wire::SERVER, shard}).part;
    part.set_number(kLastCheckpoint);
    part.set_take(step.step + 1);
  }
}

}  // namespace paceline
