#include "scheduler/checkpoint/checkpoint_gathering.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/protocol/byte_frames.h"
#include "common/protocol/checkpoint_part.h"

namespace paceline {
namespace {

[[noreturn]] void refuse_part_of(wire::Role role, int rank) {
  fail("{} {} sent a malformed part of a checkpoint", role == wire::WORKER ? "worker" : "server",
       rank);
}

}  // namespace

CheckpointGathering::CheckpointGathering(std::uint64_t number, const DeclaredJob& job,
                                         CheckpointSink& sink, std::uint64_t window)
    : number_(number), job_(&job), sink_(&sink), window_(window) {}

void CheckpointGathering::set_cut(std::uint64_t step, std::string program_state, std::size_t keys) {
  outline_.step = step;
  outline_.program_state = std::move(program_state);
  outline_.model_json = job_->model_json;
  outline_.settings = job_->settings;
  keys_ = keys;
}

bool CheckpointGathering::opened(wire::Role role, int rank) const {
  return has_heard(role, rank) && senders_.at({role, rank}).contents;
}

bool CheckpointGathering::finished(wire::Role role, int rank) const {
  return has_heard(role, rank) && senders_.at({role, rank}).finished;
}

bool CheckpointGathering::shards_finished() const {
  for (int shard = 0; shard < job_->layout.servers(); ++shard) {
    if (!finished(wire::SERVER, shard)) return false;
  }
  return planned_;
}

void CheckpointGathering::add(wire::Role role, int rank, const wire::CheckpointPart& part,
                              const std::vector<Payload>& payloads) {
  Sender& sender = senders_[{role, rank}];
  sender.received += bytes_in(payloads);
  if (part.has_contents()) {
    if (role == wire::WORKER) open(rank, part);
    if (role == wire::SERVER && tables_) tables_->reopen(rank, part.contents());
    sender.contents = part.contents();
    sender.awaits_tables_wanted = role == wire::SERVER && !part.contents().tables().empty();
  }
  if ((part.has_states() || part.last()) && !sender.contents) refuse_part_of(role, rank);
  if (part.has_piece()) {
    if (role != wire::WORKER) refuse_part_of(role, rank);
    add_piece(rank, part.piece(), payloads);
  } else if (part.has_table()) {
    if (role != wire::SERVER || !sender.contents || !tables_) refuse_part_of(role, rank);
    tables_->add(rank, part.table(), payloads);
  } else if (part.has_states() && planned_) {
    add_states({role, rank}, part.states(), payloads);
  } else if (part.has_states()) {
    sender.early.push_back({part.states(), payloads});
  }
  sender.finished = sender.finished || part.last();
}

void CheckpointGathering::open(int worker, const wire::CheckpointPart& part) {
  if (keys_ && part.step() != outline_.step) {
    fail(
        "workers disagree: worker {} takes a checkpoint after {} steps, and worker {} the same one "
        "after {}.",
        author_, outline_.step, worker, part.step());
  }
  if (keys_ && worker > author_) return;
  set_cut(part.step(), part.program_state(), keys_.value_or(job_->keys.size()));
  author_ = worker;
}

void CheckpointGathering::plan_if_ready() {
  if (planned_ || !keys_) return;
  for (int shard = 0; shard < job_->layout.servers(); ++shard) {
    if (!opened(wire::SERVER, shard)) return;
  }
  for (std::uint32_t number = 0; number < *keys_; ++number) {
    if (job_->keys[number]) plan_key(number);
  }
  for (const auto& [member, sender] : senders_) {
    if (member.first != wire::WORKER || !sender.contents) continue;
    for (const std::uint32_t number : sender.contents->residuals()) {
      if (!progress_.contains(number)) continue;
      std::vector<int>& workers = outline_.keys[progress_[number].index].residuals;
      if (workers.empty() || workers.back() != member.second) workers.push_back(member.second);
    }
  }
  plan_tables();
  planned_ = true;
  sink_->add(checkpoint_write::Plan{outline_});
  for (auto& [member, sender] : senders_) {
    for (const auto& [states, payloads] : std::exchange(sender.early, {}))
      add_states(member, states, payloads);
  }
}

void CheckpointGathering::plan_key(std::uint32_t number) {
  std::uint32_t on_servers = 1;
  std::uint32_t on_workers = 0;
  for (const auto& [member, sender] : senders_) {
    if (!sender.contents || std::cmp_greater_equal(number, sender.contents->arrays_size()))
      continue;
    std::uint32_t& most = member.first == wire::WORKER ? on_workers : on_servers;
    most = std::max(most, sender.contents->arrays(static_cast<int>(number)));
    if (most > kMostStateArrays) refuse_part_of(member.first, member.second);
  }
  const std::uint32_t chunks = job_->layout.chunks(number);
  progress_[number] = {outline_.keys.size(), on_workers > 0, std::vector<bool>(chunks)};
  ManifestKey& key = outline_.keys.emplace_back(*job_->keys[number]);
  key.state_arrays = static_cast<int>(on_workers > 0 ? on_workers : on_servers) - 1;
  key.counts.resize(chunks);
}

void CheckpointGathering::plan_tables() {
  std::vector<const wire::CheckpointContents*> contents(job_->layout.servers());
  for (int shard = 0; shard < job_->layout.servers(); ++shard)
    contents[shard] = &*senders_.at({wire::SERVER, shard}).contents;
  const std::map at_cut(job_->tables.begin(), job_->tables.lower_bound(*keys_));
  outline_.tables = tables_.emplace(at_cut, contents, *sink_).tables();
}

void CheckpointGathering::add_states(const MemberKey& member, const wire::ChunkStates& states,
                                     const std::vector<Payload>& payloads) {
  const auto [role, rank] = member;
  const int arrays = static_cast<int>(states.arrays());
  const bool well_formed =
      states.key() < job_->keys.size() &&
      payloads.size() == std::size_t{states.arrays()} * states.chunks_size() &&
      (states.residual() ? arrays == 1 && role == wire::WORKER : holds_weights(states));
  if (!well_formed) refuse_part_of(role, rank);
  const auto found = progress_.find(states.key());
  if (found == progress_.end()) return;
  auto& [index, resident, seen] = found->second;
  ManifestKey& key = outline_.keys[index];
  if (role == wire::SERVER && resident) return;
  const bool listed = states.residual() ? std::ranges::binary_search(key.residuals, rank)
                                        : arrays <= 1 + key.state_arrays;
  if (!listed) refuse_part_of(role, rank);

  auto frame = payloads.begin();
  for (int i = 0; i < states.chunks_size(); ++i) {
    const std::uint32_t chunk = states.chunks(i);
    for (int array = 0; array < arrays; ++array, ++frame) {
      if (chunk >= seen.size() ||
          frame->values.size() != job_->layout.extent(states.key(), chunk).count) {
        refuse_part_of(role, rank);
      }
      if (states.residual()) {
        sink_->add(checkpoint_write::Values{{index, rank, true}, chunk, *frame});
      } else if (!seen[chunk]) {
        sink_->add(checkpoint_write::Values{{index, array}, chunk, *frame});
      }
    }
    if (states.residual()) continue;
    seen[chunk] = true;
    key.counts[chunk] = {static_cast<UpdateRule>(states.rule()), states.updates(i),
                         states.updates_under_rule(i)};
  }
}

void CheckpointGathering::add_piece(int worker, const wire::StatePiece& piece,
                                    const std::vector<Payload>& frames) {
  if (!is_state_name(piece.name()) || !frames_hold(frames, piece.bytes()))
    refuse_part_of(wire::WORKER, worker);
  NamedState& state = states_.try_emplace(piece.name(), NamedState{worker}).first->second;
  if (state.worker != worker) {
    fail(
        "workers {} and {} both write the state '{}' of a checkpoint.\n  Have one of them write "
        "it, or give each a name of its own.",
        std::min(state.worker, worker), std::max(state.worker, worker), piece.name());
  }
  if (piece.offset() != state.bytes) refuse_part_of(wire::WORKER, worker);
  state.bytes += piece.bytes();
  sink_->add(checkpoint_write::StateBytes{piece.name(), piece.offset(), piece.bytes(), frames});
}

void CheckpointGathering::ask_for_tables(std::vector<CheckpointOrder>& orders) {
  for (auto& [member, sender] : senders_) {
    if (!sender.awaits_tables_wanted || !tables_) continue;
    std::optional<wire::TablesWanted> wanted = tables_->wanted();
    if (!wanted) return;
    wire::CheckpointPart& part =
        orders.emplace_back(CheckpointOrder{member.first, member.second}).part;
    part.set_number(number_);
    *part.mutable_tables_wanted() = std::move(*wanted);
    sender.awaits_tables_wanted = false;
  }
}

void CheckpointGathering::make_room(std::vector<CheckpointOrder>& orders) {
  for (auto& [member, sender] : senders_) {
    const std::uint64_t owed = sender.received - sender.written;
    if (owed == 0 || owed < window_ / 4 || sender.finished || !sender.early.empty()) continue;
    if (member.first == wire::SERVER && tables_ && tables_->holds_back(member.second)) continue;
    if (!sink_->has_room()) return;
    wire::CheckpointPart& part =
        orders.emplace_back(CheckpointOrder{member.first, member.second}).part;
    part.set_number(number_);
    part.set_written(sender.written = sender.received);
  }
}

void CheckpointGathering::finish(std::string history) {
  for (const auto& [number, progress] : progress_) {
    if (std::ranges::find(progress.seen, false) != progress.seen.end())
      fail("a checkpoint came without all of key '{}'", outline_.keys[progress.index].name);
  }
  tables_->require_all();
  outline_.history = std::move(history);
  sink_->add(checkpoint_write::Finish{std::move(outline_)});
}

}  // namespace paceline
