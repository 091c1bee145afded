#include "worker/data/formats/image_records.h"

#include <algorithm>
#include <cstring>

#include "common/base/error.h"
#include "worker/data/formats/recordio.h"
#include "worker/data/image/damaged_sample.h"

namespace paceline {
namespace {

// MXNet's IRHeader. The labels that it counts come next, then the image file.
struct StoredHeader {
  std::uint32_t label_count;  // 0: the label is in this header
  float label;
  std::uint64_t id;
  std::uint64_t second_id;
};

constexpr std::size_t kBytesWithLabel = sizeof(StoredHeader) + sizeof(float);
// How far a search for a marker goes before it looks whether it was cancelled.
constexpr std::uint64_t kSearchBytes = 16 << 20;

struct ImageHeader {
  float label = 0;
  std::size_t image_offset = 0;
};

// `start` is the payload, or at least its first kBytesWithLabel bytes.
ImageHeader parse_header(std::span<const std::uint8_t> start, std::uint64_t payload_bytes) {
  StoredHeader stored{};
  if (start.size() >= sizeof(stored)) std::memcpy(&stored, start.data(), sizeof(stored));
  ImageHeader header{stored.label, sizeof(stored) + sizeof(float) * stored.label_count};
  if (header.image_offset > payload_bytes) {
    fail<DamagedData>("its {} bytes do not start with the header of an image record",
                      payload_bytes);
  }
  if (stored.label_count > 0) std::memcpy(&header.label, &start[sizeof(stored)], sizeof(float));
  return header;
}

// A record's framing and first bytes, or what is wrong with them.
struct RecordStart {
  RecordExtent extent;
  std::vector<std::uint8_t> start;
  std::string fault;

  void read(const InputFile& file, std::uint64_t offset) {
    try {
      fault.clear();
      extent = read_record(file, offset, kBytesWithLabel, start);
    } catch (const DamagedData& damage) {
      fault = damage.what();
    }
  }

  // Its framing is sound.
  void add_to(FileScan& scan, const InputFile& file, std::uint64_t offset) const {
    try {
      scan.add_record(file.path().native(), offset,
                      parse_header(start, extent.payload_bytes).label);
    } catch (const DamagedData& damage) {
      scan.add_gap(file.path().native(), {offset, 0, damage.what()});
    }
  }
};

std::string overlap(std::uint64_t next) {
  return fmt::format("its stated length reaches into the record at byte {}", next);
}

std::uint64_t next_marker(const InputFile& file, std::uint64_t from, ScanMeter& meter) {
  for (; from < file.size(); from += kSearchBytes) {
    meter.reach(from);
    const std::uint64_t to = std::min(from + kSearchBytes, file.size());
    if (const std::uint64_t found = find_record(file, from, to); found < to) return found;
  }
  return file.size();
}

}  // namespace

FileScan scan_image_records(const InputFile& file, ScanMeter& meter) {
  FileScan scan;
  RecordStart here;
  RecordStart next;
  here.read(file, 0);
  for (std::uint64_t offset = 0; offset < file.size();) {
    meter.reach(offset);
    if (here.fault.empty()) {
      // There is no checksum. A length is believed if a record follows, or none lies within it.
      const std::uint64_t end = here.extent.next_offset;
      if (end < file.size()) next.read(file, end);
      const bool followed = end >= file.size() || next.fault.empty();
      const std::uint64_t inside = followed ? end : find_record(file, offset + 4, end);
      if (inside == end) {
        here.add_to(scan, file, offset);
        std::swap(here, next);
        offset = end;
        continue;
      }
      here.fault = overlap(inside);
    }
    const std::uint64_t resume = next_marker(file, offset + 4, meter);
    scan.add_gap(file.path(), {offset, resume - offset, here.fault});
    offset = resume;
    here.read(file, offset);
  }
  return scan;
}

FileScan scan_image_records(const InputFile& file, std::span<const std::uint64_t> offsets,
                            const std::string& index_path, ScanMeter& meter) {
  FileScan scan;
  RecordStart record;
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    meter.reach(offsets[i]);
    record.read(file, offsets[i]);
    // If the next entry lies inside this record, either it or this length is wrong.
    if (const std::uint64_t end = record.extent.next_offset;
        record.fault.empty() && i + 1 < offsets.size() && offsets[i + 1] < end) {
      const std::uint64_t inside = find_record(file, offsets[i] + 4, end);
      if (inside < end) record.fault = overlap(inside);
    }
    if (record.fault.empty()) {
      record.add_to(scan, file, offsets[i]);
    } else {
      scan.add_gap(file.path(),
                   {offsets[i], 0, fmt::format("{} lists it, but {}", index_path, record.fault)});
    }
  }
  return scan;
}

std::span<const std::uint8_t> read_image_record(const InputFile& file, std::uint64_t offset,
                                                std::vector<std::uint8_t>& buffer) {
  read_record(file, offset, kRecordLimit, buffer);
  return std::span(buffer).subspan(parse_header(buffer, buffer.size()).image_offset);
}

std::vector<std::uint8_t> make_image_record(std::uint64_t id, std::span<const float> labels,
                                            std::span<const std::uint8_t> image) {
  const std::span listed = labels.first(labels.size() > 1 ? labels.size() : 0);
  const StoredHeader header{static_cast<std::uint32_t>(listed.size()), labels.front(), id, 0};
  const std::size_t bytes = sizeof(header) + listed.size_bytes() + image.size();
  if (bytes >= kRecordLimit) fail<DamagedData>("it is beyond the limit of 512 MiB for a record");
  std::vector<std::uint8_t> payload(bytes);
  std::memcpy(payload.data(), &header, sizeof(header));
  std::memcpy(payload.data() + sizeof(header), labels.data(), listed.size_bytes());
  std::ranges::copy(image, payload.end() - std::ssize(image));
  std::vector<std::uint8_t> record;
  append_record(payload, record);
  return record;
}

}  // namespace paceline
