#pragma once

#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <utility>
#include <vector>

#include "proto/exchange.pb.h"
#include "server/snapshot.h"
#include "server/tables/table_cut.h"

namespace paceline {

// The most that a shard spends on the copy of a marked step.
inline constexpr std::uint64_t kMostKeptBytes = std::uint64_t{128} << 20;

// A shard's part in checkpoints. It sends those that workers mark, as fast as the scheduler makes
// room. And it knows which marked steps it could save if the job failed: those since its last
// change, and, if it is small, a recent one of which it keeps a copy. `keys` are the shard's.
class Snapshots {
 public:
  // `tables` are the shard's, and outlive this.
  Snapshots(const wire::CheckpointTerms& terms, std::uint64_t free_memory,
            std::map<std::uint32_t, StoredTable>& tables);

  void declare(const wire::Declaration& declaration);
  // Before the message's declaration and requests.
  void on_markers(const wire::ToServer& header, std::span<const ShardKey> keys);
  // Markers up to these went to another server, and the shard may have changed since.
  void lost(std::uint64_t snapshot, std::uint64_t mark);
  // An order other than a part of the checkpoint that is resumed.
  void on_order(const wire::CheckpointPart& order, std::span<const ShardKey> keys);
  void abandon() { sending_.reset(); }

  // These two must precede any change to a chunk, and the first any to a table. Different threads
  // may call the second for different chunks.
  void note_change(std::uint32_t key, std::span<const ShardKey> keys);
  void preserve(std::uint32_t key, std::uint32_t slot, const ShardKey& shard_key);

  std::optional<Packet<wire::ToScheduler>> next_part(std::span<const ShardKey> keys);
  bool sending() const { return sending_ != nullptr; }

  // The most that the copies of a checkpoint's chunks and rows may take. At first there is no
  // limit.
  void limit(std::uint64_t bytes) { limit_ = bytes; }
  bool out_of_room() const {
    return sending_ && sending_->keys.bytes_held() + sending_->tables.bytes_held() > limit_;
  }
  bool forbids_changes() const { return frozen_ || out_of_room(); }

 private:
  struct Cut {
    Cut(std::span<const ShardKey> shard_keys, const std::vector<bool>& transient, TableCut cut)
        : keys(shard_keys, transient), tables(std::move(cut)) {}

    ShardSnapshot keys;
    TableCut tables;
  };

  std::unique_ptr<Cut> cut_now(std::span<const ShardKey> keys) const;
  void begin(std::uint64_t number, std::unique_ptr<Cut> cut, std::span<const ShardKey> keys);
  std::optional<Packet<wire::ToScheduler>> next_of_cut(std::span<const ShardKey> keys);
  void keep(std::span<const ShardKey> keys);
  wire::CheckpointPart& add_notice(std::uint64_t number);

  std::map<std::uint32_t, StoredTable>* tables_;
  std::uint64_t window_;
  std::uint64_t most_kept_;
  std::uint64_t limit_ = std::numeric_limits<std::uint64_t>::max();
  std::vector<bool> transient_;                     // by key
  std::vector<Packet<wire::ToScheduler>> notices_;  // parts that need no room

  std::uint64_t number_ = 0;  // of the latest checkpoint
  std::unique_ptr<Cut> sending_;
  std::uint64_t sent_ = 0;  // bytes of it
  std::uint64_t written_ = 0;
  bool told_of_room_ = false;

  std::uint64_t mark_ = 0;     // the highest seen
  std::uint64_t changed_ = 0;  // the mark that the last change followed
  std::uint64_t to_keep_ = 0;  // a mark since then, or zero
  std::uint64_t kept_mark_ = 0;
  std::unique_ptr<Cut> kept_;
  bool job_failed_ = false;
  bool frozen_ = false;
};

}  // namespace paceline
