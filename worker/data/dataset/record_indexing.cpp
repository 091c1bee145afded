#include "worker/data/dataset/record_indexing.h"

#include <chrono>
#include <condition_variable>
#include <exception>
#include <mutex>
#include <thread>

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
  FileScan scan;
  std::exception_ptr error;

  void run(const FileFormat& format) {
    try {
      meter.reach(0);
      const InputFile file(path);
      scan = listing.empty() ? format.scan(file, meter)
                             : scan_image_records(file, listed, listing, meter);
      meter.position = file.size();
    } catch (...) {
      error = std::current_exception();
    }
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

void run_all(std::vector<Task>& tasks, const FileFormat& format, const DataSource& source) {
  const auto cancel_from = [&](std::size_t first) {
    for (std::size_t i = first; i < tasks.size(); ++i) tasks[i].meter.cancelled = true;
  };
  std::atomic<std::size_t> next = 0;
  std::mutex mutex;
  std::condition_variable changed;
  std::size_t finished = 0;
  std::vector<std::jthread> scanners;
  while (scanners.size() < std::min(tasks.size(), kMostScanners)) {
    scanners.emplace_back([&] {
      for (std::size_t i = next++; i < tasks.size(); i = next++) {
        // The files before a failed one go on, so that the error is always that of the first.
        const bool wanted = !tasks[i].meter.cancelled;
        tasks[i].run(format);
        if (tasks[i].error && wanted) cancel_from(i + 1);
        const std::lock_guard lock(mutex);
        if (++finished == tasks.size()) changed.notify_one();
      }
    });
  }
  const auto all_finish_soon = [&] {
    std::unique_lock lock(mutex);
    return changed.wait_for(lock, std::chrono::milliseconds(100),
                            [&] { return finished == tasks.size(); });
  };
  try {
    do {
      if (source.progress) source.progress("Indexing " + source.path, fraction_done(tasks));
    } while (!all_finish_soon());
  } catch (...) {
    cancel_from(0);
    throw;
  }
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
  run_all(tasks, *files.format, source);

  std::size_t samples = 0;
  for (Task& task : tasks) {
    if (task.error) std::rethrow_exception(task.error);
    task.listed = std::vector<std::uint64_t>();
    samples += task.scan.offsets.size();
  }
  SampleIndex index;
  index.offsets.reserve(samples);
  index.labels.reserve(samples);
  for (Task& task : tasks) {
    FileScan scan = std::move(task.scan);
    index.offsets.insert(index.offsets.end(), scan.offsets.begin(), scan.offsets.end());
    index.labels.insert(index.labels.end(), scan.labels.begin(), scan.labels.end());
    index.containers.push_back(
        {index.containers.size(), "", task.stamp, index.offsets.size(), std::move(scan.gaps)});
  }
  return index;
}

}  // namespace paceline
