#pragma once

// The framing of tar archives, in the ustar, GNU and pax forms. A member is a header of one block
// and its data, padded to whole blocks. Members before it may hold its long name or its size.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

namespace paceline {

inline constexpr std::size_t kTarBlock = 512;

// The most bytes of long names and pax records for one member, and the longest name.
inline constexpr std::uint64_t kMostTarExtension = 1 << 20;
inline constexpr std::size_t kLongestTarName = 4096;

// By the checksum of the first block.
bool starts_like_tar(std::span<const std::uint8_t> start);

struct TarMember {
  enum class Kind : std::uint8_t { kFile, kFolder, kOther };  // such as a link

  std::string name;
  Kind kind = Kind::kFile;
  std::uint64_t header_offset = 0;  // its data follows that block
  std::uint64_t bytes = 0;
  std::uint64_t next_offset = 0;
};

// An archive, or its start. It finds members by their offsets, and keeps no position.
struct TarArchive {
  std::string name;  // for messages
  std::uint64_t size = 0;
  // Is asked only for bytes within the size.
  std::function<void(std::uint64_t offset, std::span<std::byte> to)> read;

  // Nothing at a block of zeros. Throws DamagedData or CutShort, and Error beyond the limits.
  std::optional<TarMember> member_at(std::uint64_t offset) const;

  struct Stretch {
    std::uint64_t end = 0;
    bool zeros = true;
  };

  // From a block's offset to the next header, or to the end. `reach` hears of the progress.
  Stretch skip_to_header(std::uint64_t from, const std::function<void(std::uint64_t)>& reach) const;
};

}  // namespace paceline
