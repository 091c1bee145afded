#pragma once

#include <array>
#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "proto/checkpoint.pb.h"
#include "scheduler/checkpoint/outline.h"

namespace paceline {

// Passes one checkpoint's tables on to a sink. The sink first says which rows it has already. Each
// shard then counts the others, so that they have their places in the file, and sends them.
class TableGathering {
 public:
  // `declared` are the tables at the cut, by the job's number. `contents` are by shard. `sink`
  // outlives this. Throws Error if a shard lacks a table.
  TableGathering(const std::map<std::uint32_t, ManifestTable>& declared,
                 std::span<const wire::CheckpointContents* const> contents, CheckpointSink& sink);

  const std::vector<ManifestTable>& tables() const { return tables_; }
  // Why the checkpoint cannot be finished, or "". Nothing more is then wanted.
  const std::string& fault() const { return fault_; }

  // What the shards are to be told, once the sink has had the plan and has answered.
  std::optional<wire::TablesWanted> wanted() const;

  // Throws Error for a part that does not fit.
  void add(int shard, const wire::TablePart& part, const std::vector<Payload>& frames);
  // Whether some of its rows wait here for another shard's counts.
  bool holds_back(int shard) const { return !shards_[shard].early.empty(); }

  // Another server has taken the shard over, and sends it from its start.
  void reopen(int shard, const wire::CheckpointContents& contents);

  // Throws Error if some rows never came.
  void require_all() const;

 private:
  struct Sender {
    // By table.
    std::vector<std::uint64_t> versions;
    std::vector<std::uint32_t> next_partition;  // to be counted
    std::vector<Packet<wire::TablePart>> early;
  };
  // Where the next of a partition's rows, or sightings, goes among the table's.
  struct Run {
    std::uint64_t next = 0;
    std::uint64_t end = 0;
  };

  const wire::CheckpointContents::Table& find(const wire::CheckpointContents& contents,
                                              std::size_t table) const;
  void begin_counting(int shard);
  void count(int shard, std::size_t table, const wire::TablePart::Partition& listed);
  void plan_if_counted();
  void add_rows(int shard, const wire::TablePart& part, const std::vector<Payload>& frames);

  CheckpointSink* sink_;
  std::vector<std::uint32_t> numbers_;  // in the job, ascending
  std::vector<ManifestTable> tables_;
  std::vector<Sender> shards_;
  std::vector<std::vector<SavedPartition>> partitions_;  // by table
  std::vector<std::vector<std::array<Run, 2>>> runs_;    // likewise, once all are counted
  std::string fault_;
};

}  // namespace paceline
