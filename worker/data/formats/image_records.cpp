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

// How far a search for a marker goes before it looks whether it was cancelled.
constexpr std::uint64_t kSearchBytes = 16 << 20;

// A view of a payload, or of its start.
class ImageHeader {
 public:
  // Throws DamagedData.
  ImageHeader(std::span<const std::uint8_t> start, std::uint64_t payload_bytes)
      : start_(start), payload_bytes_(payload_bytes) {
    if (start.size() >= sizeof(stored_)) std::memcpy(&stored_, start.data(), sizeof(stored_));
    if (image_offset() > payload_bytes) {
      fail<DamagedData>("its {} bytes do not start with the header of an image record",
                        payload_bytes);
    }
  }

  // How much of the start is needed for the labels up to that one, and for a range.
  static std::size_t bytes_for(int label_index) {
    return sizeof(StoredHeader) + sizeof(float) * std::max(label_index + 1, 2);
  }

  std::uint64_t id() const { return stored_.id; }
  std::uint64_t image_offset() const {
    return sizeof(stored_) + sizeof(float) * stored_.label_count;
  }
  std::uint64_t labels() const { return std::max(stored_.label_count, 1U); }

  float label(int index) const {
    float value = stored_.label;
    if (stored_.label_count > 0) {
      std::memcpy(&value, &start_[sizeof(stored_) + sizeof(value) * index], sizeof(value));
    }
    return value;
  }

  // InsightFace's record 0 has the keys of the index records, and each of those one person's keys.
  bool is_key_range() const {
    return labels() == 2 && image_offset() == payload_bytes_ && label(0) >= 0 &&
           label(0) <= label(1);
  }

 private:
  std::span<const std::uint8_t> start_;
  std::uint64_t payload_bytes_;
  StoredHeader stored_{};
};

// A record's framing and first bytes, or what is wrong with them.
struct RecordStart {
  std::size_t wanted = ImageHeader::bytes_for(0);
  RecordExtent extent;
  std::vector<std::uint8_t> start;
  std::string fault;
  bool cut = false;

  void read(const InputFile& file, std::uint64_t offset) {
    try {
      fault.clear();
      cut = false;
      extent = read_record(file, offset, wanted, start);
    } catch (const DamagedData& damage) {
      fault = damage.what();
      cut = dynamic_cast<const CutShort*>(&damage) != nullptr;
    }
  }

  // The framing must be sound. Throws DamagedData.
  ImageHeader header() const { return {start, extent.payload_bytes}; }

  bool holds_image() const {
    try {
      return !header().is_key_range();
    } catch (const DamagedData&) {
      return false;
    }
  }
};

// Gathers records of sound framing. What several labels mean shows only at the end of a file.
class RecordGatherer {
 public:
  explicit RecordGatherer(const ScanOptions& options) : options_(options) {}

  RecordStart blank_record() const {
    return {.wanted = ImageHeader::bytes_for(options_.label_index.value_or(0))};
  }

  void add(const RecordStart& record, std::uint64_t offset) {
    try {
      add(record.header(), offset);
    } catch (const DamagedData& damage) {
      add_gap({offset, record.extent.next_offset - offset, damage.what()});
    }
  }

  void add_gap(Gap gap) { scan_.add_gap(options_.name, std::move(gap)); }

  FileScan finish() {
    if (unclear_.empty() || ranges_ > 1 || has_record_zero_) return std::move(scan_);
    if (!scan_.gaps.empty() && scan_.gaps.back().cut) {
      fail("cannot use {} from byte {} on: {}.\nCopy it again.", options_.name,
           scan_.gaps.back().offset, scan_.gaps.back().reason);
    }
    refuse_labels(unclear_, unclear_labels_, {});
  }

 private:
  void add(const ImageHeader& header, std::uint64_t offset) {
    if (header.is_key_range()) {
      ++ranges_;
      has_record_zero_ = has_record_zero_ || header.id() == 0;
      return;
    }
    if (!tells_class(header.labels(), options_.label_index)) {
      if (options_.label_index || !is_class(header.label(0))) {
        refuse_labels(scan_.describe_next(options_.name, offset), header.labels(),
                      options_.label_index);
      }
      if (unclear_.empty()) {
        unclear_ = scan_.describe_next(options_.name, offset);
        unclear_labels_ = header.labels();
      }
    }
    scan_.add_record(options_.name, offset, header.label(options_.label_index.value_or(0)));
  }

