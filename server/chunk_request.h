#pragma once

#include <cstddef>
#include <memory>
#include <span>

#include "common/protocol/chunk_layout.h"
#include "common/protocol/packet.h"
#include "common/protocol/request_terms.h"
#include "proto/exchange.pb.h"

namespace paceline {

// One worker's request for one chunk.
struct ChunkRequest {
  std::shared_ptr<const RequestTerms> terms;
  Payload pushed;           // empty for a pull, or for weight zero
  float* target = nullptr;  // in shared memory; null: reply with a frame
  float damping = 1;        // of a stale gradient

  // For a push that an earlier primary has applied. What was pushed may have been overwritten.
  void answer_only();
};

// Turns the requests of one message into one for each chunk. It trusts no size or offset in them,
// and throws Error for any that does not fit.
class RequestReader {
 public:
  // `segments` is the sender's shared memory. Both spans must outlive the reader. A joiner may
  // only pull: the keys have their values, so its INITs become requests that do nothing.
  RequestReader(int worker, std::span<Payload> frames,
                std::span<const std::span<std::byte>> segments, bool joining)
      : worker_(worker), frames_(frames), segments_(segments), joining_(joining) {}

  // Starts on a request for a key of `elements`.
  void begin(const wire::Request& request, std::uint64_t elements);

  // That request's next chunk.
  ChunkRequest read(Extent extent);

  // Checks that every frame was used.
  void finish() const;

 private:
  int worker_;
  std::span<Payload> frames_;
  std::span<const std::span<std::byte>> segments_;
  bool joining_;
  std::shared_ptr<const RequestTerms> terms_;
  bool has_values_ = false;
  const float* source_ = nullptr;
  float* target_ = nullptr;
};

}  // namespace paceline
