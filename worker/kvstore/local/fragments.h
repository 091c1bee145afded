#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "common/protocol/chunk_layout.h"
#include "worker/kvstore/local/local_options.h"

namespace paceline {

// The chunks of a list of tensors, numbered in order, and which of them travel together. Fragments
// are runs of tensors of about equal size in all. A tensor that spans several is dealt out to them
// in stripes, so that each has a share on every server. Nothing depends on the number of servers.
class Fragments {
 public:
  struct Chunk {
    std::uint32_t tensor = 0;
    std::uint32_t number = 0;  // in its tensor
    Extent extent;             // likewise
    bool averaged = false;
  };

  Fragments(std::span<const LocalTensor> tensors, std::uint64_t count);

  std::size_t count() const { return members_.size(); }
  // In ascending order. A small model may leave a fragment empty.
  std::span<const std::uint32_t> members(std::size_t fragment) const { return members_[fragment]; }
  std::uint64_t largest() const { return largest_; }  // elements

  std::span<const Chunk> chunks() const { return chunks_; }
  std::uint32_t find(std::uint32_t tensor, std::uint32_t number) const {
    return first_chunks_[tensor] + number;
  }

  // Where a tensor lies in an array that has them all, one after the other.
  std::span<const Extent> tensors() const { return tensors_; }

 private:
  std::vector<Chunk> chunks_;
  std::vector<std::uint32_t> first_chunks_;  // by tensor
  std::vector<Extent> tensors_;
  std::vector<std::vector<std::uint32_t>> members_;
  std::uint64_t largest_ = 0;
};

}  // namespace paceline
