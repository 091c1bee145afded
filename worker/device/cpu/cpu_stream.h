#pragma once

#include <functional>
#include <memory>
#include <mutex>
#include <string>

#include "common/base/task_thread.h"
#include "worker/device/cpu/cpu_device.h"
#include "worker/device/cpu/host_memory.h"
#include "worker/device/device.h"

namespace paceline::cpu {

std::unique_ptr<Event> make_event();

// A thread with a queue. A stream that waits for an event of a failed stream fails too.
class CpuStream final : public Stream {
 public:
  explicit CpuStream(const CpuDeviceOptions& options);
  ~CpuStream() override;

  // Queues arithmetic. If it throws, the stream has failed.
  void enqueue(std::function<void()> work);

  // Only for queued work.
  Workspace& workspace() { return workspace_; }

  void record(Event& event) override;
  void wait(const Event& event) override;
  void then(std::function<void(const std::string& failure)> callback) override;
  void synchronize() override;
  void copy(const void* from, void* to, std::size_t bytes) override;
  void copy_rows(const void* from, void* to, const StridedRows& rows) override;
  void zero(void* memory, std::size_t bytes) override;
  void sum(std::span<const void* const> terms, DType type, float factor, float* total,
           std::size_t count) override;
  void narrow(const float* from, DType type, void* to, std::size_t count,
              std::uint32_t* too_large) override;
  void update(std::span<const WeightUpdate> updates) override;
  void sum_squares(std::span<const SquareSum> sums) override;

 private:
  // Queues a task that runs even after a failure.
  void post(std::function<void()> task);

  std::function<void()> before_work_;
  std::string failure_;  // belongs to the stream's thread
  Workspace workspace_;

  std::mutex posting_;
  TaskThread thread_;
};

}  // namespace paceline::cpu
