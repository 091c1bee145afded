#include "server/rows/record_slabs.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <new>
#include <utility>

#include "common/base/error.h"

namespace paceline {
namespace {

constexpr std::size_t kMostSlabBytes = std::size_t{32} << 20;
// Only in a table of this size is a huge page that has just been begun a small share.
constexpr std::size_t kLeastHugeSlabBytes = 4 * kHugePageBytes;

}  // namespace

RecordSlabs::RecordSlabs(std::size_t body_words)
    : words_(Record::kHeadWords + body_words),
      full_bits_(std::bit_width(kMostSlabBytes / (words_ * sizeof(float))) - 1) {}

std::size_t RecordSlabs::slab_bytes(std::size_t slab) const {
  return (words_ * sizeof(float)) << (std::clamp<std::size_t>(slab, 1, full_bits_ + 1) - 1);
}

void RecordSlabs::reserve(std::size_t more) {
  if (more <= free_.size()) return;
  invariant(size() + more <= kMostSlots, "slots have 32 bits");
  const std::size_t last = locate(static_cast<Slot>(size() + more - 1)).slab;
  while (slabs_.size() <= last) {
    const std::size_t bytes = slab_bytes(slabs_.size());
    Slab slab;
    if (bytes < kLeastHugeSlabBytes) {
      slab.heap = std::make_unique_for_overwrite<float[]>(bytes / sizeof(float));
      starts_.push_back(slab.heap.get());
    } else {
      try {
        slab.huge_pages = Mapping::anonymous(bytes);
      } catch (const Error&) {
        throw std::bad_alloc();
      }
      starts_.push_back(reinterpret_cast<float*>(slab.huge_pages.bytes().data()));
    }
    slabs_.push_back(std::move(slab));
  }
}

void RecordSlabs::take(std::span<Slot> slots) {
  const std::lock_guard lock(mutex_);
  for (Slot& slot : slots) {
    if (free_.empty()) {
      slot = end_++;
    } else {
      slot = free_.back();
      free_.pop_back();
    }
  }
  invariant(end_ == 0 || locate(end_ - 1).slab < slabs_.size(), "slots are reserved first");
}

void RecordSlabs::give_back(std::span<const Slot> slots) {
  for (const Slot slot : slots) at(slot).set_stamp(0);
  const std::lock_guard lock(mutex_);
  free_.insert(free_.end(), slots.begin(), slots.end());
}

void RecordSlabs::compact(const std::function<void(Record old, Slot to)>& on_move) {
  // Eviction frees an eighth again and again, and that is soon used.
  if (free_.size() <= end_ / 4) return;
  const auto used = static_cast<Slot>(size());
  Slot from = used;
  for (const Slot hole : free_) {
    if (hole >= used) continue;
    while (at(from).stamp() == 0) ++from;
    const Record old = at(from++);
    std::copy_n(old.words(), words_, at(hole).words());
    on_move(old, hole);
  }
  end_ = used;
  free_ = std::vector<Slot>();
  free_unused_memory();
}

void RecordSlabs::free_unused_memory() {
  const auto [slab, offset] = locate(end_);
  slabs_.resize(offset == 0 ? slab : slab + 1);
  starts_.resize(slabs_.size());
  if (offset == 0) return;
  const auto page = static_cast<std::size_t>(::getpagesize());
  void* unused = at(end_).words();
  std::size_t bytes = slab_bytes(slab) - offset * words_ * sizeof(float);
  if (std::align(page, page, unused, bytes) != nullptr) {
    ::madvise(unused, bytes - bytes % page, MADV_DONTNEED);
  }
}

void RecordSlabs::resize_bodies(std::size_t body_words, std::size_t kept_words) {
  RecordSlabs resized(body_words);
  resized.reserve(end_);
  for (Slot slot = 0; slot < end_; ++slot) {
    std::copy_n(at(slot).words(), Record::kHeadWords + kept_words, resized.at(slot).words());
    if (const auto [slab, offset] = locate(slot + 1); offset == 0) slabs_[slab - 1] = {};
  }
  words_ = resized.words_;
  full_bits_ = resized.full_bits_;
  starts_ = std::move(resized.starts_);
  slabs_ = std::move(resized.slabs_);
}

std::uint64_t RecordSlabs::bytes() const {
  const auto [slab, offset] = locate(end_);
  const std::size_t begun = offset * words_ * sizeof(float);
  const std::size_t whole = slab_bytes(slab);
  const std::size_t rest_of_page =
      whole < kLeastHugeSlabBytes ? 0 : std::min(round_up(begun, kHugePageBytes), whole) - begun;
  return end_ * words_ * sizeof(float) + rest_of_page + free_.capacity() * sizeof(Slot) +
         slabs_.capacity() * (sizeof(Slab) + sizeof(float*));
}

}  // namespace paceline
