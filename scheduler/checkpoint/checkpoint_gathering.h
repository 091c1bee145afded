#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "common/protocol/chunk_layout.h"
#include "scheduler/checkpoint/outline.h"
#include "scheduler/checkpoint/tables/table_gathering.h"
#include "scheduler/job/job.h"

namespace paceline {

// What a job has told of itself so far.
struct DeclaredJob {
  explicit DeclaredJob(int shards) : layout(shards) {}

  ChunkLayout layout;
  std::vector<std::optional<ManifestKey>> keys;   // none for one that is transient, or a table
  std::map<std::uint32_t, ManifestTable> tables;  // by the number of their keys
  std::string model_json;
  NamedValues settings;
};

// Passes one checkpoint on to a sink, in whatever order the members send its parts, and lets them
// send more only while the sink has room. A server's rank stands for its shard.
class CheckpointGathering {
 public:
  // `job` and `sink` outlive this. Each member may send `window` bytes ahead.
  CheckpointGathering(std::uint64_t number, const DeclaredJob& job, CheckpointSink& sink,
                      std::uint64_t window);

  std::uint64_t number() const { return number_; }

  // In place of the workers' word. The cut came after the job's first `keys` keys.
  void set_cut(std::uint64_t step, std::string program_state, std::size_t keys);
  std::optional<std::uint64_t> step() const {
    return keys_ ? std::optional(outline_.step) : std::nullopt;
  }

  // Throws Error for a part that does not fit. A shard may send a chunk twice.
  void add(wire::Role role, int rank, const wire::CheckpointPart& part,
           const std::vector<Payload>& payloads);
  // Another server is going to send that shard from its start.
  void restart(int shard) { senders_.erase({wire::SERVER, shard}); }

  bool has_heard(wire::Role role, int rank) const { return senders_.contains({role, rank}); }
  bool opened(wire::Role role, int rank) const;
  bool finished(wire::Role role, int rank) const;

  // All workers that take part have opened. Values wait for this, and for the shards to open.
  void plan_if_ready();
  bool shards_finished() const;

  // Why it cannot be finished and must be taken again, or "".
  std::string fault() const { return tables_ ? tables_->fault() : ""; }

  // These append what the members can be told now.
  void ask_for_tables(std::vector<CheckpointOrder>& orders);
  void make_room(std::vector<CheckpointOrder>& orders);

  // Throws Error if some weights never came.
  void finish(std::string history);

 private:
  using MemberKey = std::pair<wire::Role, int>;
  struct Sender {
    std::optional<wire::CheckpointContents> contents;
    std::vector<Packet<wire::ChunkStates>> early;  // before the plan
    std::uint64_t received = 0;                    // bytes
    std::uint64_t written = 0;                     // as it was told
    bool awaits_tables_wanted = false;
    bool finished = false;
  };
  struct KeyProgress {
    std::size_t index = 0;  // in the outline
    bool resident = false;  // a worker has its state, and the servers have not
    std::vector<bool> seen;
  };
  struct NamedState {
    int worker = 0;
    std::uint64_t bytes = 0;
  };

  void open(int worker, const wire::CheckpointPart& part);
  void plan_key(std::uint32_t number);
  void plan_tables();
  void add_states(const MemberKey& member, const wire::ChunkStates& states,
                  const std::vector<Payload>& payloads);
  void add_piece(int worker, const wire::StatePiece& piece, const std::vector<Payload>& frames);

  std::uint64_t number_;
  const DeclaredJob* job_;
  CheckpointSink* sink_;
  std::uint64_t window_;
  CheckpointOutline outline_;
  std::optional<std::size_t> keys_;  // of the job at the cut
  int author_ = 0;                   // of the program's state
  bool planned_ = false;
  std::map<MemberKey, Sender> senders_;
  std::map<std::uint32_t, KeyProgress> progress_;  // by the job's number
  std::map<std::string, NamedState> states_;
  std::optional<TableGathering> tables_;  // from the plan on
};

}  // namespace paceline
