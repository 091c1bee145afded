#include "worker/data/dataset/record_indexing.h"

#include <boost/asio/packaged_task.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>
#include <chrono>
#include <future>

#include "common/base/error.h"
#include "worker/data/formats/image_records.h"
#include "worker/data/formats/recordio.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// A scan mostly waits for the disk, so this does not follow the cores.
constexpr std::size_t kMostScanners = 8;

struct Task {
  fs::path path;
  Stamp stamp;
  std::string listing;                // the .idx file, or empty
  std::vector<std::uint64_t> listed;  // by it
  ScanMeter meter;

  FileScan run(const FileFormat& format) {
    meter.reach(0);
    const InputFile file(path);
    FileScan scan = listing.empty() ? format.scan(file, meter)
                                    : scan_image_records(file, listed, listing, meter);
    meter.position = file.size();
    listed = std::vector<std::uint64_t>();
    return scan;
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
    while (at + 1 < tasks.size() && offset >= start + tasks[at].stamp.size) {
      start += tasks[at++].stamp.size;
    }
    tasks[at].listed.push_back(offset - start);
  }
  if (at + 1 < tasks.size()) {
    fail("{} lists nothing of {}.\nGive an index for each record file, or none.",
         listings.front().native(), tasks.back().path.native());
  }
  for (Task& task : tasks) task.listing = listings.front();
}

double fraction_done(const std::vector<Task>& tasks) {
  double done = 0;
  double total = 1;
  for (const Task& task : tasks) {
    done += static_cast<double>(task.meter.position);
    total += static_cast<double>(task.stamp.size);
  }
  return std::min(done / total, 1.0);
}

// Results are taken in order, so the error is always that of the first file that fails.
std::vector<FileScan> run_all(std::vector<Task>& tasks, const FileFormat& format,
                              const DataSource& source) {
  const auto report_progress = [&] {
    if (source.progress) source.progress("Indexing " + source.path, fraction_done(tasks));
    return std::chrono::steady_clock::now() + std::chrono::milliseconds(100);
  };
  boost::asio::thread_pool pool(std::min(tasks.size(), kMostScanners));
  std::vector<std::future<FileScan>> pending;
  std::vector<FileScan> scans;
  try {
    for (Task& task : tasks) {
      pending.push_back(boost::asio::post(
          pool, std::packaged_task<FileScan()>([&] { return task.run(format); })));
    }
    auto next_report = report_progress();
    for (std::future<FileScan>& scan : pending) {
      while (scan.wait_until(next_report) == std::future_status::timeout)
        next_report = report_progress();
      scans.push_back(scan.get());
    }
  } catch (...) {
    for (Task& task : tasks) task.meter.cancelled = true;
    throw;
  }
  return scans;
}

}  // namespace

SampleIndex index_records(const DataFiles& files, const std::vector<fs::path>& listings,
                          const DataSource& source) {
  std::vector<Task> tasks(files.paths.size());
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    tasks[i].path = files.paths[i];
    tasks[i].stamp = Stamp::of(files.paths[i]);
  }
  if (!listings.empty()) read_listings(listings, tasks);
  std::vector<FileScan> scans = run_all(tasks, *files.format, source);

  std::size_t samples = 0;
  for (const FileScan& scan : scans) samples += scan.offsets.size();
  SampleIndex index;
  index.offsets.reserve(samples);
  index.labels.reserve(samples);
  for (std::size_t i = 0; i < tasks.size(); ++i) {
    FileScan scan = std::move(scans[i]);
    index.offsets.insert(index.offsets.end(), scan.offsets.begin(), scan.offsets.end());
    index.labels.insert(index.labels.end(), scan.labels.begin(), scan.labels.end());
    index.segments.push_back({i, "", tasks[i].stamp, index.offsets.size(), std::move(scan.gaps)});
  }
  return index;
}

}  // namespace paceline
