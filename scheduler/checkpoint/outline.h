#pragma once

// A checkpoint on its way to the disk, or back, which nobody holds as a whole.

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "common/base/clock.h"
#include "common/protocol/packet.h"
#include "common/run/checkpoint_manifest.h"

namespace paceline {

// All of a checkpoint but its values. It says nothing of servers, so it fits any number of them.
struct CheckpointOutline {
  std::uint64_t step = 0;
  std::string program_state;
  std::string model_json;
  std::string history;  // a RunHistory, as text
  NamedValues settings;
  std::vector<ManifestKey> keys;  // with counts for each chunk
  std::vector<ManifestTable> tables;
};

// What one file has of one partition of a table.
struct SavedPartition {
  std::uint32_t rows = 0;
  std::uint32_t sightings = 0;
  // As in wire::Evictions.
  std::uint32_t horizon = 0;
  std::uint32_t evicted_at = 0;

  std::uint32_t count(bool of_sightings) const { return of_sightings ? sightings : rows; }
  bool operator==(const SavedPartition&) const = default;
};

// One value for each element of a key.
struct ArrayId {
  std::size_t key = 0;  // in the outline
  int number = 0;       // 0 for the weights, and then the optimizer's state; or a worker's rank
  bool residual = false;

  // NOLINTNEXTLINE(modernize-use-nullptr): clang-tidy 14 misreads the comparison that this makes
  auto operator<=>(const ArrayId&) const = default;
};

namespace checkpoint_write {

// Comes before any Values. It may lack the history, and the keys' counts.
struct Plan {
  CheckpointOutline outline;
};
// In the order of memory. A chunk that never comes is all zeros.
struct Values {
  ArrayId array;
  std::uint32_t chunk = 0;
  Payload values;
};
// Of a program's named state, as in common/protocol/byte_frames.h.
struct StateBytes {
  std::string name;
  std::uint64_t offset = 0;
  std::uint64_t bytes = 0;
  std::vector<Payload> frames;
};
// Comes after the sink has said which rows it has, and before any of the others.
struct TablePlan {
  std::vector<std::vector<SavedPartition>> partitions;  // by table
  std::uint64_t bytes = 0;                              // of the file, without its header
};
// A stretch of one field, as in common/protocol/table_part.h, of the rows that were planned.
struct TableField {
  std::size_t table = 0;  // in the outline
  bool sightings = false;
  std::size_t field = 0;
  std::uint64_t first_word = 0;
  std::vector<Payload> frames;
};
struct Finish {
  CheckpointOutline outline;
};

using Any = std::variant<Plan, Values, StateBytes, TablePlan, TableField, Finish>;

}  // namespace checkpoint_write

// Where checkpoints go, one after another. No call blocks.
class CheckpointSink {
 public:
  virtual ~CheckpointSink() = default;

  // The first write after a Finish or `give_up` begins a checkpoint.
  virtual void add(checkpoint_write::Any write) = 0;
  virtual void give_up() = 0;

  // Some time after a Plan with tables: for each, the version up to which the sink has its rows
  // already. Until then there is no room.
  virtual std::optional<std::vector<std::uint64_t>> tables_since() const = 0;

  // While this is false, the members must not be asked for more of the present checkpoint.
  virtual bool has_room() const = 0;
  // How long the disk has had work, and done none.
  virtual Seconds stalled_for() const = 0;
  // The job is ending, so the newest checkpoint is worth waiting for a full disk.
  virtual void insist() = 0;
};

}  // namespace paceline
