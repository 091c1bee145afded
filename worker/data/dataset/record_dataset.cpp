#include "worker/data/dataset/record_dataset.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "worker/data/dataset/class_names.h"
#include "worker/data/dataset/index_cache.h"
#include "worker/data/dataset/path_patterns.h"
#include "worker/data/dataset/record_indexing.h"
#include "worker/data/formats/recordio.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// Beyond this many files, each is opened for one read, which spares the process's descriptors.
constexpr std::size_t kMostOpenFiles = 128;

// The number of the record at `offset` within its file, the damaged ones counted.
std::uint64_t record_number(const SampleIndex& index, std::size_t segment, std::uint64_t offset) {
  const std::uint64_t begin = segment == 0 ? 0 : index.segments[segment - 1].end;
  const std::span offsets =
      std::span(index.offsets).subspan(begin, index.segments[segment].end - begin);
  const std::vector<Gap>& gaps = index.segments[segment].gaps;
  return (std::ranges::lower_bound(offsets, offset) - offsets.begin()) +
         (std::ranges::lower_bound(gaps, offset, {}, &Gap::offset) - gaps.begin());
}

std::uint64_t longest_record(const SampleIndex& index) {
  std::uint64_t longest = 0;
  std::uint64_t sample = 0;
  for (const SampleIndex::Segment& segment : index.segments) {
    auto gap = segment.gaps.begin();
    for (; sample < segment.end; ++sample) {
      const std::uint64_t offset = index.offsets[sample];
      while (gap != segment.gaps.end() && gap->offset < offset) ++gap;
      std::uint64_t end = sample + 1 < segment.end ? index.offsets[sample + 1] : segment.stamp.size;
      if (gap != segment.gaps.end()) end = std::min(end, gap->offset);
      longest = std::max(longest, end - offset);
    }
  }
  return longest;
}

std::vector<DamagedSample> list_damage(const SampleIndex& index, const DataFiles& files) {
  std::vector<DamagedSample> list;
  std::optional<std::uint64_t> longest;
  for (std::size_t segment = 0; segment < index.segments.size(); ++segment) {
    for (const Gap& gap : index.segments[segment].gaps) {
      DamagedSample& damage = list.emplace_back();
      damage.location = describe_record(files.paths[segment],
                                        record_number(index, segment, gap.offset), gap.offset);
      damage.reason = gap.reason;
      // How many records a stretch held is unknown, but hardly fewer than this.
      if (!longest) longest = longest_record(index);
      if (*longest > 0 && gap.bytes / *longest > 1) {
        damage.samples = gap.bytes / *longest;
        damage.reason +=
            fmt::format(" ({} bytes are lost, or about {} records)", gap.bytes, damage.samples);
      }
    }
  }
  return list;
}

// An .idx file that was cut short between two lines looks whole.
void warn_of_short_listings(const SampleIndex& index, const DataSource& source, DataFiles& files) {
  std::vector<std::uint8_t> unused;
  std::uint64_t begin = 0;
  for (const SampleIndex::Segment& segment : index.segments) {
    if (std::exchange(begin, segment.end) == segment.end || !segment.gaps.empty()) continue;
    const InputFile file(files.paths[segment.root]);
    const std::uint64_t end =
        read_record(file, index.offsets[segment.end - 1], 0, unused).next_offset;
    if (end >= file.size()) continue;
    files.warnings.push_back(fmt::format("{} lists nothing of {} from byte {} on.",
                                         source.index_path, file.path().native(), end));
  }
}

class RecordDataset final : public Dataset {
 public:
  RecordDataset(DataFiles files, SampleIndex index, DatasetInfo info)
      : Dataset(std::move(index.labels), std::move(info)),
        files_(std::move(files)),
        index_(std::move(index)) {
    if (files_.paths.size() > kMostOpenFiles) return;
    for (const fs::path& path : files_.paths) open_.emplace_back(path);
  }

  std::string describe_sample(std::uint64_t sample) const override {
    const std::size_t segment = index_.segment_of(sample);
    const std::uint64_t offset = index_.offsets[sample];
    return describe_record(files_.paths[segment], record_number(index_, segment, offset), offset);
  }

  std::span<const std::uint8_t> read(std::uint64_t sample,
                                     std::vector<std::uint8_t>& buffer) const override {
    const std::size_t segment = index_.segment_of(sample);
    const std::uint64_t offset = index_.offsets[sample];
    if (!open_.empty()) return files_.format->read(open_[segment], offset, buffer);
    return files_.format->read(InputFile(files_.paths[segment]), offset, buffer);
  }

 private:
  DataFiles files_;
  SampleIndex index_;
  std::vector<InputFile> open_;
};

}  // namespace

std::unique_ptr<Dataset> open_record_dataset(DataFiles files, const DataSource& source) {
  const std::vector<fs::path> listings =
      source.index_path.empty() ? std::vector<fs::path>() : expand_paths(source.index_path);
  SampleIndex index =
      cached_index(files, listings, source, [&] { return index_records(files, listings, source); });

  DatasetInfo info = files.info();
  info.damaged = list_damage(index, files);
  if (index.offsets.empty()) {
    if (info.damaged.empty()) fail("{} is empty", source.path);
    fail("{} has {}, and no image among them.\nCannot use {}: {}", source.path,
         format_count(info.damaged.size(), "record"), info.damaged.front().location,
         info.damaged.front().reason);
  }
  for (const SampleIndex::Segment& segment : index.segments) {
    if (segment.stamp.size == 0) {
      files.warnings.push_back(fmt::format("{} is empty.", files.paths[segment.root].native()));
    }
  }
  if (!listings.empty()) warn_of_short_listings(index, source, files);
  info.class_names = class_names_of_records(files.paths, std::ranges::max(index.labels));
  info.warnings = std::move(files.warnings);
  return std::make_unique<RecordDataset>(std::move(files), std::move(index), std::move(info));
}

}  // namespace paceline
