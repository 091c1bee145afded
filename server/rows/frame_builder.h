#pragma once

#include <cstddef>
#include <cstring>
#include <memory>
#include <span>
#include <utility>

#include "common/protocol/packet.h"

namespace paceline {

// Fills a payload from its start, within the room that it was made with.
class FrameBuilder {
 public:
  explicit FrameBuilder(std::size_t most_words)
      : words_(std::make_unique_for_overwrite<float[]>(most_words)) {}

  bool empty() const { return size_ == 0; }

  std::span<float> extend(std::size_t words) {
    return {words_.get() + std::exchange(size_, size_ + words), words};
  }

  void append(const void* from, std::size_t words) {
    std::memcpy(extend(words).data(), from, words * sizeof(float));
  }

  Payload finish() && {
    const std::span<const float> values(words_.get(), size_);
    return {values, std::shared_ptr<const float[]>(std::move(words_))};
  }

 private:
  std::unique_ptr<float[]> words_;
  std::size_t size_ = 0;
};

}  // namespace paceline
