#include "worker/data/dataset/records/file_tasks.h"

#include <algorithm>
#include <boost/asio/packaged_task.hpp>
#include <boost/asio/post.hpp>
#include <boost/asio/thread_pool.hpp>
#include <chrono>
#include <future>
#include <vector>

namespace paceline {

void run_file_tasks(std::span<const std::uint64_t> sizes, const FileTask& task,
                    std::string_view activity, const Progress& progress) {
  // A task mostly waits for the disk, so this does not follow the cores.
  constexpr std::size_t kMostThreads = 8;
  std::vector<ScanMeter> meters(sizes.size());
  const auto report_progress = [&] {
    double done = 0;
    double total = 1;
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      done += static_cast<double>(meters[i].position);
      total += static_cast<double>(sizes[i]);
    }
    if (progress) progress(activity, std::min(done / total, 1.0));
    return std::chrono::steady_clock::now() + std::chrono::milliseconds(100);
  };
  boost::asio::thread_pool pool(std::clamp<std::size_t>(sizes.size(), 1, kMostThreads));
  std::vector<std::future<void>> pending;
  try {
    for (std::size_t i = 0; i < sizes.size(); ++i) {
      const auto run = [&, i] {
        meters[i].reach(0);
        task(i, meters[i]);
        meters[i].position = sizes[i];
      };
      pending.push_back(boost::asio::post(pool, std::packaged_task<void()>(run)));
    }
    auto next_report = report_progress();
    for (std::future<void>& result : pending) {
      while (result.wait_until(next_report) == std::future_status::timeout) {
        next_report = report_progress();
      }
      result.get();
    }
  } catch (...) {
    for (ScanMeter& meter : meters) meter.cancelled = true;
    throw;
  }
}

}  // namespace paceline
