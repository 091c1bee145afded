#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "common/files/input_file.h"

struct z_stream_s;

namespace paceline {

bool is_gzip(const InputFile& file);

// What a gzip file holds, from the start, through all its members. Every failure is an Error that
// names the file.
class GzipStream {
 public:
  // Images hardly shrink, so what grows by more than this factor, and the allowance, is refused.
  static constexpr std::uint64_t kMostGrowth = 100;
  static constexpr std::uint64_t kAllowance = 64 << 20;

  // `file` must outlast this.
  explicit GzipStream(const InputFile& file, std::uint64_t allowance = kAllowance);

  // Fills `to`, or as much of it as is left. The checksums have held once it returns less.
  std::size_t read_some(std::span<std::uint8_t> to);

  // How much of the file has been used.
  std::uint64_t position() const;

 private:
  struct End {
    void operator()(z_stream_s* stream) const;
  };

  bool has_input();
  bool next_member();

  const InputFile& file_;
  std::uint64_t allowance_;
  std::unique_ptr<z_stream_s, End> stream_;
  std::vector<std::uint8_t> input_;
  std::uint64_t fetched_ = 0;
  std::uint64_t produced_ = 0;
  bool in_member_ = true;
};

// Up to `count` bytes from the start of a file, or of what it holds if it is gzip. Throws Error.
std::vector<std::uint8_t> first_content(const InputFile& file, std::size_t count);

}  // namespace paceline
