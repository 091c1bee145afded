#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace paceline {

// Points to a row or a sighting, or to nothing. In 4-byte words: its id, its stamp, and its body. A
// row's body is its values and then its state, and a sighting's is its count.
class Record {
 public:
  static constexpr std::size_t kHeadWords = 3;

  Record() = default;
  explicit Record(float* words) : words_(words) {}

  explicit operator bool() const { return words_ != nullptr; }
  float* words() const { return words_; }
  float* body() const { return words_ + kHeadWords; }

  std::uint64_t id() const { return load<std::uint64_t>(0); }
  // The version of the table that last changed it.
  std::uint32_t stamp() const { return load<std::uint32_t>(2); }
  std::uint32_t count() const { return load<std::uint32_t>(kHeadWords); }

  void set_id(std::uint64_t id) const { store(0, id); }
  void set_stamp(std::uint32_t stamp) const { store(2, stamp); }
  void set_count(std::uint32_t count) const { store(kHeadWords, count); }

  // Begins to bring the head and so much of the body into the cache. The processor follows a long
  // body by itself.
  [[gnu::always_inline]] void prefetch(std::size_t body_words) const {
    constexpr std::size_t kLineWords = 16;
    constexpr std::size_t kMostWords = 8 * kLineWords;
    const std::size_t end = kHeadWords + (body_words < kMostWords ? body_words : kMostWords);
    for (std::size_t word = 0; word < end; word += kLineWords) __builtin_prefetch(words_ + word);
    __builtin_prefetch(words_ + end - 1);
  }

 private:
  template <typename T>
  T load(std::size_t word) const {
    T value;
    std::memcpy(&value, words_ + word, sizeof value);
    return value;
  }

  template <typename T>
  void store(std::size_t word, T value) const {
    std::memcpy(words_ + word, &value, sizeof value);
  }

  float* words_ = nullptr;
};

}  // namespace paceline
