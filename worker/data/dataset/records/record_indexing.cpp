#include "worker/data/dataset/records/record_indexing.h"

#include <algorithm>
#include <cmath>
#include <string>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"
#include "worker/data/dataset/records/file_tasks.h"
#include "worker/data/formats/image_records.h"
#include "worker/data/formats/recordio.h"
#include "worker/data/formats/shard_names.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// Counts what the gaps held by the .idx beside the file, if that is the index of these records. It
// also shows a cut between two records.
void count_by_own_listing(const fs::path& listing, std::uint64_t size, FileScan& scan) {
  std::vector<std::uint64_t> listed;
  try {
    listed = read_record_index(InputFile(listing));
  } catch (const Error&) {
    return;  // there need be none
  }
  if (scan.offsets.empty() || !std::ranges::includes(listed, scan.offsets)) return;
  if (listed.back() >= size) {
    const bool ends_in_gap = !scan.gaps.empty() && scan.gaps.back().records == 0 &&
                             scan.gaps.back().offset + scan.gaps.back().bytes == size;
    if (!ends_in_gap) scan.gaps.push_back({size, 0, "the file is cut short", 0});
    scan.gaps.back().cut = true;
  }
  for (Gap& gap : scan.gaps) {
    const auto from = std::ranges::lower_bound(listed, gap.offset);
    const auto to =
        gap.cut ? listed.end() : std::ranges::lower_bound(listed, gap.offset + gap.bytes);
    if (gap.records > 0 || from == to) continue;
    gap.records = to - from;
    gap.reason +=
        fmt::format(" ({} lists {} there)", listing.native(), format_count(gap.records, "record"));
  }
}

struct Task {
  fs::path path;
  fs::path content;  // the same, or an unpacked copy
  Stamp stamp;
  std::uint64_t size = 0;             // of the content
  fs::path listing;                   // the .idx file that was given, or empty
  std::vector<std::uint64_t> listed;  // by it
  FileScan scan;
  std::uint64_t unlisted = 0;

  void run(const FileFormat& format, const DataSource& source, ScanMeter& meter) {
    const InputFile file(content);
    const ScanOptions options{path, source.label_index};
    if (!listing.empty()) return run_listed(file, options, meter);
    if (size == 0) return scan.add_gap(path, {0, 0, "the file is empty", 0, true});
    scan = format.scan(file, options, meter);
    if (scan.offsets.empty() && scan.gaps.empty()) scan.unused.add(path.native() + " (no samples)");
    if (format.takes_idx) count_by_own_listing(own_listing(path), size, scan);
  }

  // A list that is cut between two lines looks like a choice of the first records. Its name tells.
  void run_listed(const InputFile& file, const ScanOptions& options, ScanMeter& meter) {
    ListedScan found =
        scan_listed_records(file, std::exchange(listed, {}), listing, options, meter);
    if (found.unlisted_at_end > 0 && listing.filename() == own_listing(path).filename()) {
      fail(
          "{} stops short: it lacks the last {} of {}.\n"
          "Give no index, to use all records. If it is meant to choose some, rename it.",
          listing.native(), format_count(found.unlisted_at_end, "record"), path.native());
    }
    scan = std::move(found.scan);
    unlisted = found.unlisted;
  }
};

void read_listings(const std::vector<fs::path>& listings, std::vector<Task>& tasks) {
  if (listings.size() == tasks.size()) {
    for (std::size_t i = 0; i < tasks.size(); ++i) {
      tasks[i].listing = listings[i];
      tasks[i].listed = read_record_index(InputFile(listings[i]));
    }
    return;
  }
  if (listings.size() != 1) {
    fail("{} index files do not fit {} record files; give one for each, or none", listings.size(),
         tasks.size());
  }
  std::size_t at = 0;
  std::uint64_t start = 0;
  for (const std::uint64_t offset : read_record_index(InputFile(listings.front()))) {
    while (at + 1 < tasks.size() && offset >= start + tasks[at].size) {
      start += tasks[at++].size;
    }
    tasks[at].listed.push_back(offset - start);
  }
  if (at + 1 < tasks.size()) {
    fail("{} lists nothing of {}.\nGive an index for each record file, or none.",
         listings.front().native(), tasks.back().path.native());
  }
  for (Task& task : tasks) task.listing = listings.front();
}

