#pragma once

// The narrow interface between Paceline and whatever does the arithmetic. It is CUDA's model:
// memory that the host may not touch, streams that run late, and events that order them.

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "common/tensor/dtype.h"
#include "common/tensor/update_rule.h"

namespace paceline {

class Operations;

// Device memory, or the pinning of host memory, given back on destruction.
using Memory = std::unique_ptr<std::byte, std::function<void(std::byte*)>>;

// Rows of equal length, which lie a pitch apart on each side of a copy. All in bytes.
struct StridedRows {
  std::size_t count = 0;
  std::size_t bytes = 0;
  std::size_t from_pitch = 0;
  std::size_t to_pitch = 0;
};

// The update of one array of weights. All its memory is on the stream's device.
struct WeightUpdate {
  UpdateStep step;
  std::size_t count = 0;
  float* weights = nullptr;
  float* first_moment = nullptr;  // null if the rule keeps none
  float* second_moment = nullptr;
  const void* gradient = nullptr;  // counts `factor` times
  DType gradient_type = DType::kFloat32;
  float factor = 1;
  // Unless null: this word is set to 1 if the gradient holds a NaN or an infinity, and while it is
  // not zero the weights and moments stay as they are.
  std::uint32_t* nonfinite = nullptr;
  // Unless null, gets the weights, updated or not. It may be the gradient's memory. If both have 16
  // bits, they have the same type.
  void* output = nullptr;
  DType output_type = DType::kFloat32;
  float clip = 1;  // a further factor, once the gradient has been rounded with the first

  // The update of at most `most` of the weights, from number `first` on.
  WeightUpdate slice(std::size_t first, std::size_t most) const {
    WeightUpdate part = *this;
    part.count = std::min(most, count - first);
    for (float** array : {&part.weights, &part.first_moment, &part.second_moment}) {
      if (*array != nullptr) *array += first;
    }
    part.gradient = static_cast<const std::byte*>(gradient) + first * size_of(gradient_type);
    if (output != nullptr)
      part.output = static_cast<std::byte*>(output) + first * size_of(output_type);
    return part;
  }
};

// The squares of one array, in the order of squares.h. All its memory is on the stream's device.
struct SquareSum {
  const void* values = nullptr;  // each counts `factor` times, rounded to float32
  DType type = DType::kFloat32;
  float factor = 1;
  std::size_t count = 0;
  double* partials = nullptr;  // gets kPartialSquares for each block
};

// A point in a stream. It may be recorded again; earlier waits keep the point that they saw.
class Event {
 public:
  virtual ~Event() = default;

  // Blocks until the last recorded point has been reached. Returns at once if there is none.
  virtual void synchronize() = 0;
};

// A queue of work on one device. Calls return at once, and the work runs later, in order. Any
// thread may call. Spans of pointers are copied; the memory that they name must outlive the work.
// Destruction waits for queued work.
//
// If work fails, later arithmetic is skipped, but events and callbacks still fire, so that nothing
// waits for ever.
class Stream {
 public:
  virtual ~Stream() = default;

  // `event` was made by this stream's device.
  virtual void record(Event& event) = 0;

  // Holds later work until the point that `event` marks now. It may be another device's.
  virtual void wait(const Event& event) = 0;

  // Runs `callback` on some host thread after earlier work and earlier callbacks; later work need
  // not wait for it. It gets the stream's failure, or an empty string. It must not block, throw, or
  // call into a device.
  virtual void then(std::function<void(const std::string& failure)> callback) = 0;

  // Blocks until queued work and callbacks are done. Throws Error if any of it failed.
  virtual void synchronize() = 0;

  // Either side may be memory of this device, of a peer of the same kind, or of the host.
  virtual void copy(const void* from, void* to, std::size_t bytes) = 0;
  virtual void copy_rows(const void* from, void* to, const StridedRows& rows) = 0;

  virtual void zero(void* memory, std::size_t bytes) = 0;

  // total = factor * the sum of `terms`, added in float32 in the order given. Terms hold `count`
  // elements of `type`. All arrays are on this device, or on the host if it shares that memory, and
  // `total` may be the first term.
  virtual void sum(std::span<const void* const> terms, DType type, float factor, float* total,
                   std::size_t count) = 0;

  // Rounds `count` values to `type`. Both arrays are on this device. So is the word `too_large`,
  // unless it is null: it is set to 1 if a finite value is beyond the range of float16.
  virtual void narrow(const float* from, DType type, void* to, std::size_t count,
                      std::uint32_t* too_large) = 0;

  // Makes all of them in a few launches, however many they are.
  virtual void update(std::span<const WeightUpdate> updates) = 0;

  // Likewise.
  virtual void sum_squares(std::span<const SquareSum> sums) = 0;

  // What DLPack calls this stream, so that another library can order work before it. Zero: none.
  virtual std::uintptr_t dlpack_handle() const { return 0; }
};

// Collective operations among a fixed list of devices, whose first is the root. Each takes one
// stream and one array for each member, in the list's order, and only enqueues. For one thread.
class DeviceGroup {
 public:
  virtual ~DeviceGroup() = default;

  // `total`, on the root, gets the sum of `count` floats from each member.
  virtual void reduce(std::span<Stream* const> streams, std::span<const void* const> terms,
                      float* total, std::size_t count) = 0;

  // Copies the root's array to the others.
  virtual void broadcast(std::span<Stream* const> streams, std::span<void* const> arrays,
                         std::size_t bytes) = 0;

  // Ends queued operations, which would wait for ever for a member that has failed. No call
  // follows.
  virtual void abort() = 0;
};

// Must outlive its memory, streams and events. Any thread may call.
class Device {
 public:
  virtual ~Device() = default;

  // Such as "cpu:0".
  virtual std::string name() const = 0;

  // What a log should say of it, such as its model.
  virtual std::string description() const { return name(); }

  // Such as "0000:3b:00.0", as /sys/bus/pci/devices names it. Empty if it has none.
  virtual std::string pci_address() const { return {}; }

  // Whether host memory and this device's memory can stand in for each other.
  virtual bool shares_host_memory() const = 0;

  // How much more could be allocated now. None if its memory is the host's.
  virtual std::optional<std::uint64_t> free_bytes() const { return std::nullopt; }

  // Aligned to 64 bytes and not initialised. Throws Error if there is no room.
  virtual Memory allocate(std::size_t bytes) = 0;

  // Whether one copy may span these bytes. Tensors of another library can adjoin, and yet lie in
  // different allocations.
  virtual bool in_one_allocation(const void* /*first*/, std::size_t /*bytes*/) const {
    return true;
  }

  // Makes copies to and from existing host memory asynchronous, while the result lives. Other
  // memory that is copied should not share its pages.
  virtual Memory pin(std::span<std::byte> host) = 0;

  virtual std::unique_ptr<Stream> make_stream() = 0;
  // For short work that should not queue behind the arithmetic of layers.
  virtual std::unique_ptr<Stream> make_urgent_stream() { return make_stream(); }
  virtual std::unique_ptr<Event> make_event() = 0;

  // `members` starts with this device. Null if they have nothing better than Stream::copy.
  virtual std::unique_ptr<DeviceGroup> make_group(std::span<Device* const> /*members*/) {
    return nullptr;
  }

  // The arithmetic of layers; see operations.h.
  virtual Operations& operations() = 0;
};

}  // namespace paceline
