#include "worker/data/formats/tfrecord.h"

#include <array>
#include <cstring>

#include "common/base/error.h"
#include "common/files/crc32c.h"
#include "worker/data/formats/recordio.h"
#include "worker/data/formats/tf_example.h"
#include "worker/data/image/damaged_sample.h"

namespace paceline {
namespace {

constexpr std::size_t kLengthBytes = 8;
constexpr std::size_t kChecksumBytes = 4;
constexpr std::size_t kHeaderBytes = kLengthBytes + kChecksumBytes;

// Whether the last four bytes are the masked checksum of the others.
bool checksum_holds(std::span<const std::uint8_t> bytes) {
  std::uint32_t stored = 0;
  std::memcpy(&stored, bytes.last(kChecksumBytes).data(), kChecksumBytes);
  return masked_crc32c(std::as_bytes(bytes.first(bytes.size() - kChecksumBytes))) == stored;
}

// Small reads at nearby offsets, for the price of one.
class Window {
 public:
  explicit Window(const InputFile& file) : file_(file) {}

  // Fewer than `count` at the end of the file.
  std::span<const std::uint8_t> at(std::uint64_t offset, std::size_t count) {
    if (offset < start_ || offset + count > start_ + have_) {
      start_ = offset;
      have_ = file_.read_some(offset, std::as_writable_bytes(std::span(bytes_)));
    }
    const std::span rest = std::span(bytes_).first(have_).subspan(offset - start_);
    return rest.first(std::min(count, rest.size()));
  }

 private:
  const InputFile& file_;
  std::array<std::uint8_t, 2048> bytes_{};
  std::uint64_t start_ = 0;
  std::size_t have_ = 0;
};

// `header` is what the file has of the 12 bytes at `offset`.
std::uint64_t checked_length(const InputFile& file, std::uint64_t offset,
                             std::span<const std::uint8_t> header) {
  if (header.size() < kHeaderBytes || offset + kHeaderBytes > file.size()) {
    fail<CutShort>("the file is cut short");
  }
  if (!starts_like_tfrecord(header)) fail<DamagedData>("its length does not match its checksum");
  std::uint64_t length = 0;
  std::memcpy(&length, header.data(), kLengthBytes);
  if (length >= kRecordLimit) fail<DamagedData>("it is beyond the limit of 512 MiB for a record");
  if (const std::uint64_t rest = file.size() - offset - kHeaderBytes;
      length + kChecksumBytes > rest) {
    fail<CutShort>("the file is cut short: {} bytes are stated, and {} follow",
                   length + kChecksumBytes, rest);
  }
  return length;
}

std::uint64_t next_header(const InputFile& file, std::uint64_t from, ScanMeter& meter) {
  constexpr std::size_t kStep = 16 << 10;
  std::array<std::uint8_t, kStep + kHeaderBytes - 1> block{};
  for (; from < file.size(); from += kStep) {
    meter.reach(from);
    const std::size_t have = file.read_some(from, std::as_writable_bytes(std::span(block)));
    for (std::size_t at = 0; at + kHeaderBytes <= have; ++at) {
      // Lost stretches are mostly zeros, and an empty record is no image.
      const std::span header = std::span(block).subspan(at, kHeaderBytes);
      if ((header[0] | header[1] | header[2] | header[3]) != 0 && starts_like_tfrecord(header)) {
        return from + at;
      }
    }
  }
  return file.size();
}

}  // namespace

bool starts_like_tfrecord(std::span<const std::uint8_t> start) {
  // No length reaches 2^32, which makes a chance match in a search as good as impossible.
  return start.size() >= kHeaderBytes && (start[4] | start[5] | start[6] | start[7]) == 0 &&
         checksum_holds(start.first(kHeaderBytes));
}

FileScan scan_tfrecords(const InputFile& file, const ScanOptions& options, ScanMeter& meter) {
  const std::string& path = options.name;
  FileScan scan;
  Window window(file);
  std::vector<std::uint8_t> buffer;
  std::int64_t highest = -1;
  for (std::uint64_t offset = 0, next = 0; offset < file.size(); offset = next) {
    meter.reach(offset);
    const auto byte_at = [&](std::uint64_t at) {
      const auto byte = window.at(offset + kHeaderBytes + at, 1);
      if (byte.empty()) fail("{} shrank while it was read", path);
      return byte.front();
    };
    try {
      const std::uint64_t length = checked_length(file, offset, window.at(offset, kHeaderBytes));
      next = offset + kHeaderBytes + length + kChecksumBytes;
      const ExampleFields fields = parse_example(length, byte_at, options.label_index.value_or(0));
      // Damage must not set the number of classes, as the highest label does, or stop the job.
      const bool clear = tells_class(fields.labels, options.label_index);
      if (fields.label > highest || fields.label < 0 || !clear) {
        read_tfrecord_image(file, offset, buffer);
      }
      if (!clear)
        refuse_labels(scan.describe_next(path, offset), fields.labels, options.label_index);
      highest = std::max(highest, fields.label);
      scan.add_record(path, offset, static_cast<double>(fields.label));
    } catch (const CutShort& cut) {
      next = file.size();
      scan.add_gap(path, {offset, next - offset, cut.what(), 0, true});
    } catch (const DamagedData& damage) {
      const bool framed = next > offset;
      if (!framed) next = next_header(file, offset + 1, meter);
      scan.add_gap(path, {offset, next - offset, damage.what(), framed ? 1U : 0U});
    }
  }
  return scan;
}

std::span<const std::uint8_t> read_tfrecord_image(const InputFile& file, std::uint64_t offset,
                                                  std::vector<std::uint8_t>& buffer) {
  std::array<std::uint8_t, kHeaderBytes> header{};
  const std::size_t have = file.read_some(offset, std::as_writable_bytes(std::span(header)));
  const std::uint64_t length = checked_length(file, offset, std::span(header).first(have));
  buffer.resize(length + kChecksumBytes);
  file.read(offset + kHeaderBytes, std::as_writable_bytes(std::span(buffer)));
  if (!checksum_holds(buffer)) fail<DamagedData>("its data does not match its checksum");
  const ExampleFields fields = parse_example(length, [&](std::uint64_t at) { return buffer[at]; });
  return std::span(buffer).subspan(fields.image_offset, fields.image_bytes);
}

}  // namespace paceline
