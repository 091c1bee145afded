#include "python/native/foreign_gpu.h"

#include <map>

#include "common/base/error.h"
#include "python/native/waiting.h"
#include "worker/device/gpus.h"

namespace paceline::python {

ForeignGpu& ForeignGpu::open(int ordinal) {
  // Never destroyed, since stores outlive the interpreter. The GIL guards the map.
  static auto& gpus = *new std::map<int, ForeignGpu*>;
  if (ordinal < 0) fail("a tensor claims to be on GPU {}", ordinal);
  if (!gpus.contains(ordinal)) {
    auto opened = start([ordinal] { return std::make_unique<ForeignGpu>(ordinal); });
    await(opened);
    gpus.emplace(ordinal, opened.get().release());
  }
  return *gpus.at(ordinal);
}

ForeignGpu::ForeignGpu(int ordinal)
    : device_(std::move(open_gpus({.ordinals = {ordinal}}).front())),
      stream_(device_->make_stream()) {}

void ForeignGpu::run(const std::function<void()>& work) {
  const auto task = std::make_shared<std::packaged_task<void()>>(work);
  std::future<void> done = task->get_future();
  thread_.post(0, [task] { (*task)(); });
  without_gil([&] { done.get(); });
}

std::unique_ptr<Event> ForeignGpu::mark() {
  std::unique_ptr<Event> event;
  run([&] {
    event = device_->make_event();
    stream_->record(*event);
  });
  return event;
}

void ForeignGpu::copy_to_host(const void* from, void* to, std::size_t bytes) {
  run([&] {
    stream_->copy(from, to, bytes);
    stream_->synchronize();
  });
}

}  // namespace paceline::python
