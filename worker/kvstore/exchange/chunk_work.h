#pragma once

// A worker's arithmetic on the chunks that it sends and receives. Each piece touches only its own
// chunk, so pieces may run at once.

#include <cstdint>
#include <memory>
#include <span>
#include <string_view>
#include <variant>
#include <vector>

#include "common/base/thread_team.h"
#include "common/protocol/packet.h"
#include "worker/kvstore/exchange/transfer.h"

namespace paceline {

struct OutgoingChunk {
  const Transfer* transfer = nullptr;
  Extent extent;
  bool repeats = false;  // it was sent to an earlier primary
  // For errors.
  std::uint32_t worker = 0;
  std::string_view key;
  std::uint64_t step = 0;

  std::shared_ptr<float[]> words;  // to be coded
  bool checks = false;             // that the values fit float16

  // The values where they lie, or else room for them, which `run` fills.
  Payload frame();
  // A server checks what it reads in place, but it may be lost first.
  void check_if_repeat_cannot();

  bool sums() const { return transfer->relay && !repeats; }
  bool has_work() const { return sums() || words || checks; }
  // Throws Error for a value that is too large for its coding. `spare` has room for a chunk.
  void run(std::span<float> spare) const;
};

struct IncomingChunk {
  const Transfer* transfer = nullptr;
  Extent extent;
  Payload frame;  // empty if the reply lies in its target already

  bool has_work() const { return transfer->relay || !frame.values.empty(); }
  void run(std::span<float> spare) const;
};

// Does such pieces at once, or collects them for a team.
class ChunkWork {
 public:
  // If `team` has several threads, pieces wait for `finish` from now on. It must outlive that call.
  void share_among(ThreadTeam& team);

  // The piece's transfer and key must stay until it is done.
  template <typename Piece>
  void add(Piece piece) {
    if (!piece.has_work()) return;
    if (team_ == nullptr) return piece.run(spare_);
    bytes_ += piece.extent.count * sizeof(float);
    pieces_.emplace_back(std::move(piece));
  }

  // Whether waiting for more pieces would gain nothing.
  bool has_enough() const;
  // Throws what the earliest piece to fail threw.
  void finish();

 private:
  ThreadTeam* team_ = nullptr;
  std::vector<std::variant<OutgoingChunk, IncomingChunk>> pieces_;
  std::size_t bytes_ = 0;
  std::vector<float> spare_ = std::vector<float>(kChunkElements);  // a chunk for each thread
};

}  // namespace paceline
