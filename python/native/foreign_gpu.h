#pragma once

#include <cstdint>
#include <memory>

#include "common/base/task_thread.h"
#include "worker/device/device.h"

namespace paceline::python {

// A GPU whose tensors belong to another library, with the stream on which it hands them over.
// Calls hold the GIL. CUDA is entered only from a thread of ours, because that sets the thread's
// current device, which is the other library's too.
class ForeignGpu {
 public:
  // Loads the CUDA module the first time, but neither cuDNN nor cuBLAS. The GPU then stays open for
  // the rest of the process.
  static ForeignGpu& open(int ordinal);

  explicit ForeignGpu(int ordinal);

  Device& device() const { return *device_; }

  // For __dlpack__, which makes this stream wait for the work that is queued on the tensor.
  std::uintptr_t stream_handle() const { return stream_->dlpack_handle(); }

  // Reached once the tensors handed over so far are ready.
  std::unique_ptr<Event> mark();

  // Waits for the same, and copies.
  void copy_to_host(const void* from, void* to, std::size_t bytes);

 private:
  void run(const std::function<void()>& work);

  std::unique_ptr<Device> device_;
  std::unique_ptr<Stream> stream_;
  TaskThread thread_;
};

}  // namespace paceline::python
