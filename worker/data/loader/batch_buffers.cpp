#include "worker/data/loader/batch_buffers.h"

#include <unistd.h>

#include <cstring>

#include "common/base/error.h"
#include "common/files/host_resources.h"

namespace paceline {
namespace {

constexpr std::uint64_t kAlignment = 256;

// Offsets within a slot, whose images come first.
struct SlotLayout {
  SlotLayout(ImageShape shape, std::uint64_t batch)
      : labels(round_up(batch * shape.size(), kAlignment)),
        seeds(labels + round_up(batch * sizeof(std::int32_t), kAlignment)),
        ids(seeds + round_up(batch * sizeof(std::uint64_t), kAlignment)),
        size(ids + round_up(batch * sizeof(std::uint64_t), kAlignment)) {}

  std::uint64_t labels;
  std::uint64_t seeds;
  std::uint64_t ids;
  std::uint64_t size;
};

}  // namespace

std::uint64_t BatchBuffers::bytes_needed(ImageShape shape, int batch, int slots) {
  constexpr std::uint64_t kAbsurd = std::uint64_t{1} << 60;
  if (1.0 * shape.channels * shape.height * shape.width * batch * slots > 0x1p60) return kAbsurd;
  return round_up(SlotLayout(shape, batch).size * slots, ::sysconf(_SC_PAGESIZE));
}

BatchBuffers::BatchBuffers(ImageShape shape, int batch, int slots) : shape_(shape), batch_(batch) {
  const std::uint64_t bytes = bytes_needed(shape, batch, slots);
  if (const std::uint64_t room = available_memory(); bytes > room) {
    fail(
        "{} batches of {} images need {} MiB of memory, and {} MiB is available.\n"
        "Use a smaller batch or smaller images.",
        slots, batch, bytes >> 20, room >> 20);
  }
  block_ = Mapping::anonymous(bytes);
  std::memset(block().data(), 0, bytes);
}

BatchBuffers::Arrays BatchBuffers::arrays(int slot) const {
  const SlotLayout layout(shape_, batch_);
  std::byte* start = block().data() + slot * layout.size;
  return {reinterpret_cast<std::uint8_t*>(start),
          reinterpret_cast<std::int32_t*>(start + layout.labels),
          reinterpret_cast<std::uint64_t*>(start + layout.seeds),
          reinterpret_cast<std::uint64_t*>(start + layout.ids)};
}

}  // namespace paceline
