#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "worker/kvstore/exchange/outer_client.h"
#include "worker/kvstore/local/fragments.h"
#include "worker/kvstore/local/trip.h"

namespace paceline {

// A worker's copy of the shared weights, and all the arithmetic of its trips. For one thread at a
// time.
//
// A merge replaces only what was sent, as the wire type carried it. So what the coding left out
// stays in the own weights, and is part of the next difference: error feedback needs no array.
class SharedWeights {
 public:
  // What the servers know the tensors as.
  struct Keys {
    std::uint32_t first = 0;  // the others follow. It also names the schedule.
    std::vector<std::string> names;
  };

  // `fragments` and `values`, which have all its tensors, must outlive it. `options` are completed.
  SharedWeights(const Fragments& fragments, Keys keys, std::span<float> values,
                const LocalOptions& options, bool has_quorum);

  const Keys& keys() const { return keys_; }
  std::span<float> tensor(std::size_t number) const;

  // The requests of a trip whose values have been read. Throws Error for values that are not
  // finite.
  std::vector<Packet<wire::OuterRequest>> code(const Trip& trip);
  Packet<wire::OuterRequest> urge(std::span<const std::uint32_t> chunks, bool insists) const;

  std::uint32_t chunk_of(const OuterAnswer& answer) const;
  // Brings the chunk up to date and, in a turn, makes the leg ready for its merge. Throws Error
  // unless the result is what the server has.
  void take(const OuterAnswer& answer, Trip::Kind kind, const Trip::Leg& leg);

 private:
  struct Copy {
    std::optional<std::uint64_t> version;
    std::uint64_t pushes = 0;
  };

  std::span<float> values_of(std::uint32_t chunk) const;
  wire::OuterRequest::Chunk name(std::uint32_t chunk) const;
  wire::OuterRequest terms_of(const Trip& trip, const Trip::Leg& leg) const;
  std::optional<Payload> code_difference(const Trip& trip, const Trip::Leg& leg);

  const Fragments* fragments_;
  Keys keys_;
  std::span<float> values_;
  LocalOptions options_;
  bool has_quorum_;
  Merging merging_;
  std::vector<Copy> copies_;
  std::vector<float> scratch_ = std::vector<float>(kChunkElements);
  std::vector<float> spare_ = std::vector<float>(kChunkElements);
};

}  // namespace paceline
