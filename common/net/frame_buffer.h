#pragma once

#include <cstddef>
#include <memory>
#include <mutex>
#include <span>
#include <utility>
#include <vector>

#include "common/net/channel.h"

namespace paceline {

// Room for one frame, which is not zeroed. Large ones are used again, the latest first, since that
// is the likeliest to be in a cache still. Any thread may make or destroy one.
class FrameBuffer {
 public:
  FrameBuffer() = default;
  explicit FrameBuffer(std::size_t size) : size_(size) {
    if (is_large()) block_ = spares().take();
    if (!block_) block_.reset(new std::byte[is_large() ? kMaxFrameBytes + kLine : size]);
  }
  FrameBuffer(FrameBuffer&&) noexcept = default;
  FrameBuffer& operator=(FrameBuffer&&) noexcept = default;
  ~FrameBuffer() {
    if (block_ && is_large()) spares().keep(std::move(block_));
  }

  explicit operator bool() const { return block_ != nullptr; }

  std::span<std::byte> bytes() const {
    const auto address = reinterpret_cast<std::uintptr_t>(block_.get());
    return {block_.get() + (is_large() ? -address % kLine : 0), size_};
  }

 private:
  using Block = std::unique_ptr<std::byte[]>;

  class Spares {
   public:
    Block take() {
      const std::lock_guard lock(mutex_);
      if (blocks_.empty()) return nullptr;
      Block block = std::move(blocks_.back());
      blocks_.pop_back();
      return block;
    }

    void keep(Block block) {
      constexpr std::size_t kMost = 64;
      const std::lock_guard lock(mutex_);
      if (blocks_.size() < kMost) blocks_.push_back(std::move(block));
    }

   private:
    std::mutex mutex_;
    std::vector<Block> blocks_;
  };

  static constexpr std::size_t kLine = 64;

  // Never destroyed: ZeroMQ's threads may free frames while the process exits.
  static Spares& spares() {
    static auto* const all = new Spares;
    return *all;
  }

  bool is_large() const { return size_ >= kMaxFrameBytes / 32; }

  Block block_;
  std::size_t size_ = 0;
};

}  // namespace paceline
