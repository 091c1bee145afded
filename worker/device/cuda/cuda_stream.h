#pragma once

#include <mutex>
#include <optional>

#include "common/base/task_thread.h"
#include "worker/device/cuda/gpu.h"
#include "worker/device/cuda/kernels/launch.h"

namespace paceline::cuda {

class CudaEvent final : public Event {
 public:
  explicit CudaEvent(const Gpu& gpu, unsigned flags = cudaEventDisableTiming);

  void synchronize() override;
  cudaEvent_t handle() const { return event_.get(); }

 private:
  const Gpu* gpu_;
  Owned<cudaEvent_t, cudaEventDestroy> event_;
};

// A call that CUDA refuses throws Error at once. After a fault on the GPU, CUDA refuses all.
class CudaStream final : public Stream {
 public:
  explicit CudaStream(Gpu& gpu, bool urgent = false);
  ~CudaStream() override;

  cudaStream_t handle() const { return stream_.get(); }
  void run(const AnyKernel& kernel);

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
  std::uintptr_t dlpack_handle() const override {
    return reinterpret_cast<std::uintptr_t>(handle());
  }

 private:
  void await_callbacks();

  Gpu* gpu_;
  Owned<cudaStream_t, cudaStreamDestroy> stream_;
  std::mutex callbacks_mutex_;
  std::optional<TaskThread> callbacks_;  // from the first one on
};

}  // namespace paceline::cuda
