#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "scheduler/checkpoint/checkpoint_gathering.h"
#include "scheduler/checkpoint/tables/table_share.h"

namespace paceline {

// A checkpoint to go on from.
struct ResumePoint {
  std::string name;  // for messages
  CheckpointOutline outline;
  std::map<std::string, std::uint64_t> states;  // the program's, with their sizes
  std::shared_ptr<const TableLayers> layers;
};

// An order that still lacks its bytes: those of its piece, its `rows`, or else `arrays` for each of
// its chunks.
struct CheckpointRead {
  CheckpointOrder order;
  std::vector<ArrayId> arrays;
  TensorLayout layout;  // in the member's memory
  std::optional<TableRead> rows;
};

// Checks that a job fits the checkpoint that it resumes, and hands that to the members, a few parts
// at a time, so that the scheduler holds little and no queue holds up a heartbeat. It does no I/O.
// Calls that find a misfit throw Error.
class CheckpointRestorer {
 public:
  // `job` outlives this.
  CheckpointRestorer(ResumePoint point, const DeclaredJob& job);

  // These two return warnings. The job has just been described, or has declared keys from `first`.
  std::vector<std::string> check_description(const wire::RunDescription& description);
  std::vector<std::string> claim_keys(std::uint32_t first);
  void require_all_claimed();
  bool refused() const { return refused_; }

  // The members now have the keys that were claimed. If they are `resident`, so has the one worker.
  void hand_out(const std::vector<int>& workers, bool resident);
  // Throws StrayMessage for bytes that the checkpoint lacks.
  void ask(int worker, const wire::StatePiece& piece);

  // Throws StrayMessage if the member owes no answer.
  void applied(wire::Role role, int rank);
  void forget_worker(int rank);
  bool done() const { return keys_.empty() && unanswered_.empty(); }

  // What may be sent now.
  std::vector<CheckpointRead> take_reads();

 private:
  // What one member is still to get of one key or table.
  struct Share {
    wire::Role role = wire::SERVER;
    int rank = 0;
    std::vector<ArrayId> arrays;
    std::deque<std::uint32_t> chunks;
    std::optional<TableShare> table;

    bool done() const { return table ? table->done() : chunks.empty(); }
  };
  struct KeyShares {
    std::uint32_t number = 0;  // in the job
    std::vector<Share> shares;
  };

  void claim_table(std::uint32_t number, bool required, std::vector<std::string>& warnings);
  CheckpointRead next_read(std::uint32_t number, Share& share) const;
  [[noreturn]] void refuse(const std::string& difference);

  ResumePoint point_;
  const DeclaredJob* job_;
  std::map<std::string, std::size_t> unclaimed_;  // its keys that the job has not declared
  std::map<std::uint32_t, std::size_t> claimed_;  // by the job's number, until they are handed out
  std::map<std::string, std::size_t> unclaimed_tables_;  // likewise
  std::map<std::uint32_t, std::size_t> claimed_tables_;
  std::deque<KeyShares> keys_;  // one at a time, which suits the disk
  std::map<std::pair<wire::Role, int>, int> unanswered_;
  std::vector<CheckpointRead> asked_;
  bool refused_ = false;
  std::string other_way_;  // the program's advice after a refusal
};

}  // namespace paceline
