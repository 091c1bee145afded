#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <span>
#include <vector>

#include "common/base/error.h"
#include "worker/kvstore/kvstore.h"

namespace paceline::test {

// A tensor of one repeated value, in host memory that a CPU device may also call its own.
class ProbeTensor {
 public:
  ProbeTensor(std::uint64_t count, float value, DType type = DType::kFloat32,
              Device* device = nullptr)
      : count_(count),
        type_(type),
        device_(device),
        storage_(words(count, type), word_of(value, type)) {}

  MutableTensorView view() { return {storage_.data(), count_, type_, device_}; }

  // Throws unless every element is exactly `expected`.
  void require(double expected, const Key& key) const {
    std::array<float, 4096> block{};
    for (std::uint64_t done = 0; done < count_; done += block.size()) {
      const std::span values = std::span(block).first(std::min(block.size(), count_ - done));
      widen(&storage_[words(done, type_)], type_, values);
      for (const float value : values) {
        if (value != expected) fail("key {} holds {}, and not {}", key.name(), value, expected);
      }
    }
  }

  // Likewise, with a value for each row.
  void require_rows(std::span<const double> expected, const Key& key) const {
    std::vector<float> values(count_ / expected.size());
    const auto* const bytes = reinterpret_cast<const std::byte*>(storage_.data());
    for (std::size_t row = 0; row < expected.size(); ++row) {
      widen(bytes + row * values.size() * size_of(type_), type_, values);
      for (const float value : values) {
        if (value != expected[row])
          fail("row {} of key {} holds {}, and not {}", row, key.name(), value, expected[row]);
      }
    }
  }

 private:
  static std::uint64_t words(std::uint64_t count, DType type) {
    return (count * size_of(type) + 3) / 4;
  }

  // As many copies of `value` as four bytes hold.
  static std::uint32_t word_of(float value, DType type) {
    std::array<std::uint32_t, 2> room{};
    narrow(std::array{value, value}, type, room.data());
    return room.front();
  }

  std::uint64_t count_;
  DType type_;
  Device* device_;
  std::vector<std::uint32_t> storage_;
};

}  // namespace paceline::test
