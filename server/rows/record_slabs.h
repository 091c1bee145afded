#pragma once

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <limits>
#include <memory>
#include <mutex>
#include <span>
#include <vector>

#include "common/base/mapping.h"
#include "server/rows/record.h"

namespace paceline {

// Memory for records of one size, in numbered slots. Slabs double in size up to a bound, so a few
// records cost little and growth moves none. Throws std::bad_alloc.
class RecordSlabs {
 public:
  using Slot = std::uint32_t;
  static constexpr std::uint64_t kMostSlots = std::numeric_limits<Slot>::max();

  explicit RecordSlabs(std::size_t body_words);

  std::size_t body_words() const { return words_ - Record::kHeadWords; }

  Record at(Slot slot) const {
    const auto [slab, offset] = locate(slot);
    return Record(starts_[slab] + offset * words_);
  }

  // Lets `take` give so many more slots. Until then they cost only addresses.
  void reserve(std::size_t more);
  // Several threads may call these two and `at` at once. A slot in use must have a stamp.
  void take(std::span<Slot> slots);
  void give_back(std::span<const Slot> slots);

  // If many slots are free, moves the last records into them and frees the memory behind.
  void compact(const std::function<void(Record old, Slot to)>& on_move);

  // Records keep their slots, their heads and so much of their bodies. It works slab by slab.
  void resize_bodies(std::size_t body_words, std::size_t kept_words);

  std::uint64_t size() const { return end_ - free_.size(); }
  std::uint64_t bytes() const;

 private:
  struct Location {
    std::size_t slab;
    std::size_t offset;
  };

  // One of these holds it.
  struct Slab {
    std::unique_ptr<float[]> heap;
    Mapping huge_pages;
  };

  // The slabs have 1, 1, 2, 4... slots, and from then on 2^full_bits_ each.
  Location locate(Slot slot) const {
    const unsigned bits = std::min<unsigned>(std::bit_width(slot | 1) - 1, full_bits_);
    return {std::size_t{bits} + (slot >> bits), slot & ((Slot{1} << bits) - 1)};
  }
  std::size_t slab_bytes(std::size_t slab) const;
  void free_unused_memory();

  std::size_t words_;
  unsigned full_bits_;
  std::vector<float*> starts_;
  std::vector<Slab> slabs_;
  std::mutex mutex_;        // for the two below
  Slot end_ = 0;            // no slot from here on is in use
  std::vector<Slot> free_;  // those before that are not; their stamp is zero
};

}  // namespace paceline
