#include "worker/data/dataset/records/record_dataset.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/base/random.h"
#include "common/base/units.h"
#include "worker/data/dataset/class_names.h"
#include "worker/data/dataset/index_cache.h"
#include "worker/data/dataset/path_patterns.h"
#include "worker/data/dataset/records/record_indexing.h"
#include "worker/data/dataset/records/unpacked_files.h"
#include "worker/data/formats/shard_names.h"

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

// A copy that broke off is no accident of a few images, however few a small data set loses by it.
void check_cut(const fs::path& path, const Gap& cut, const DataFiles& files,
               const DataSource& source) {
  if (cut.records > 0 && source.skip_cut_files) return;
  std::string way_on;
  if (cut.records > 0) {
    way_on = fmt::format(" To go on without {}, give a --max-bad-samples that allows it.",
                         format_count(cut.records, "record"));
  } else if (cut.offset > 0) {
    way_on = " Nothing tells how many records are lost.";
    if (files.format->name_of == nullptr && path == without_compression(path)) {
      way_on += fmt::format(" `head -c {}` of it gives the whole ones.", cut.offset);
    }
  }
  fail("cannot use {}{}: {}.\nCopy it again.{}", path.native(),
       cut.offset > 0 ? fmt::format(" from byte {} on", cut.offset) : "", cut.reason, way_on);
}

std::vector<DamagedSample> list_damage(const SampleIndex& index, const DataFiles& files,
                                       const DataSource& source) {
  std::vector<DamagedSample> list;
  for (std::size_t segment = 0; segment < index.segments.size(); ++segment) {
    const fs::path& path = files.paths[segment];
    for (const Gap& gap : index.segments[segment].gaps) {
      if (gap.cut) check_cut(path, gap, files, source);
      list.push_back({describe_record(path, record_number(index, segment, gap.offset), gap.offset),
                      gap.reason, gap.records});
    }
  }
  return list;
}

class RecordDataset final : public Dataset {
 public:
  RecordDataset(DataFiles files, UnpackedFiles content, SampleIndex index, DatasetInfo info)
      : Dataset(std::move(index.labels), std::move(info)),
        files_(std::move(files)),
        content_(std::move(content)),
        index_(std::move(index)) {
    if (files_.paths.size() > kMostOpenFiles) return;
    for (const fs::path& path : content_.paths()) open_.emplace_back(path);
  }

  // The offsets tell the length of every record.
  std::uint64_t listing_hash() const override {
    std::uint64_t hash = 0;
    for (const std::uint64_t offset : index_.offsets) hash = derive_seed(hash, offset);
    return hash;
  }

  std::string describe_sample(std::uint64_t sample) const override {
    const std::size_t segment = index_.segment_of(sample);
    const std::uint64_t offset = index_.offsets[sample];
    std::string place =
        describe_record(files_.paths[segment], record_number(index_, segment, offset), offset);
    if (files_.format->name_of == nullptr) return place;
    try {
      return files_.format->name_of(InputFile(content_.paths()[segment]), offset) + ", " + place;
    } catch (const Error&) {
      return place;  // what cannot be read must still be named
    }
  }

  std::span<const std::uint8_t> read(std::uint64_t sample,
                                     std::vector<std::uint8_t>& buffer) const override {
    const std::size_t segment = index_.segment_of(sample);
    const std::uint64_t offset = index_.offsets[sample];
    if (!open_.empty()) return files_.format->read(open_[segment], offset, buffer);
    return files_.format->read(InputFile(content_.paths()[segment]), offset, buffer);
  }

 private:
  DataFiles files_;
  UnpackedFiles content_;
  SampleIndex index_;
  std::vector<InputFile> open_;
};

}  // namespace

std::unique_ptr<Dataset> open_record_dataset(DataFiles files, const DataSource& source) {
  const std::vector<fs::path> listings =
      source.index_path.empty() ? std::vector<fs::path>() : expand_paths(source.index_path);
  std::vector<fs::path> inputs = listings;
  if (listings.empty() && files.format->takes_idx) {
    std::ranges::transform(files.paths, std::back_inserter(inputs), own_listing);
  }
  UnpackedFiles content(files.paths, source);
  SampleIndex index = cached_index(files, inputs, source, [&] {
    return index_records(files, content.paths(), listings, source);
  });

  DatasetInfo info = files.info();
  info.unused.add(index.unused);
  info.damaged = list_damage(index, files, source);
  if (index.offsets.empty()) {
    if (info.damaged.empty()) fail("{} is empty", source.path);
    fail("{} has {}, and no image among them.\nCannot use {}: {}", source.path,
         format_count(info.damaged.size(), "record"), info.damaged.front().location,
         info.damaged.front().reason);
  }
  if (index.unlisted > 0) {
    // Two lists may divide one file between training and validation.
    info.sources = listings;
    info.warnings.push_back(
        fmt::format("{} chooses {} of {}, and leaves out {}.", source.index_path,
                    format_count(index.offsets.size(), "record"), source.path, index.unlisted));
  }
  std::vector<fs::path> plain_names;
  std::ranges::transform(files.paths, std::back_inserter(plain_names), without_compression);
  info.class_names = class_names_of_records(plain_names, std::ranges::max(index.labels));
  return std::make_unique<RecordDataset>(std::move(files), std::move(content), std::move(index),
                                         std::move(info));
}

}  // namespace paceline
