#include "worker/device/cuda/cuda_stream.h"

#include <algorithm>
#include <future>
#include <utility>
#include <vector>

#include "common/program/job_news.h"
#include "worker/device/cuda/allocation_bounds.h"

namespace paceline::cuda {
namespace {

// Longer arrays take several kernels. A power of two keeps the pieces aligned.
constexpr std::size_t kPiece = std::size_t{1} << 30;

Index piece_at(std::size_t first, std::size_t count) {
  return static_cast<Index>(std::min(kPiece, count - first));
}

std::string failure_of(int ordinal, cudaError_t status) {
  if (status == cudaSuccess) return {};
  tell_launcher({JobNews::Kind::kTransient});
  return fmt::format(
      "gpu:{0} failed with CUDA error {1}.\nRun paceline selftest --gpus {0}, and see dmesg for "
      "Xid messages.",
      ordinal, static_cast<int>(status));
}

// Appends the update to the last kernel, or to a new one if that is full or has another type.
void add_to(std::vector<kernels::Update>& all, const WeightUpdate& update) {
  const bool narrows = update.output != nullptr && update.output_type != DType::kFloat32;
  const DType type = narrows ? update.output_type : update.gradient_type;
  const Index threads = kernels::UpdateList::threads_for(update.count);
  const auto takes = [&](const kernels::Update& kernel) {
    return kernel.list.count < kernels::UpdateList::kMostArrays &&
           kernel.grid.threads + threads <= kPiece &&
           (type == kernel.grid.type || type == DType::kFloat32 ||
            kernel.grid.type == DType::kFloat32);
  };
  if (all.empty() || !takes(all.back())) all.emplace_back();
  auto& [grid, list] = all.back();
  if (type != DType::kFloat32) grid.type = type;
  grid.threads += threads;
  list.arrays[list.count] = update;
  list.first_thread[++list.count] = grid.threads;
}

void add_to(std::vector<kernels::SumSquares>& all, const SquareSum& sum) {
  const auto threads = static_cast<Index>(count_square_blocks(sum.count) * kPartialSquares);
  const auto takes = [&](const kernels::SumSquares& kernel) {
    return kernel.count < kernels::SumSquares::kMostArrays &&
           (sum.type == kernel.grid.type || sum.type == DType::kFloat32 ||
            kernel.grid.type == DType::kFloat32);
  };
  if (all.empty() || !takes(all.back())) all.emplace_back();
  kernels::SumSquares& kernel = all.back();
  if (sum.type != DType::kFloat32) kernel.grid.type = sum.type;
  kernel.grid.threads += threads;
  kernel.arrays[kernel.count] = sum;
  kernel.first_thread[++kernel.count] = kernel.grid.threads;
}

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
  await_callbacks();
  gpu_->release(handle());
}

void CudaStream::run(const AnyKernel& kernel) {
  gpu_->select();
  check(launch(handle(), kernel), "cudaLaunchKernel");
}

void CudaStream::record(Event& event) {
  gpu_->select();
  PACELINE_CALL(cudaEventRecord, dynamic_cast<CudaEvent&>(event).handle(), handle());
}

void CudaStream::wait(const Event& event) {
  gpu_->select();
  PACELINE_CALL(cudaStreamWaitEvent, handle(), dynamic_cast<const CudaEvent&>(event).handle(), 0);
}

// CUDA's own callbacks hold up the stream until the host has answered. So a thread of ours sleeps
// on an event instead, and a fault wakes it too.
void CudaStream::then(std::function<void(const std::string& failure)> callback) {
  const std::scoped_lock lock(callbacks_mutex_);
  cudaEvent_t event = nullptr;
  cudaError_t status = cudaSetDevice(gpu_->ordinal);
  if (status == cudaSuccess) {
    status = cudaEventCreateWithFlags(&event, cudaEventDisableTiming | cudaEventBlockingSync);
  }
  if (status == cudaSuccess) status = cudaEventRecord(event, handle());
  if (!callbacks_) callbacks_.emplace();
  callbacks_->post(0, [this, event, queued = status, callback = std::move(callback)] {
    cudaSetDevice(gpu_->ordinal);
    const Owned<cudaEvent_t, cudaEventDestroy> owned(event);
    if (queued != cudaSuccess) cudaStreamSynchronize(handle());
    callback(
        failure_of(gpu_->ordinal, queued == cudaSuccess ? cudaEventSynchronize(event) : queued));
  });
}

void CudaStream::await_callbacks() {
  const auto reached = std::make_shared<std::promise<void>>();
  const std::future<void> done = reached->get_future();
  {
    const std::scoped_lock lock(callbacks_mutex_);
    if (!callbacks_) return;
    callbacks_->post(0, [reached] { reached->set_value(); });
  }
  done.wait();
}

void CudaStream::synchronize() {
  cudaError_t status = cudaSetDevice(gpu_->ordinal);
  if (status == cudaSuccess) status = cudaStreamSynchronize(handle());
  await_callbacks();
  if (status != cudaSuccess) {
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
    const std::size_t piece =
        AllocationBounds::all().reach(source, AllocationBounds::all().reach(target, bytes - done));
    PACELINE_CALL(cudaMemcpyAsync, target, source, piece, cudaMemcpyDefault, handle());
    done += piece;
  }
}

void CudaStream::copy_rows(const void* from, void* to, const StridedRows& rows) {
  gpu_->select();
  for (std::size_t done = 0; done < rows.count;) {
    const std::byte* source = static_cast<const std::byte*>(from) + done * rows.from_pitch;
    std::byte* target = static_cast<std::byte*>(to) + done * rows.to_pitch;
    // A row counts with the gap that follows it, since CUDA may check all of that.
    const auto before_bound = [&](const void* first, std::size_t pitch) {
      return AllocationBounds::all().reach(first, (rows.count - done) * pitch) / pitch;
    };
    const std::size_t count =
        std::min(before_bound(source, rows.from_pitch), before_bound(target, rows.to_pitch));
    if (count > 1) {
      PACELINE_CALL(cudaMemcpy2DAsync, target, rows.to_pitch, source, rows.from_pitch, rows.bytes,
                    count, cudaMemcpyDefault, handle());
    } else {
      copy(source, target, rows.bytes);
    }
    done += std::max<std::size_t>(count, 1);
  }
}

void CudaStream::zero(void* memory, std::size_t bytes) {
  if (bytes == 0) return;
  gpu_->select();
  PACELINE_CALL(cudaMemsetAsync, memory, 0, bytes, handle());
}

void CudaStream::sum(std::span<const void* const> terms, DType type, float factor, float* total,
                     std::size_t count) {
  invariant(!terms.empty(), "a sum needs a term");
  for (std::size_t first = 0; first < count; first += kPiece) {
    for (std::size_t next = 0; next < terms.size();) {
      kernels::Sum kernel{{piece_at(first, count), type}};
      kernel.resumes = next > 0;
      kernel.total = total + first;
      while (kernel.count < kernels::Sum::kMostTerms && next < terms.size()) {
        kernel.terms[kernel.count++] =
            static_cast<const std::byte*>(terms[next++]) + first * size_of(type);
      }
      if (next == terms.size()) kernel.factor = factor;
      run(kernel);
    }
  }
}

void CudaStream::narrow(const float* from, DType type, void* to, std::size_t count,
                        std::uint32_t* too_large) {
  const auto addresses =
      reinterpret_cast<std::uintptr_t>(from) | reinterpret_cast<std::uintptr_t>(to);
  for (std::size_t first = 0; first < count; first += kPiece) {
    const Index piece = piece_at(first, count);
    run(kernels::Repack{.grid = over_packs(type, piece, addresses % kPackBytes == 0 ? piece : 1),
                        .from = from + first,
                        .to = static_cast<std::byte*>(to) + first * size_of(type),
                        .from_wide = true,
                        .too_large = too_large});
  }
}

void CudaStream::update(std::span<const WeightUpdate> updates) {
  std::vector<kernels::Update> all;
  for (const WeightUpdate& update : updates) {
    for (std::size_t first = 0; first < update.count; first += kPiece) {
      add_to(all, update.slice(first, kPiece));
    }
  }
  for (const auto& [grid, list] : all) {
    const std::span arrays(list.arrays, list.count);
    if (std::ranges::any_of(arrays, std::identity(), &WeightUpdate::nonfinite)) {
      run(kernels::CheckGradients{grid, list});
    }
  }
  for (const kernels::Update& kernel : all) run(kernel);
}

void CudaStream::sum_squares(std::span<const SquareSum> sums) {
  std::vector<kernels::SumSquares> all;
  for (const SquareSum& sum : sums) {
    for (std::size_t first = 0; first < sum.count; first += kPiece) {
      add_to(all, {static_cast<const std::byte*>(sum.values) + first * size_of(sum.type), sum.type,
                   sum.factor, piece_at(first, sum.count),
                   sum.partials + first / kSquareBlock * kPartialSquares});
    }
  }
  for (const kernels::SumSquares& kernel : all) run(kernel);
}

}  // namespace paceline::cuda
