#pragma once

#include <cstddef>
#include <cstdint>
#include <span>

namespace paceline {

// A run of one tensor's elements, in the order of its memory, and host memory to match.
struct WeightsPiece {
  std::size_t tensor = 0;  // its place in the list
  std::uint64_t offset = 0;
  std::span<float> values;
  float keep = 0;  // for a merge
};

// The weights that a worker trains, wherever they lie and whatever their type. Pieces are in order
// of tensor and offset. Their memory is the caller's again when a call returns.
class OwnWeights {
 public:
  virtual ~OwnWeights() = default;

  // Sets each piece's values, as the latest step has left them.
  virtual void read(std::span<const WeightsPiece> pieces) = 0;

  // own = keep * own + values, in float32. Where `keep` is zero, the old ones must not be read.
  virtual void merge(std::span<const WeightsPiece> pieces) = 0;

  // Called many times a second while a call waits for the servers. If it throws, as for a signal,
  // that call ends, and only read_shared may follow.
  virtual void while_waiting() {}
};

// That arithmetic, for float32 on the host. `own` matches the piece's values.
void merge_into(std::span<float> own, const WeightsPiece& piece);

}  // namespace paceline
