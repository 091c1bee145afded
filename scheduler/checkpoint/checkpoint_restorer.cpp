#include "scheduler/checkpoint/checkpoint_restorer.h"

#include <fmt/format.h>

#include <algorithm>
#include <numeric>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/protocol/checkpoint_part.h"
#include "scheduler/checkpoint/checkpoint_fit.h"

namespace paceline {
namespace {

constexpr int kMostUnanswered = 4;

std::string describe_size(const TableSpec& spec) {
  return fmt::format("{} of width {}",
                     spec.rows ? format_count(*spec.rows, "row") : "any number of rows",
                     spec.width);
}

}  // namespace

CheckpointRestorer::CheckpointRestorer(ResumePoint point, const DeclaredJob& job)
    : point_(std::move(point)), job_(&job) {
  for (std::size_t index = 0; index < point_.outline.keys.size(); ++index)
    unclaimed_[point_.outline.keys[index].name] = index;
  for (std::size_t index = 0; index < point_.outline.tables.size(); ++index)
    unclaimed_tables_[point_.outline.tables[index].name] = index;
}

std::vector<std::string> CheckpointRestorer::check_description(
    const wire::RunDescription& description) {
  for (const wire::Setting& phrase : description.phrases()) {
    if (phrase.name() == "other-model") other_way_ = " " + phrase.value();
  }
  const std::string found = model_difference(point_.outline.model_json, job_->model_json);
  if (!found.empty()) refuse(found);
  std::vector<std::string> warnings = changed_settings(point_.outline.settings, job_->settings);
  for (std::string& change : warnings) change.insert(0, "since the checkpoint, ");
  return warnings;
}

std::vector<std::string> CheckpointRestorer::claim_keys(std::uint32_t first) {
  // A program may add keys as it goes on, but only after those that it had.
  const bool required = !unclaimed_.empty() || !unclaimed_tables_.empty();
  std::vector<std::string> warnings;
  for (std::uint32_t number = first; number < job_->keys.size(); ++number) {
    if (job_->tables.contains(number)) claim_table(number, required, warnings);
    if (!job_->keys[number]) continue;
    const ManifestKey& declared = *job_->keys[number];
    const auto saved = unclaimed_.extract(declared.name);
    if (!saved && required) refuse(fmt::format("it has no key '{}'", declared.name));
    if (!saved) {
      warnings.push_back(fmt::format(
          "key '{}' is not in the checkpoint, and starts from init's values", declared.name));
      continue;
    }
    const Shape shape = shape_in_file(point_.outline.keys[saved.mapped()].layout);
    if (shape != shape_in_file(declared.layout)) {
      refuse(fmt::format("key '{}' has shape ({}) there and ({}) here", declared.name,
                         fmt::join(shape, ", "), fmt::join(shape_in_file(declared.layout), ", ")));
    }
    claimed_[number] = saved.mapped();
  }
  return warnings;
}

void CheckpointRestorer::claim_table(std::uint32_t number, bool required,
                                     std::vector<std::string>& warnings) {
  const ManifestTable& declared = job_->tables.at(number);
  const auto saved = unclaimed_tables_.extract(declared.name);
  if (!saved && required) refuse(fmt::format("it has no table '{}'", declared.name));
  if (!saved) {
    return warnings.push_back(fmt::format(
        "table '{}' is not in the checkpoint, and starts from init's values", declared.name));
  }
  const TableSpec& before = point_.outline.tables[saved.mapped()].spec;
  if (before.rows != declared.spec.rows || before.width != declared.spec.width) {
    refuse(fmt::format("table '{}' has {} there and {} here", declared.name, describe_size(before),
                       describe_size(declared.spec)));
  }
  claimed_tables_[number] = saved.mapped();
}

void CheckpointRestorer::require_all_claimed() {
  if (!unclaimed_tables_.empty())
    refuse(
        fmt::format("it has table '{}', and this job has not", unclaimed_tables_.begin()->first));
  if (unclaimed_.empty()) return;
  refuse(fmt::format("it has key '{}', and this job has not", unclaimed_.begin()->first));
}

void CheckpointRestorer::refuse(const std::string& difference) {
  refused_ = true;
  fail(
      "cannot resume {}, which is a checkpoint of another model: {}.\n  Use the flags of the run "
      "that took it.{}",
      point_.name, difference, other_way_);
}

void CheckpointRestorer::hand_out(const std::vector<int>& workers, bool resident) {
  if (workers.empty()) return;
  for (const auto& [number, index] : std::exchange(claimed_, {})) {
    const ManifestKey& key = point_.outline.keys[index];
    std::vector<ArrayId> state;
    for (int array = 0; array <= key.state_arrays; ++array) state.push_back({index, array});
    std::deque<std::uint32_t> all(job_->layout.chunks(number));
    std::iota(all.begin(), all.end(), 0);
    std::vector<Share>& shares = keys_.emplace_back(KeyShares{number}).shares;
    for (int shard = 0; shard < job_->layout.servers(); ++shard) {
      const auto chunks = job_->layout.chunks_on(number, shard);
      if (!chunks.empty())
        shares.push_back({wire::SERVER, shard, state, {chunks.begin(), chunks.end()}});
    }
    if (resident) shares.push_back({wire::WORKER, workers.front(), state, all});
    // A worker adds up what it is handed, so with fewer workers no gradient is lost.
    for (const int worker : key.residuals)
      shares.push_back(
          {wire::WORKER, workers[worker % workers.size()], {{index, worker, true}}, all});
  }
  for (const auto& [number, index] : std::exchange(claimed_tables_, {})) {
    std::vector<Share>& shares = keys_.emplace_back(KeyShares{number}).shares;
    const int shards = job_->layout.servers();
    for (int shard = 0; shard < shards; ++shard) {
      shares.push_back({.rank = shard,
                        .table = TableShare(point_.outline.tables[index], point_.layers->at(index),
                                            index, number, partitions_of(shard, shards))});
    }
  }
}

void CheckpointRestorer::ask(int worker, const wire::StatePiece& piece) {
  const auto state = point_.states.find(piece.name());
  if (state == point_.states.end() || piece.bytes() > kMostStateBytesAsked ||
      piece.offset() > state->second || piece.bytes() > state->second - piece.offset()) {
    fail<StrayMessage>("it asks for a state that the checkpoint lacks");
  }
  *asked_.emplace_back(CheckpointRead{{wire::WORKER, worker}}).order.part.mutable_piece() = piece;
}

void CheckpointRestorer::applied(wire::Role role, int rank) {
  const auto found = unanswered_.find({role, rank});
  if (found == unanswered_.end()) fail<StrayMessage>("it was handed no part of a checkpoint");
  if (--found->second == 0) unanswered_.erase(found);
}

void CheckpointRestorer::forget_worker(int rank) {
  unanswered_.erase({wire::WORKER, rank});
  for (KeyShares& key : keys_) {
    std::erase_if(key.shares, [&](const Share& share) {
      return share.role == wire::WORKER && share.rank == rank;
    });
  }
}

CheckpointRead CheckpointRestorer::next_read(std::uint32_t number, Share& share) const {
  if (share.table) {
    CheckpointRead read{{share.role, share.rank}};
    read.rows = share.table->next(*read.order.part.mutable_table());
    return read;
  }
  CheckpointRead read{{share.role, share.rank}, share.arrays, job_->keys[number]->layout};
  const ArrayId& array = share.arrays.front();
  wire::ChunkStates& states = *read.order.part.mutable_states();
  states.set_key(number);
  states.set_arrays(share.arrays.size());
  states.set_residual(array.residual);
  for (; !share.chunks.empty() && states.chunks_size() < kChunksPerCheckpointPart;
       share.chunks.pop_front()) {
    if (!array.residual) {
      const UpdateCounts& counts = point_.outline.keys[array.key].counts[share.chunks.front()];
      const auto rule = static_cast<std::uint32_t>(counts.rule);
      if (states.chunks_size() > 0 && states.rule() != rule) break;
      states.set_rule(rule);
      states.add_updates(counts.updates);
      states.add_updates_under_rule(counts.under_rule);
    }
    states.add_chunks(share.chunks.front());
  }
  return read;
}

std::vector<CheckpointRead> CheckpointRestorer::take_reads() {
  std::vector<CheckpointRead> reads = std::exchange(asked_, {});
  for (; !keys_.empty(); keys_.pop_front()) {
    auto& [number, shares] = keys_.front();
    for (Share& share : shares) {
      while (!share.done() && unanswered_[{share.role, share.rank}] < kMostUnanswered) {
        ++unanswered_[{share.role, share.rank}];
        reads.push_back(next_read(number, share));
      }
    }
    std::erase_if(shares, [](const Share& share) { return share.done(); });
    if (!shares.empty()) break;
  }
  return reads;
}

}  // namespace paceline
