#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>

#include "common/tensor/codec.h"
#include "common/tensor/optimizer.h"
#include "proto/exchange.pb.h"
#include "worker/kvstore/exchange/slice.h"

namespace paceline {

// A position in a worker's shared memory.
struct SharedAddress {
  std::uint32_t segment = 0;
  std::uint64_t offset = 0;  // bytes

  void describe(DType type, wire::SharedAddress& place) const;
};

struct Relay;

// One slice's trip from host memory to the servers and back. Its arrays hold the whole key.
struct Transfer {
  wire::Request::Kind kind = wire::Request::PULL;
  std::uint32_t key = 0;
  std::uint32_t slice = 0;
  KeyArray array = KeyArray::kValues;  // others only for a pull or an init
  int priority = 0;
  double weight = 1;
  bool mean = false;
  Optimizer optimizer;
  std::optional<std::uint64_t> step;
  Coding coding = Coding::kFloat32;  // of the pushed values on their way
  DType reply_type = DType::kFloat32;
  // For 2bit, as in encode_two_bit. The residual has the key's size.
  float gain = 1;
  float unscale = 1;  // the part of the gain that is not the weight
  float threshold = 0;
  float* residual = nullptr;
  // Both must outlive the sockets, and may be the same memory.
  const float* source = nullptr;
  float* target = nullptr;
  DType source_type = DType::kFloat32;  // see stored_chunk.h
  DType target_type = DType::kFloat32;
  std::optional<SharedAddress> source_address;
  std::optional<SharedAddress> target_address;
  std::shared_ptr<std::atomic<bool>> overflowed;  // if not null, it is set when a reply says so
  // For the sum of a host's pushes. It has the key's size, and may be the source or the target.
  float* spare = nullptr;
  std::optional<SharedAddress> spare_address;
  std::shared_ptr<const Relay> relay;  // if not null, only its piece of the slice travels

  SliceId id() const { return {key, slice}; }
  bool pushes() const { return kind == wire::Request::PUSH || kind == wire::Request::PUSH_PULL; }
  bool pulls() const { return kind == wire::Request::PULL || kind == wire::Request::PUSH_PULL; }
  bool has_values() const { return kind == wire::Request::INIT || (pushes() && weight > 0); }

  // Without chunks and places. `round` counts the worker's earlier pushes of the slice.
  void describe(std::uint64_t round, wire::Request& request) const;
};

}  // namespace paceline
