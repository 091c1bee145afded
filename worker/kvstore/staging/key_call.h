#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "worker/kvstore/exchange/transfer.h"
#include "worker/kvstore/tensor_view.h"

namespace paceline {

// What a store knows of a key. It never changes after init.
struct KeyInfo {
  std::uint32_t number = 0;
  std::string name;
  std::uint64_t count = 0;
  std::optional<Optimizer> optimizer;
  // In the arena. It carries the values out, and the reply lands on top of them. Either may be
  // stored in 16 bits; see stored_chunk.h.
  std::span<float> staging;
  Device* home = nullptr;  // not null: the weights and their state stay on this device
  bool table = false;      // it has no elements, and takes no call of a dense key
};

// One key's share of a call, which may be for a whole bucket.
struct KeyCall {
  // Where the values are summed into the key's staging array.
  enum class Gather : std::uint8_t { kNowhere, kOnDevice, kOnHost };

  const KeyInfo* key = nullptr;
  std::vector<TensorView> values;
  std::vector<MutableTensorView> outputs;
  KeyRequest request;
  bool resident = false;  // handled on the key's home, with no exchange
  // Staging::begin chooses these two.
  Buffers buffers;
  Gather gather = Gather::kNowhere;
};

// One slice of a key that is exchanged.
struct KeySlice {
  const KeyCall* call = nullptr;
  std::uint32_t index = 0;

  Extent extent() const { return slice_extent(call->key->count, index); }
};

}  // namespace paceline
