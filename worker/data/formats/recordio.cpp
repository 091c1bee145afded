#include "worker/data/formats/recordio.h"

#include <algorithm>
#include <array>
#include <bit>
#include <charconv>
#include <cstring>
#include <string>

#include "common/base/error.h"
#include "worker/data/formats/file_scan.h"
#include "worker/data/formats/text_file.h"
#include "worker/data/image/damaged_sample.h"

namespace paceline {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr std::array<std::uint8_t, 4> kMagic = {0x0A, 0x23, 0xD7, 0xCE};
constexpr std::size_t kPartHeaderBytes = 8;
constexpr std::uint32_t kWhole = 0;
constexpr std::uint32_t kFirst = 1;
constexpr std::uint32_t kMiddle = 2;
constexpr std::uint32_t kLast = 3;

void append_part(std::uint32_t kind, std::span<const std::uint8_t> data,
                 std::vector<std::uint8_t>& file) {
  const auto word = std::bit_cast<std::array<std::uint8_t, 4>>(
      kind * kRecordLimit + static_cast<std::uint32_t>(data.size()));
  file.insert(file.end(), kMagic.begin(), kMagic.end());
  file.insert(file.end(), word.begin(), word.end());
  file.insert(file.end(), data.begin(), data.end());
  file.resize(file.size() + (4 - data.size() % 4) % 4);
}

}  // namespace

bool starts_like_recordio(std::span<const std::uint8_t> start) {
  return start.size() >= kMagic.size() && std::equal(kMagic.begin(), kMagic.end(), start.begin());
}

RecordExtent read_record(const InputFile& file, std::uint64_t offset, std::uint64_t wanted,
                         std::vector<std::uint8_t>& payload) {
  payload.clear();
  std::uint64_t total = 0;
  for (int part = 0; part < kMostRecordParts; ++part) {
    const bool first = part == 0;
    // One read gets a part's header and, for a scan of labels, all that is wanted of its data.
    std::array<std::uint8_t, 64> head{};
    const std::size_t have = file.read_some(offset, std::as_writable_bytes(std::span(head)));
    if (have < kPartHeaderBytes) fail<CutShort>("the file is cut short");
    if (!starts_like_recordio(head))
      fail<DamagedData>("there is no record marker at byte {}", offset);
    std::uint32_t word = 0;
    std::memcpy(&word, &head[kMagic.size()], sizeof(word));
    const std::uint32_t kind = word / kRecordLimit;
    const std::uint64_t length = word % kRecordLimit;
    if (first ? kind > kFirst : kind != kMiddle && kind != kLast) {
      fail<DamagedData>("the part at byte {} is out of sequence", offset);
    }
    offset += kPartHeaderBytes;
    const std::uint64_t padded = (length + 3) / 4 * 4;
    if (offset + padded > file.size()) {
      fail<CutShort>("the file is cut short: {} bytes are stated, and {} follow", padded,
                     file.size() - std::min(offset, file.size()));
    }
    if (!first) {
      payload.insert(payload.end(), kMagic.begin(), kMagic.end());
      total += kMagic.size();
    }
    total += length;
    if (total >= kRecordLimit)
      fail<DamagedData>("its parts are beyond the limit of 512 MiB for a record");

    const std::size_t kept = std::min<std::uint64_t>(payload.size(), wanted);
    payload.resize(std::min(total, wanted));
    const std::span rest = std::span(payload).subspan(kept);
    if (rest.size() <= have - kPartHeaderBytes) {
      std::copy_n(&head[kPartHeaderBytes], rest.size(), rest.begin());
    } else {
      file.read(offset, std::as_writable_bytes(rest));
    }
    offset += padded;
    if (kind == kWhole || kind == kLast) return {total, offset};
  }
  fail<DamagedData>("it is beyond the limit of {} parts for a record", kMostRecordParts);
}

std::uint64_t find_record(const InputFile& file, std::uint64_t from, std::uint64_t to) {
  constexpr std::size_t kLookAheadBytes = 16 << 10;
  std::array<std::uint8_t, kLookAheadBytes + 4> block;
  for (std::uint64_t start = (from + 3) / 4 * 4; start < to; start += kLookAheadBytes) {
    const std::size_t have = file.read_some(start, std::as_writable_bytes(std::span(block)));
    for (std::size_t at = 0; at + kPartHeaderBytes <= have && start + at < to; at += 4) {
      // The kind is the top three bits of the second word.
      if (starts_like_recordio(std::span(block).subspan(at)) && block[at + 7] >> 5 <= kFirst) {
        return start + at;
      }
    }
  }
  return to;
}

void append_record(std::span<const std::uint8_t> payload, std::vector<std::uint8_t>& file) {
  invariant(payload.size() < kRecordLimit, "a record is too long for its format");
  std::size_t begin = 0;
  for (std::size_t at = 0; at < payload.size(); at += 4) {
    if (!starts_like_recordio(payload.subspan(at))) continue;
    append_part(begin == 0 ? kFirst : kMiddle, payload.subspan(begin, at - begin), file);
    begin = at + kMagic.size();
  }
  append_part(begin == 0 ? kWhole : kLast, payload.subspan(begin), file);
}

std::vector<std::uint64_t> read_record_index(const InputFile& file) {
  const std::string& path = file.path().native();
  std::array<std::uint8_t, 4> start{};
  file.read_some(0, std::as_writable_bytes(std::span(start)));
  if (starts_like_recordio(start)) fail("{} holds records; it is not an index", path);

  TextFile text(file);
  std::vector<std::uint64_t> offsets;
  while (std::optional<std::string_view> line = text.next_line()) {
    take_word(*line);
    const std::string_view word = take_word(*line);
    std::int64_t offset = 0;
    const auto [end, status] = std::from_chars(word.data(), word.data() + word.size(), offset);
    if (status != std::errc() || end != word.data() + word.size() || offset < 0 || !line->empty()) {
      fail("{} is not a key, a tab and a byte offset.\nThe index may be left out.",
           text.location());
    }
    offsets.push_back(offset);
  }
  if (offsets.empty()) fail("{} lists no records", path);
  std::ranges::sort(offsets);
  if (const auto twice = std::ranges::adjacent_find(offsets); twice != offsets.end()) {
    fail("{} lists offset {} twice.\nThe index may be left out.", path, *twice);
  }
  return offsets;
}

}  // namespace paceline