  const ScanOptions& options_;
  FileScan scan_;
  std::uint64_t ranges_ = 0;
  bool has_record_zero_ = false;
  std::string unclear_;  // the first record with several labels, of which none was chosen
  std::uint64_t unclear_labels_ = 0;
};

std::string overlap(std::uint64_t next) {
  return fmt::format("its stated length reaches into the record at byte {}", next);
}

std::uint64_t next_marker(const InputFile& file, std::uint64_t from, std::uint64_t end,
                          ScanMeter& meter) {
  for (; from < end; from += kSearchBytes) {
    meter.reach(from);
    const std::uint64_t to = std::min(from + kSearchBytes, end);
    if (const std::uint64_t found = find_record(file, from, to); found < to) return found;
  }
  return end;
}

// Of the records from `from` on that start before `to`, as far as they follow each other.
std::uint64_t count_images(const InputFile& file, std::uint64_t from, std::uint64_t to,
                           ScanMeter& meter) {
  std::uint64_t count = 0;
  for (RecordStart record; from < to; from = record.extent.next_offset) {
    meter.reach(from);
    record.read(file, from);
    if (!record.fault.empty()) break;
    count += record.holds_image() ? 1 : 0;
  }
  return count;
}

}  // namespace

FileScan scan_image_records(const InputFile& file, const ScanOptions& options, ScanMeter& meter) {
  RecordGatherer gatherer(options);
  RecordStart here = gatherer.blank_record();
  RecordStart next = here;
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
        gatherer.add(here, offset);
        std::swap(here, next);
        offset = end;
        continue;
      }
      here.fault = overlap(inside);
    }
    const std::uint64_t resume = next_marker(file, offset + 4, file.size(), meter);
    gatherer.add_gap({offset, resume - offset, here.fault, 0, here.cut && resume == file.size()});
    offset = resume;
    here.read(file, offset);
  }
  return gatherer.finish();
}

ListedScan scan_listed_records(const InputFile& file, std::span<const std::uint64_t> offsets,
                               const std::string& index_path, const ScanOptions& options,
                               ScanMeter& meter) {
  RecordGatherer gatherer(options);
  RecordStart record = gatherer.blank_record();
  std::uint64_t unlisted = 0;
  std::uint64_t reached = 0;  // up to where all is accounted for
  for (std::size_t i = 0; i < offsets.size(); ++i) {
    const std::uint64_t offset = offsets[i];
    const std::uint64_t next = i + 1 < offsets.size() ? offsets[i + 1] : file.size();
    unlisted += count_images(file, reached, offset, meter);
    meter.reach(offset);
    record.read(file, offset);
    // If the next entry lies inside this record, either it or this length is wrong.
    if (const std::uint64_t end = record.extent.next_offset; record.fault.empty() && next < end) {
      const std::uint64_t inside = find_record(file, offset + 4, end);
      if (inside < end) record.fault = overlap(inside);
    }
    if (record.fault.empty()) {
      gatherer.add(record, offset);
      reached = record.extent.next_offset;
      continue;
    }
    const bool cut = record.cut && next >= file.size();
    gatherer.add_gap({offset, 0, fmt::format("{} lists it, but {}", index_path, record.fault),
                      cut ? offsets.size() - i : 1, cut});
    reached = cut ? file.size() : next_marker(file, offset + 4, std::min(next, file.size()), meter);
    if (cut) break;
  }
  const std::uint64_t at_end = count_images(file, reached, file.size(), meter);
  return {gatherer.finish(), unlisted + at_end, at_end};
}

std::span<const std::uint8_t> read_image_record(const InputFile& file, std::uint64_t offset,
                                                std::vector<std::uint8_t>& buffer) {
  read_record(file, offset, kRecordLimit, buffer);
  return std::span(buffer).subspan(ImageHeader(buffer, buffer.size()).image_offset());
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
