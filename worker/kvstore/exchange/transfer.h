#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <vector>

#include "common/protocol/request_terms.h"
#include "common/tensor/codec.h"
#include "common/tensor/optimizer.h"
#include "proto/exchange.pb.h"
#include "worker/kvstore/exchange/slice.h"

namespace paceline {

// A worker's finished pushes of one slice.
struct PushCount {
  std::uint64_t rounds = 0;
  std::uint64_t pushes = 0;  // one in a whole step takes two rounds

  void add(Phase phase) {
    ++rounds;
    if (phase != Phase::kHold) ++pushes;
  }
};

// What a worker asks of one key. It is settled when the call is made.
struct KeyRequest {
  wire::Request::Kind kind = wire::Request::PULL;
  std::uint32_t key = 0;
  KeyArray array = KeyArray::kValues;  // others only for a pull or an init
  int priority = 0;
  double weight = 1;  // an init with zero changes nothing, and only shows that the key is known
  bool mean = false;
  Optimizer optimizer;
  std::optional<std::uint64_t> step;
  Coding coding = Coding::kFloat32;  // of the pushed values on their way
  DType reply_type = DType::kFloat32;
  // For 2bit, as in encode_two_bit, whose gain is the weight times `unscale`.
  float threshold = 0;
  float unscale = 1;
  bool per_worker = false;
  Phase phase = Phase::kAtOnce;
  float factor = 1;  // for Phase::kApply

  bool pushes() const { return kind == wire::Request::PUSH || kind == wire::Request::PUSH_PULL; }
  bool pulls() const { return kind == wire::Request::PULL || kind == wire::Request::PUSH_PULL; }
  bool has_values() const { return kind != wire::Request::PULL && weight > 0; }

  // Without chunks and addresses.
  void describe(const PushCount& earlier, wire::Request& request) const;
};

// A position in a worker's shared memory.
struct SharedAddress {
  std::uint32_t segment = 0;
  std::uint64_t offset = 0;  // bytes
};

// Room on the host for a whole key in float32.
template <typename Float>
struct HostArray {
  Float* data = nullptr;
  std::optional<SharedAddress> address;  // if it lies in shared memory
  DType type = DType::kFloat32;          // of its chunks; see stored_chunk.h

  void describe(wire::SharedAddress& out) const {
    out.set_segment(address.value().segment);
    out.set_offset(address.value().offset);
    out.set_type(static_cast<wire::Coding>(type));
  }
};

// The memory that a request works on. The arrays outlive the sockets, and may be the same.
struct Buffers {
  HostArray<const float> source;
  HostArray<float> target;
  HostArray<float> spare;             // for the sum of a host's pushes
  float* residual = nullptr;          // for 2bit, of the key's size
  std::shared_ptr<double[]> squares;  // for Phase::kHold, by chunk
};

struct Relay;

// One slice's trip from host memory to the servers and back.
struct Transfer {
  const KeyRequest request;
  Buffers buffers;
  std::uint32_t slice = 0;
  std::shared_ptr<const Relay> relay;  // if not null, only its piece of the slice travels

  SliceId id() const { return {request.key, slice}; }
};

// Transfers go out from the Pipeline through the Cluster to the ServerLinks, and the news that they
// have ended comes back. With host reduction, both pass through the HostLinks. Any thread may call
// these two, and the news may come before `start` returns.
class TransferSender {
 public:
  virtual ~TransferSender() = default;
  // None of the slices has a transfer in flight.
  virtual void start(std::vector<Transfer> transfers) = 0;
};

class TransferListener {
 public:
  virtual ~TransferListener() = default;
  // The replies for these slices are in their targets. Must not block.
  virtual void on_finished(std::vector<SliceId> slices) = 0;
};

}  // namespace paceline
