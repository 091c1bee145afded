#include "server/rows/record_map.h"

#include <absl/container/flat_hash_set.h>

#include <array>
#include <utility>

namespace paceline {

// One partition's slots, hashed by the ids that they hold: 5 bytes a cell, and 7/16 to 7/8 full.
class RecordMap::Index {
 public:
  using Slot = RecordSlabs::Slot;

  Index(const RecordSlabs& slabs, std::atomic<std::uint64_t>& total_bytes)
      : slabs_(slabs), total_bytes_(total_bytes), cells_(0, Hash{&slabs}, Equal{&slabs}) {
    count_bytes();
  }
  Index(const Index&) = delete;
  Index& operator=(const Index&) = delete;
  ~Index() { total_bytes_ -= bytes_; }

  std::size_t size() const { return cells_.size(); }

  // A partition's places agree in their upper bits, which the product mixes again.
  static std::size_t hash_at(std::uint64_t place) { return place * kRandomStride; }

  void prefetch_cell(std::size_t hash) const { cells_.prefetch(Probe{hash}); }

  // Prefetches, without waiting for it, a record whose id nearly always has this hash. Null if no
  // id has it.
  Record guess(std::size_t hash, std::size_t body_words) const {
    const Cell* candidate = nullptr;
    static_cast<void>(cells_.find(Probe{hash, &candidate}));
    if (candidate == nullptr) return {};
    const Record record = slabs_.at(candidate->slot);
    record.prefetch(body_words);
    return record;
  }

  // Null if there is none.
  Slot* find(std::uint64_t id) const {
    const auto cell = cells_.find(Id{id});
    return cell == cells_.end() ? nullptr : &cell->slot;
  }

  void insert(std::uint64_t id, Slot slot) {
    // The set would grow by itself, but wait for each record in turn.
    if (size() >= cells_.capacity() - cells_.capacity() / 8) refill(list(), 0, size() + 1);
    add(id, slot);
    count_bytes();
  }

  void erase(std::uint64_t id) { cells_.erase(Id{id}); }

  std::vector<Entry> list() const {
    std::vector<Entry> entries;
    entries.reserve(size());
    for (const Cell& cell : cells_) entries.push_back({.slot = cell.slot});
    constexpr std::size_t kAhead = 32;
    for (std::size_t i = 0; i < entries.size(); ++i) {
      if (i + kAhead < entries.size()) slabs_.at(entries[i + kAhead].slot).prefetch(0);
      const Record record = slabs_.at(entries[i].slot);
      entries[i].id = record.id();
      entries[i].stamp = record.stamp();
    }
    return entries;
  }

  // Begins anew with the entries above `horizon`, and with room for so many.
  void refill(std::span<const Entry> entries, std::uint32_t horizon, std::size_t room) {
    cells_ = Cells(0, Hash{&slabs_}, Equal{&slabs_});
    cells_.reserve(room);
    for (const Entry& entry : entries) {
      if (entry.stamp > horizon) add(entry.id, entry.slot);
    }
    count_bytes();
  }

 private:
  struct Cell {
    mutable Slot slot;  // a record that moves keeps its id, and so its cell
  };

  struct Id {
    std::uint64_t id;
  };
  // Equals no cell, and so reads no record. It notes the first cell that the set offers it.
  struct Probe {
    std::size_t hash;
    const Cell** candidate = nullptr;
  };

  struct Hash {
    using is_transparent = void;
    std::size_t operator()(const Id& key) const { return hash_at(place_of(key.id)); }
    std::size_t operator()(const Cell& cell) const {
      return (*this)(Id{slabs->at(cell.slot).id()});
    }
    std::size_t operator()(const Probe& probe) const {
      asm volatile("");  // or GCC removes the set's `prefetch`, as a call that has no effect
      return probe.hash;
    }
    const RecordSlabs* slabs;
  };

  struct Equal {
    using is_transparent = void;
    bool operator()(const Cell& cell, const Cell& other) const { return cell.slot == other.slot; }
    bool operator()(const Cell& cell, const Id& key) const {
      return slabs->at(cell.slot).id() == key.id;
    }
    bool operator()(const Cell& cell, const Probe& probe) const {
      if (probe.candidate != nullptr && *probe.candidate == nullptr) *probe.candidate = &cell;
      return false;
    }
    const RecordSlabs* slabs;
  };

  using Cells = absl::flat_hash_set<Cell, Hash, Equal>;

  void add(std::uint64_t id, Slot slot) {
    cells_.lazy_emplace(Probe{hash_at(place_of(id))},
                        [slot](const auto& construct) { construct(Cell{slot}); });
  }

  void count_bytes() {
    constexpr std::size_t kAllocatorsShare = 48;
    const std::size_t now =
        sizeof(Index) + kAllocatorsShare + cells_.capacity() * (sizeof(Cell) + 1);
    if (now != bytes_) total_bytes_ += now - std::exchange(bytes_, now);
  }

