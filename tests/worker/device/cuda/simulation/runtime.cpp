#include <unistd.h>

#include <array>
#include <atomic>
#include <chrono>
#include <cstdio>
#include <cstring>
#include <map>
#include <set>
#include <utility>

#include "common/base/random.h"
#include "common/program/member_config.h"
#include "tests/worker/device/cuda/simulation/counters.h"
#include "tests/worker/device/cuda/simulation/simulation.h"

// NOLINTNEXTLINE(bugprone-reserved-identifier): the name is CUDA's
struct CUevent_st {
  int gpu;
  bool timed;
  std::unique_ptr<paceline::Event> event = paceline::cpu::make_event();
  std::chrono::steady_clock::time_point reached;
};

namespace paceline::simulation {
namespace {

constexpr int kGpus = 4;
constexpr int kHost = -1;
constexpr std::align_val_t kAlignment{256};

struct Block {
  int gpu;
  std::size_t bytes;
};

thread_local int current = 0;
std::mutex mutex;
std::map<const std::byte*, Block, std::greater<>> blocks;
std::map<const std::byte*, Block, std::greater<>> pinned;
std::atomic<bool> peer_access = false;
std::mutex streams_mutex;
std::set<cudaStream_t> streams;
std::array<std::atomic<std::size_t>, kGpus> used{};
std::array<std::atomic<bool>, kGpus> broken{};
std::atomic<bool> stepping = false;

std::size_t capacity() { return std::size_t{has("small") ? 64U : 8192U} << 20; }

cudaError_t status_of(int gpu) { return broken[gpu] ? cudaErrorIllegalAddress : cudaSuccess; }

// The allocation or pinned range that holds this byte; null for pageable memory. `mutex` is held.
const Block* block_at(const void* memory, std::size_t offset = 0) {
  const std::byte* byte = static_cast<const std::byte*>(memory) + offset;
  for (const auto* ranges : {&blocks, &pinned}) {
    const auto found = ranges->lower_bound(byte);
    if (found != ranges->end() && byte < found->first + found->second.bytes) return &found->second;
  }
  return nullptr;
}

// Wholly in one block, or wholly in pageable memory. `mutex` is held.
bool lies_in_one(const void* memory, std::size_t bytes) {
  const auto* first = static_cast<const std::byte*>(memory);
  const auto last_pinned = pinned.lower_bound(first + bytes - 1);
  return block_at(first) == block_at(first, bytes - 1) &&
         (last_pinned == pinned.end() || last_pinned->first <= first);
}

// The store's streams are the urgent ones.
void count_call(cudaStream_t stream, std::string_view kind) {
  const char* owner = stream->urgent ? "store." : stream->computes ? "compute." : "other.";
  count(owner + std::string(kind));
}

void stall() {
  static std::atomic<std::uint64_t> turns = 0;
  if (scramble(++turns) % 64 == 0) std::this_thread::sleep_for(std::chrono::microseconds(500));
}

}  // namespace

bool has(std::string_view quirk) {
  static const std::string quirks = environment_variable("SIMULATED");
  return quirks.find(quirk) != std::string::npos;
}

void demand(bool holds, const char* rule) {
  if (holds) return;
  std::fprintf(stderr, "the simulation demands that %s\n", rule);
  std::abort();
}

void demand_on_gpu(int gpu, const void* memory, std::size_t bytes) {
  const auto* first = static_cast<const std::byte*>(memory);
  const std::scoped_lock lock(mutex);
  const auto block = blocks.lower_bound(first);
  demand(block != blocks.end() && block->second.gpu == gpu &&
             first + bytes <= block->first + block->second.bytes,
         "an array lies in one allocation of the stream's GPU");
}

void enqueue(cudaStream_t stream, std::function<void()> work, std::string_view kind) {
  demand(stream != nullptr && stream->gpu == current, "work goes to a stream of the current GPU");
  if (!kind.empty()) count_call(stream, kind);
  stream->queue.enqueue(std::move(work));
}

void break_gpu() { broken[current] = true; }
void begin_steps() { stepping = true; }

Array::Array(cudaStream_t stream, const void* first, DType element, std::size_t size)
    : data(const_cast<void*>(first)), type(element), count(size) {
  if (count == 0) return;
  demand(reinterpret_cast<std::uintptr_t>(first) % 16 == 0, "a library's array is aligned");
  demand_on_gpu(stream->gpu, first, count * size_of(type));
}

std::vector<float> Array::read() const {
  std::vector<float> values(count);
  if (count > 0) widen(data, type, values);
  return values;
}

void Array::write(std::vector<float> values, float beta) const {
  const std::vector<float> before = beta != 0 ? read() : std::vector<float>();
  for (std::size_t i = 0; i < before.size(); ++i) values[i] += beta * before[i];
  if (count > 0) narrow(values, type, data);
}

extern "C" {

const char* cudaGetErrorString(cudaError_t /*error*/) { return "a simulated error"; }

cudaError_t cudaDriverGetVersion(int* version) {
  *version = has("no-driver") ? 0 : has("old-driver") ? 11040 : CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = kGpus;
  return has("-driver") ? cudaErrorInsufficientDriver : cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {.name = "Simulated GPU", .totalGlobalMem = capacity()};
  properties->major = has("turing") || has("volta") ? 7 : 8;
  properties->minor = has("turing") ? 5 : 0;
  properties->multiProcessorCount = 4;
  return cudaSuccess;
}

cudaError_t cudaSetDevice(int device) {
  demand(device >= 0 && device < kGpus, "a GPU exists");
  current = device;
  return status_of(device);
}

cudaError_t cudaDeviceCanAccessPeer(int* possible, int /*device*/, int /*peer*/) {
  *possible = 1;
  return cudaSuccess;
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned /*flags*/) {
  demand(peer != current, "a peer is another GPU");
  peer_access = true;
  return cudaSuccess;
}

cudaError_t cudaMemGetInfo(std::size_t* free, std::size_t* total) {
  *total = capacity();
  *free = capacity() - used[current];
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** memory, std::size_t bytes) {
  const std::scoped_lock lock(mutex);
  if (bytes > capacity() - used[current] || (stepping && has("frozen-memory"))) {
    return cudaErrorMemoryAllocation;
  }
  *memory = ::operator new(bytes, kAlignment);
  // NaNs, except in the large and mostly idle workspaces, which a call fills as far as it uses
  // them.
  if (bytes < capacity() / 256) std::memset(*memory, 0xff, bytes);
  blocks[static_cast<std::byte*>(*memory)] = {current, bytes};
  used[current] += bytes;
  return cudaSuccess;
}

// Like the real one, it first waits for the whole GPU.
cudaError_t cudaFree(void* memory) {
  {
    const std::scoped_lock lock(streams_mutex);
    for (cudaStream_t stream : streams) {
      if (stream->gpu == current) stream->queue.synchronize();
    }
  }
  const std::scoped_lock lock(mutex);
  const Block block = blocks.extract(static_cast<std::byte*>(memory)).mapped();
  used[block.gpu] -= block.bytes;
  ::operator delete(memory, kAlignment);
  return cudaSuccess;
}

cudaError_t cudaHostRegister(void* memory, std::size_t bytes, unsigned /*flags*/) {
  if (has("no-pinning")) return cudaErrorOperatingSystem;
  const std::scoped_lock lock(mutex);
  demand(reinterpret_cast<std::uintptr_t>(memory) % ::sysconf(_SC_PAGESIZE) == 0 &&
             block_at(memory) == nullptr && lies_in_one(memory, bytes),
         "pinned memory has pages of its own");
  pinned[static_cast<std::byte*>(memory)] = {kHost, bytes};
  count("pinned_bytes", bytes);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* memory) {
  const std::scoped_lock lock(mutex);
  demand(pinned.erase(static_cast<std::byte*>(memory)) == 1, "only pinned memory is unpinned");
  return cudaSuccess;
}

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  *greatest = -1;
  return cudaSuccess;
}

cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned /*flags*/, int priority) {
  *stream = new CUstream_st{current, priority < 0, cpu::CpuStream({.before_work = stall})};
  const std::scoped_lock lock(streams_mutex);
  streams.insert(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const std::scoped_lock lock(streams_mutex);
  streams.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  count_call(stream, "synchronisations");
  stream->queue.synchronize();
  return status_of(stream->gpu);
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t callback, void* data,
                                  unsigned /*flags*/) {
  enqueue(
      stream, [=] { callback(stream, status_of(stream->gpu), data); }, "callbacks");
  return cudaSuccess;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned /*flags*/) {
  if (!has("no-waits")) stream->queue.wait(*event->event);
  return cudaSuccess;
}

cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) {
  *event = new CUevent_st{current, (flags & cudaEventDisableTiming) == 0};
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete event;
  return cudaSuccess;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  demand(event->gpu == stream->gpu, "an event is recorded on its own GPU");
  if (event->timed)
    enqueue(
        stream, [=] { event->reached = std::chrono::steady_clock::now(); }, "");
  stream->queue.record(*event->event);
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
  count("event_waits");
  event->event->synchronize();
  return status_of(event->gpu);
}

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end) {
  demand(start->timed && end->timed, "timed events have timing on");
  *milliseconds = std::chrono::duration<float, std::milli>(end->reached - start->reached).count();
  return cudaSuccess;
}

