#pragma once

#include <cstddef>
#include <span>

#include "common/base/file_descriptor.h"

namespace paceline {

// Owns mapped pages. New pages read as zero, and cost nothing until they are touched.
// The factories throw Error when the system refuses.
class Mapping {
 public:
  Mapping() = default;
  Mapping(Mapping&& other) noexcept;
  Mapping& operator=(Mapping&& other) noexcept;
  ~Mapping();

  // Private to this process, on huge pages where the system has them.
  static Mapping anonymous(std::size_t bytes);

  // The whole of a file from make_shared_file. Refuses one that could shrink under the mapping.
  static Mapping shared(const FileDescriptor& file);

  std::span<std::byte> bytes() const { return bytes_; }

 private:
  std::span<std::byte> bytes_;
};

// A nameless file of fixed size in memory. It vanishes with its last user, however that ends.
FileDescriptor make_shared_file(std::size_t bytes);

inline constexpr std::size_t kHugePageBytes = std::size_t{2} << 20;

constexpr std::size_t round_up(std::size_t value, std::size_t multiple) {
  return (value + multiple - 1) / multiple * multiple;
}

}  // namespace paceline
