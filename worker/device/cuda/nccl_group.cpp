#include "worker/device/cuda/nccl_group.h"

#ifdef PACELINE_NCCL

#include <nccl.h>

#include <algorithm>
#include <chrono>
#include <future>
#include <utility>

#include "common/program/member_config.h"
#include "worker/device/cuda/cuda_stream.h"
#include "worker/device/cuda/libraries/library_function.h"

namespace paceline::cuda {
namespace {

struct Nccl {
  static constexpr const char* kProduct = "NCCL";
  void* library;

  PACELINE_LIBRARY_FUNCTION(ncclBroadcast);
  PACELINE_LIBRARY_FUNCTION(ncclCommAbort);
  PACELINE_LIBRARY_FUNCTION(ncclCommInitAll);
  PACELINE_LIBRARY_FUNCTION(ncclGetErrorString);
  PACELINE_LIBRARY_FUNCTION(ncclGroupEnd);
  PACELINE_LIBRARY_FUNCTION(ncclGroupStart);
  PACELINE_LIBRARY_FUNCTION(ncclReduce);

  void check(ncclResult_t result, const char* call) const {
    if (result == ncclSuccess) return;
    fail("{} failed: {}. NCCL_DEBUG=WARN says more.", call, ncclGetErrorString(result));
  }
};

// One communicator for each GPU and one calling thread, so all GPUs see one order of operations.
class NcclGroup final : public DeviceGroup {
 public:
  NcclGroup(std::vector<Gpu*> gpus, void* library) : gpus_(std::move(gpus)), nccl_{library} {
    std::vector<int> ordinals;
    for (const Gpu* gpu : gpus_) ordinals.push_back(gpu->ordinal);
    std::vector<ncclComm_t> made(gpus_.size());
    nccl_.check(nccl_.ncclCommInitAll(made.data(), static_cast<int>(made.size()), ordinals.data()),
                "ncclCommInitAll");
    communicators_ = std::move(made);
  }

  // Nothing is queued by now, and unlike ncclCommDestroy this never waits for a peer.
  ~NcclGroup() override { abort(); }

  void reduce(std::span<Stream* const> streams, std::span<const void* const> terms, float* total,
              std::size_t count) override {
    for_all(streams, "ncclReduce", [&](std::size_t i, cudaStream_t stream) {
      // Only the root's destination is written, but NCCL may check that all are valid.
      void* to = i == 0 ? total : const_cast<void*>(terms[i]);
      return nccl_.ncclReduce(terms[i], to, count, ncclFloat32, ncclSum, 0, communicators_[i],
                              stream);
    });
  }

  void broadcast(std::span<Stream* const> streams, std::span<void* const> arrays,
                 std::size_t bytes) override {
    for_all(streams, "ncclBroadcast", [&](std::size_t i, cudaStream_t stream) {
      return nccl_.ncclBroadcast(arrays[i], arrays[i], bytes, ncclUint8, 0, communicators_[i],
                                 stream);
    });
  }

  // As a group, because aborting one may wait for the kernels of the others.
  void abort() override {
    if (communicators_.empty()) return;
    nccl_.ncclGroupStart();
    for (ncclComm_t communicator : std::exchange(communicators_, {}))
      nccl_.ncclCommAbort(communicator);
    nccl_.ncclGroupEnd();
  }

 private:
  // While only some of the GPUs have their kernel, another thread's launch could wait for one of
  // those, inside the driver, and keep the rest from being queued. So no layer is launched
  // meanwhile.
  template <typename Call>
  void for_all(std::span<Stream* const> streams, const char* name, const Call& call) {
    invariant(streams.size() == communicators_.size(), "each member of a live group takes part");
    std::vector<cudaStream_t> handles;
    std::vector<std::unique_lock<std::mutex>> locks;
    for (Stream* stream : streams) handles.push_back(dynamic_cast<CudaStream&>(*stream).handle());
    for (Gpu* gpu : gpus_) locks.emplace_back(gpu->launching);
    nccl_.check(nccl_.ncclGroupStart(), "ncclGroupStart");
    ncclResult_t result = ncclSuccess;
    for (std::size_t i = 0; i < handles.size() && result == ncclSuccess; ++i) {
      result = call(i, handles[i]);
    }
    const ncclResult_t ended = nccl_.ncclGroupEnd();
    nccl_.check(result != ncclSuccess ? result : ended, name);
  }

  std::vector<Gpu*> gpus_;
  Nccl nccl_;
  std::vector<ncclComm_t> communicators_;
};

// NCCL connects and allocates on first use, and some hosts advertise peer access that does not
// work.
void try_out(DeviceGroup& group, const std::vector<Gpu*>& gpus) {
  constexpr std::size_t kCount = std::size_t{1} << 20;
  constexpr std::size_t kBytes = kCount * sizeof(float);
  constexpr std::chrono::seconds kTimeout(30);
  std::vector<float> host(kCount, 1);
  std::vector<Memory> memory;
  std::vector<std::unique_ptr<Stream>> owned;
  std::vector<Stream*> streams;
  std::vector<void*> arrays;
  for (Gpu* gpu : gpus) {
    arrays.push_back(memory.emplace_back(gpu->allocate(kBytes)).get());
    streams.push_back(owned.emplace_back(std::make_unique<CudaStream>(*gpu)).get());
    streams.back()->copy(host.data(), arrays.back(), kBytes);
  }
  try {
    group.reduce(streams, arrays, static_cast<float*>(arrays.front()), kCount);
    group.broadcast(streams, arrays, kBytes);
    for (Stream* stream : streams) {
      const auto reached = std::make_shared<std::promise<void>>();
      const std::future<void> done = reached->get_future();
      stream->then([reached](const std::string& /*failure*/) { reached->set_value(); });
      if (done.wait_for(kTimeout) != std::future_status::ready) {
        fail("a trial of NCCL did not end within {} s", kTimeout.count());
      }
    }
  } catch (const Error&) {
    group.abort();
    throw;
  }
  for (std::size_t i = 0; i < gpus.size(); ++i) {
    streams[i]->copy(arrays[i], host.data(), kBytes);
    streams[i]->synchronize();
    if (std::ranges::count(host, static_cast<float>(gpus.size())) != std::ssize(host)) {
      fail("a trial of NCCL gave {} a wrong sum", gpus[i]->name());
    }
  }
}

}  // namespace

std::unique_ptr<DeviceGroup> make_nccl_group(const std::vector<Gpu*>& gpus,
                                             const LibraryOpener& open_library) {
  const std::string chosen = environment_variable("PACELINE_NCCL");
  auto group =
      std::make_unique<NcclGroup>(gpus, open_library(chosen.empty() ? "libnccl.so.2" : chosen));
  try_out(*group, gpus);
  return group;
}

}  // namespace paceline::cuda

#else

std::unique_ptr<paceline::DeviceGroup> paceline::cuda::make_nccl_group(
    const std::vector<Gpu*>& /*gpus*/, const LibraryOpener& /*open_library*/) {
  fail("this build was made without NCCL's header");
}

#endif
