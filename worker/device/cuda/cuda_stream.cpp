#include "worker/device/cuda/cuda_stream.h"

#include <algorithm>
#include <utility>

#include "common/job_news.h"
#include "worker/device/cuda/edges.h"

namespace paceline::cuda {
namespace {

// Longer arrays take several jobs. A power of two keeps the pieces aligned.
constexpr std::size_t kPiece = std::size_t{1} << 30;

Index piece_at(std::size_t first, std::size_t count) {
  return static_cast<Index>(std::min(kPiece, count - first));
}

std::string failure_of(int ordinal, cudaError_t status) {
  if (status == cudaSuccess) return {};
  tell_launcher({JobNews::Kind::kMishap});
  // The text of an error is a call into CUDA, which a callback must not make.
  return fmt::format(
      "gpu:{0} failed with CUDA error {1}.\nRun paceline selftest --gpus {0}, and see dmesg for "
      "Xid messages.",
      ordinal, static_cast<int>(status));
}

struct Callback {
  int ordinal;
  std::function<void(const std::string&)> function;

  static void fire(cudaStream_t /*stream*/, cudaError_t status, void* data) {
    const std::unique_ptr<Callback> callback(static_cast<Callback*>(data));
    callback->function(failure_of(callback->ordinal, status));
  }
};

}  // namespace

CudaEvent::CudaEvent(const Gpu& gpu, unsigned flags) : gpu_(&gpu) {
  gpu.select();
  cudaEvent_t event = nullptr;
  PACELINE_CALL(cudaEventCreateWithFlags, &event, flags);
  event_.reset(event);
}

void CudaEvent::synchronize() {
  gpu_->select();
  PACELINE_CALL(cudaEventSynchronize, handle());
}

CudaStream::CudaStream(Gpu& gpu, bool urgent) : gpu_(&gpu) {
  gpu.select();
  int least = 0;
  int greatest = 0;
  PACELINE_CALL(cudaDeviceGetStreamPriorityRange, &least, &greatest);
  cudaStream_t stream = nullptr;
  PACELINE_CALL(cudaStreamCreateWithPriority, &stream, cudaStreamNonBlocking,
                urgent ? greatest : least);
  stream_.reset(stream);
}

CudaStream::~CudaStream() {
  cudaSetDevice(gpu_->ordinal);
  cudaStreamSynchronize(handle());
  gpu_->release(handle());
}

void CudaStream::run(const Job& job) {
  gpu_->select();
  check(launch(handle(), job), "cudaLaunchKernel");
}

void CudaStream::record(Event& event) {
  gpu_->select();
  PACELINE_CALL(cudaEventRecord, dynamic_cast<CudaEvent&>(event).handle(), handle());
}

void CudaStream::wait(const Event& event) {
  gpu_->select();
  PACELINE_CALL(cudaStreamWaitEvent, handle(), dynamic_cast<const CudaEvent&>(event).handle(), 0);
}

// Unlike cudaLaunchHostFunc, this call also fires after a fault, so that nobody waits for ever.
void CudaStream::then(std::function<void(const std::string& failure)> callback) {
  auto* pending = new Callback{gpu_->ordinal, std::move(callback)};
  cudaError_t status = cudaSetDevice(gpu_->ordinal);
  if (status == cudaSuccess) status = cudaStreamAddCallback(handle(), Callback::fire, pending, 0);
  if (status == cudaSuccess) return;
  cudaStreamSynchronize(handle());
  Callback::fire(handle(), status, pending);
}

void CudaStream::synchronize() {
  gpu_->select();
  if (const cudaError_t status = cudaStreamSynchronize(handle()); status != cudaSuccess) {
    fail("{}: {}", cudaGetErrorString(status), failure_of(gpu_->ordinal, status));
  }
}

// With unified addresses CUDA knows where each side lies. Between GPUs that have no peer access it
// goes through the host.
void CudaStream::copy(const void* from, void* to, std::size_t bytes) {
  if (bytes == 0 || from == to) return;
  gpu_->select();
  for (std::size_t done = 0; done < bytes;) {
    const std::byte* source = static_cast<const std::byte*>(from) + done;
    std::byte* target = static_cast<std::byte*>(to) + done;
    const std::size_t piece = Edges::all().reach(source, Edges::all().reach(target, bytes - done));
    PACELINE_CALL(cudaMemcpyAsync, target, source, piece, cudaMemcpyDefault, handle());
    done += piece;
  }
}

void CudaStream::zero(void* memory, std::size_t bytes) {
  if (bytes == 0) return;
  gpu_->select();
  PACELINE_CALL(cudaMemsetAsync, memory, 0, bytes, handle());
}

void CudaStream::sum(std::span<const void* const> terms, DType type, float factor, float* total,
                     std::size_t count, std::uint32_t* nonfinite) {
  invariant(!terms.empty(), "a sum needs a term");
  for (std::size_t first = 0; first < count; first += kPiece) {
    for (std::size_t next = 0; next < terms.size();) {
      jobs::Sum job{{piece_at(first, count), type}};
      job.resumes = next > 0;
      job.total = total + first;
      while (job.count < jobs::Sum::kMostTerms && next < terms.size()) {
        job.terms[job.count++] =
            static_cast<const std::byte*>(terms[next++]) + first * size_of(type);
      }
      if (next == terms.size()) {
        job.factor = factor;
        job.nonfinite = nonfinite;
      }
      run(job);
    }
  }
}

void CudaStream::narrow(const float* from, DType type, void* to, std::size_t count) {
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to);
  for (std::size_t first = 0; first < count; first += kPiece) {
    const Index piece = piece_at(first, count);
    run(jobs::Repack{.grid = over_packs(type, piece, addresses % kPackBytes == 0 ? piece : 1),
                     .from = from + first,
                     .to = static_cast<std::byte*>(to) + first * size_of(type),
                     .from_wide = true});
  }
}

void CudaStream::update(const UpdateStep& step, const UpdateArrays& arrays,
                        const std::uint32_t* skip) {
  for (std::size_t first = 0; first < arrays.count; first += kPiece) {
    const auto from = [&](auto* array) { return array == nullptr ? nullptr : array + first; };
    const UpdateArrays piece{from(arrays.weights), from(arrays.gradient), from(arrays.first_moment),
                             from(arrays.second_moment)};
    run(jobs::Update{piece_at(first, arrays.count), step, piece, skip});
  }
}

}  // namespace paceline::cuda
