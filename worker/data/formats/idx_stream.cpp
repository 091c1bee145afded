#include "worker/data/formats/idx_stream.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "common/base/error.h"
#include "common/files/host_resources.h"

namespace paceline {
namespace {

constexpr std::uint8_t kInt16 = 0x0B;
constexpr std::uint8_t kInt32 = 0x0C;
constexpr std::uint8_t kFloat32 = 0x0D;
constexpr std::uint8_t kFloat64 = 0x0E;

constexpr std::uint64_t kBestDeflateRatio = 1032;
constexpr int kMostAxes = 4;
constexpr std::size_t kBlockBytes = 1 << 20;

}  // namespace

bool starts_like_idx(std::span<const std::uint8_t> start) {
  return start.size() >= 4 && start[0] == 0 && start[1] == 0 &&
         start[2] >= IdxStream::kUnsignedByte && start[2] <= kFloat64 && start[2] != 0x0A &&
         start[3] > 0;
}

IdxStream::IdxStream(const InputFile& file) : file_(file), path_(file.path()) {
  if (is_gzip(file)) gzip_.emplace(file);
  std::array<std::uint8_t, 4> word{};
  if (read_some(word) != word.size() || !starts_like_idx(word)) {
    fail("{} is not an IDX file", path_.native());
  }
  if (word[3] > kMostAxes) {
    fail("{} states {} axes; images have at most {}", path_.native(), word[3], kMostAxes);
  }
  type_ = word[2];
  if (type_ >= kFloat32) {
    fail("{} holds floating-point numbers; pixels and labels must be integers", path_.native());
  }

  shape_.resize(word[3]);
  for (std::uint64_t& side : shape_) {
    if (read_some(word) != word.size()) fail("{} is cut short inside its header", path_.native());
    for (const std::uint8_t byte : word) side = side << 8 | byte;
  }

  const std::uint64_t most =
      compressed() ? file.size() * kBestDeflateRatio : file.size() - header_bytes();
  data_bytes_ = element_bytes();
  for (const std::uint64_t side : shape_) {
    if (side == 0) fail("{} is empty: its shape is {}", path_.native(), fmt::join(shape_, " x "));
    if (data_bytes_ > most / side) {
      fail("{} is cut short: its {} bytes cannot hold the {} values that its header states",
           path_.native(), file.size(), fmt::join(shape_, " x "));
    }
    data_bytes_ *= side;
  }
  if (!compressed() && data_bytes_ < most) {
    fail("{} holds more than the {} values that its header states", path_.native(),
         fmt::join(shape_, " x "));
  }
}

int IdxStream::element_bytes() const {
  if (type_ == kInt32) return 4;
  return type_ == kInt16 ? 2 : 1;
}

std::vector<std::uint8_t> IdxStream::read_elements() {
  if (const std::uint64_t room = available_memory(); data_bytes_ > room) {
    fail(
        "{} needs {} MiB of memory, and {} MiB is available.\n"
        "Images that are not compressed are read from the disk as they are needed.",
        path_.native(), data_bytes_ >> 20, room >> 20);
  }
  // Pages are touched only as data arrives, so a false header costs nothing.
  std::vector<std::uint8_t> bytes;
  bytes.reserve(data_bytes_);
  while (bytes.size() < data_bytes_) {
    const std::size_t block = std::min<std::uint64_t>(kBlockBytes, data_bytes_ - bytes.size());
    bytes.resize(bytes.size() + block);
    if (read_some(std::span(bytes).last(block)) != block) {
      fail("{} is cut short: it lacks some of the {} values that its header states", path_.native(),
           fmt::join(shape_, " x "));
    }
  }
  // Reading on to the end also compares the checksum.
  if (std::array<std::uint8_t, 1> more{}; read_some(more) != 0) {
    fail("{} holds more than the {} values that its header states", path_.native(),
         fmt::join(shape_, " x "));
  }
  return bytes;
}

std::size_t IdxStream::read_some(std::span<std::uint8_t> to) {
  if (gzip_) return gzip_->read_some(to);
  const std::size_t count = file_.read_some(position_, std::as_writable_bytes(to));
  position_ += count;
  return count;
}

}  // namespace paceline