  const RecordSlabs& slabs_;
  std::atomic<std::uint64_t>& total_bytes_;
  std::size_t bytes_ = 0;
  Cells cells_;
};

RecordMap::RecordMap(PartitionRange partitions, std::size_t body_words)
    : partitions_(partitions), slabs_(body_words), indices_(partitions.end - partitions.first) {}

RecordMap::~RecordMap() = default;

std::uint64_t RecordMap::bytes() const {
  return slabs_.bytes() + index_bytes_ + indices_.size() * sizeof(std::unique_ptr<Index>);
}

std::size_t RecordMap::size(std::uint32_t partition) const {
  const Index* index = index_of(partition);
  return index == nullptr ? 0 : index->size();
}

// In a large table each id misses the cache for its set, its cell and its record, one after
// another. So each of those is asked for in a pass of its own, in which many misses overlap.
void RecordMap::find(std::span<const std::uint64_t> ids, std::span<Record> found,
                     std::size_t wanted_words) const {
  std::array<const Index*, kBatch> indices;
  std::array<std::size_t, kBatch> hashes;
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const std::uint64_t place = place_of(ids[i]);
    indices[i] = index_of(partition_at(place));
    hashes[i] = Index::hash_at(place);
    __builtin_prefetch(indices[i]);
  }
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (indices[i] != nullptr) indices[i]->prefetch_cell(hashes[i]);
  }
  for (std::size_t i = 0; i < ids.size(); ++i) {
    found[i] = indices[i] == nullptr ? Record() : indices[i]->guess(hashes[i], wanted_words);
  }
  for (std::size_t i = 0; i < ids.size(); ++i) {
    if (!found[i] || found[i].id() == ids[i]) continue;
    const RecordSlabs::Slot* slot = indices[i]->find(ids[i]);
    found[i] = slot == nullptr ? Record() : slabs_.at(*slot);
  }
}

std::vector<RecordMap::Entry> RecordMap::list(std::uint32_t partition) const {
  const Index* index = index_of(partition);
  return index == nullptr ? std::vector<Entry>() : index->list();
}

void RecordMap::insert(std::span<const std::uint64_t> ids, std::uint32_t stamp,
                       std::span<Record> made) {
  if (ids.empty()) return;
  std::array<RecordSlabs::Slot, kBatch> slots;
  slabs_.take(std::span(slots).first(ids.size()));
  for (std::size_t i = 0; i < ids.size(); ++i) {
    made[i] = slabs_.at(slots[i]);
    made[i].prefetch(body_words());
  }
  for (std::size_t i = 0; i < ids.size(); ++i) {
    made[i].set_id(ids[i]);
    made[i].set_stamp(stamp);
    std::unique_ptr<Index>& index = indices_[partition_of(ids[i]) - partitions_.first];
    if (!index) index = std::make_unique<Index>(slabs_, index_bytes_);
    index->insert(ids[i], slots[i]);
  }
}

void RecordMap::erase(std::span<const std::uint64_t> ids) {
  std::array<RecordSlabs::Slot, kBatch> slots;
  std::size_t count = 0;
  for (const std::uint64_t id : ids) {
    Index* index = index_of(partition_of(id));
    const RecordSlabs::Slot* slot = index == nullptr ? nullptr : index->find(id);
    if (slot == nullptr) continue;
    keep(slabs_.at(*slot));
    slots[count++] = *slot;
    index->erase(id);
  }
  if (count > 0) slabs_.give_back(std::span(slots).first(count));
}

std::size_t RecordMap::erase_up_to(std::uint32_t partition, std::span<const Entry> entries,
                                   std::uint32_t horizon) {
  std::vector<RecordSlabs::Slot> slots;
  for (const Entry& entry : entries) {
    if (entry.stamp > horizon) continue;
    keep(at(entry));
    slots.push_back(entry.slot);
  }
  if (slots.empty()) return 0;
  std::unique_ptr<Index>& index = indices_[partition - partitions_.first];
  if (const std::size_t left = entries.size() - slots.size(); left > 0) {
    index->refill(entries, horizon, left);
  } else {
    index.reset();
  }
  slabs_.give_back(slots);
  return slots.size();
}

void RecordMap::reserve(std::size_t more) { slabs_.reserve(more); }

void RecordMap::clear(std::uint32_t partition) {
  erase_up_to(partition, list(partition), ~std::uint32_t{0});
}

void RecordMap::compact() {
  slabs_.compact([this](Record old, RecordSlabs::Slot to) {
    *index_of(partition_of(old.id()))->find(old.id()) = to;
  });
}

void RecordMap::resize_bodies(std::size_t body_words, std::size_t kept_words) {
  if (body_words == slabs_.body_words()) return;
  for (KeptRecords* snapshot : snapshots_) {
    if (snapshot->body_words() <= kept_words) continue;
    for (std::uint32_t p = partitions_.first; p < partitions_.end; ++p) close(*snapshot, p);
  }
  slabs_.resize_bodies(body_words, kept_words);
}

void RecordMap::close_snapshots(std::uint32_t partition) {
  for (KeptRecords* snapshot : snapshots_) close(*snapshot, partition);
}

void RecordMap::close(KeptRecords& snapshot, std::uint32_t partition) const {
  if (snapshot.is_closed(partition)) return;
  for (const Entry& entry : list(partition)) snapshot.keep(at(entry));
  snapshot.close(partition);
}

}  // namespace paceline
