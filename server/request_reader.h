#pragma once

#include <cstddef>
#include <span>
#include <vector>

#include "common/protocol/chunk_layout.h"
#include "proto/exchange.pb.h"
#include "server/chunk_request.h"

namespace paceline {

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