cudaError_t cudaMemcpy2DAsync(void* to, std::size_t to_pitch, const void* from,
                              std::size_t from_pitch, std::size_t bytes, std::size_t rows,
                              cudaMemcpyKind /*kind*/, cudaStream_t stream) {
  {
    const std::scoped_lock lock(mutex);
    if (bytes > std::min(from_pitch, to_pitch)) return cudaErrorInvalidPitchValue;
    if (!lies_in_one(from, rows * from_pitch) || !lies_in_one(to, rows * to_pitch)) {
      return cudaErrorInvalidValue;
    }
    const Block* source = block_at(from);
    const Block* target = block_at(to);
    const auto on_gpu = [](const Block* block) { return block != nullptr && block->gpu != kHost; };
    if (on_gpu(source) && source->gpu != stream->gpu && peer_access && has("broken-peers")) {
      return cudaSuccess;
    }
    if (on_gpu(source) != on_gpu(target)) {
      count(on_gpu(source) ? "bytes_to_host" : "bytes_to_gpu", rows * bytes);
      if (source == nullptr || target == nullptr) count("pageable_bytes", rows * bytes);
    }
  }
  const auto copy = [=] {
    for (std::size_t row = 0; row < rows; ++row) {
      std::memcpy(static_cast<std::byte*>(to) + row * to_pitch,
                  static_cast<const std::byte*>(from) + row * from_pitch, bytes);
    }
  };
  enqueue(stream, copy, "copies");
  return cudaSuccess;
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, std::size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  return cudaMemcpy2DAsync(to, bytes, from, bytes, bytes, 1, kind, stream);
}

// Not CUDA's. Cuts an allocation into two that adjoin, as another library's may. Neither is freed.
cudaError_t simulated_split(void* memory, std::size_t bytes) {
  const std::scoped_lock lock(mutex);
  auto* first = static_cast<std::byte*>(memory);
  Block& block = blocks.at(first);
  blocks[first + bytes] = {block.gpu, std::exchange(block.bytes, bytes) - bytes};
  return cudaSuccess;
}

cudaError_t cudaMemsetAsync(void* memory, int value, std::size_t bytes, cudaStream_t stream) {
  demand_on_gpu(stream->gpu, memory, bytes);
  enqueue(
      stream, [=] { std::memset(memory, value, bytes); }, "copies");
  return cudaSuccess;
}

}  // extern "C"
}  // namespace paceline::simulation
