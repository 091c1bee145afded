#pragma once

// The framing of dmlc's RecordIO. A record is one or more parts, each a magic word, a word of kind
// and length, and data padded to 4 bytes. Writers cut a payload wherever it holds the magic word.

#include <cstdint>
#include <span>
#include <vector>

#include "common/files/input_file.h"

namespace paceline {

// The format's limit: payloads are shorter than this.
inline constexpr std::uint32_t kRecordLimit = 1U << 29;

// Chance gives a record a few parts at most. One with more than this counts as damaged.
inline constexpr int kMostRecordParts = 256;

bool starts_like_recordio(std::span<const std::uint8_t> start);

struct RecordExtent {
  std::uint64_t payload_bytes = 0;
  std::uint64_t next_offset = 0;
};

// Checks the framing of the record at `offset`, and sets `payload` to its first `wanted` bytes, or
// to all if it has fewer. DamagedData says what is wrong, and leaves naming the record to the
// caller.
RecordExtent read_record(const InputFile& file, std::uint64_t offset, std::uint64_t wanted,
                         std::vector<std::uint8_t>& payload);

// The first offset in [`from`, `to`) at which a record seems to start, or else `to`.
std::uint64_t find_record(const InputFile& file, std::uint64_t from, std::uint64_t to);

// Frames `payload`, which is shorter than kRecordLimit, at the end of `file`.
void append_record(std::span<const std::uint8_t> payload, std::vector<std::uint8_t>& file);

// The offsets in an .idx file, whose lines are a key and an offset, in ascending order and never
// none. Throws Error, with the line.
std::vector<std::uint64_t> read_record_index(const InputFile& file);

}  // namespace paceline
