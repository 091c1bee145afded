#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <vector>

#include "common/protocol/packet.h"
#include "common/run/checkpoint_manifest.h"

namespace paceline {

// One value for each element of a key, by chunk. A chunk with no values is all zeros.
using ChunkedArray = std::vector<Payload>;

// All that a job holds for one key. It says nothing of servers, so it fits any number of them.
struct KeyState {
  std::string name;
  std::string counter_name;
  TensorLayout layout;
  std::vector<UpdateCounts> counts;       // by chunk
  std::vector<ChunkedArray> arrays;       // the weights, then the optimizer's state
  std::map<int, ChunkedArray> residuals;  // by worker
  bool unsaved = false;                   // a file of weights has at most its counter
};

// A cut through a job, in memory.
struct Checkpoint {
  std::uint64_t step = 0;
  std::string program_state;
  std::string model_json;
  std::string history;  // a RunHistory, as text
  NamedValues settings;
  std::vector<KeyState> keys;
};

// Writes `array` out in the order that a file has, to `file_order`, which is as long as the key.
// `scratch` is memory to use again.
void flatten(const ChunkedArray& array, const TensorLayout& layout, std::span<float> file_order,
             std::vector<float>& scratch);

// The reverse.
ChunkedArray split_into_chunks(std::vector<float> file_order, const TensorLayout& layout);

// Moves the elements to where `layout` has them, which must give the same shape in a file.
void change_layout(KeyState& key, const TensorLayout& layout);

}  // namespace paceline