// Where nothing lists them, a lost stretch held as many records as records of the mean length fill,
// and a shard that is cut short had as many as the mean of the others.
void estimate_lost_records(std::vector<Task>& tasks) {
  double sound_bytes = 0;
  double sound_records = 0;
  double whole_files = 0;
  double whole_records = 0;
  for (const Task& task : tasks) {
    const auto records = static_cast<double>(task.scan.offsets.size());
    sound_records += records;
    sound_bytes += static_cast<double>(task.size);
    for (const Gap& gap : task.scan.gaps) sound_bytes -= static_cast<double>(gap.bytes);
    if (records == 0 || std::ranges::any_of(task.scan.gaps, &Gap::cut)) continue;
    ++whole_files;
    whole_records += records;
  }
  for (Task& task : tasks) {
    for (Gap& gap : task.scan.gaps) {
      if (gap.records > 0 || (gap.cut && whole_files == 0)) continue;
      const double records =
          gap.cut ? whole_records / whole_files - static_cast<double>(task.scan.offsets.size())
                  : static_cast<double>(gap.bytes) * sound_records / std::max(sound_bytes, 1.0);
      gap.records = std::max(std::llround(records), 1LL);
      if (gap.cut) {
        gap.reason += fmt::format(" (by the other files, it lacks about {})",
                                  format_count(gap.records, "record"));
      } else if (gap.records > 1) {
        gap.reason +=
            fmt::format(" ({} bytes are lost, or about {} records)", gap.bytes, gap.records);
      }
    }
  }
}

// A cut that is known to cost one record is damage like any other.
void discount_small_cuts(FileScan& scan) {
  if (!scan.gaps.empty() && scan.gaps.back().records == 1) scan.gaps.back().cut = false;
}

// A download that broke off may have its full length, with zeros for the rest.
void count_lost_end_as_cut(Task& task) {
  if (task.scan.gaps.empty()) return;
  Gap& last = task.scan.gaps.back();
  last.cut = last.cut || (last.records > 1 && last.offset + last.bytes == task.size);
}

}  // namespace

fs::path own_listing(const fs::path& records) {
  return without_compression(records).replace_extension(".idx");
}

SampleIndex index_records(const DataFiles& files, const std::vector<fs::path>& unpacked,
                          const std::vector<fs::path>& listings, const DataSource& source) {
  std::vector<Task> tasks;
  std::vector<std::uint64_t> sizes;
  for (std::size_t i = 0; i < files.paths.size(); ++i) {
    const Stamp stamp = Stamp::of(files.paths[i]);
    sizes.push_back(InputFile(unpacked[i]).size());
    tasks.push_back({files.paths[i], unpacked[i], stamp, sizes.back()});
  }
  if (!listings.empty()) read_listings(listings, tasks);
  const auto scan_file = [&](std::size_t i, ScanMeter& meter) {
    tasks[i].run(*files.format, source, meter);
    discount_small_cuts(tasks[i].scan);
  };
  run_file_tasks(sizes, scan_file, "Indexing " + source.path, source.progress);
  estimate_lost_records(tasks);
  std::ranges::for_each(tasks, count_lost_end_as_cut);

  std::size_t samples = 0;
  for (const Task& task : tasks) samples += task.scan.offsets.size();
  SampleIndex index;
  index.offsets.reserve(samples);
  index.labels.reserve(samples);
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    FileScan scan = std::move(tasks[i].scan);
    index.offsets.insert(index.offsets.end(), scan.offsets.begin(), scan.offsets.end());
    index.labels.insert(index.labels.end(), scan.labels.begin(), scan.labels.end());
    index.segments.push_back({i, "", tasks[i].stamp, index.offsets.size(), std::move(scan.gaps)});
    index.unused.add(scan.unused);
    index.unlisted += tasks[i].unlisted;
  }
  return index;
}

}  // namespace paceline
