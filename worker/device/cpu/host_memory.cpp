#include "worker/device/cpu/host_memory.h"

#include <sys/mman.h>

#include <limits>
#include <memory>
#include <new>

#include "common/base/error.h"
#include "common/base/mapping.h"

namespace paceline::cpu {
namespace {

constexpr std::align_val_t kAlignment{64};

[[noreturn]] void fail_no_room(std::size_t bytes) {
  fail("out of memory: cannot allocate {} bytes on the CPU.\nLower --batch-size.", bytes);
}

}  // namespace

Memory allocate_host(std::size_t bytes) {
  if (bytes < kHugePageBytes) {
    void* block = ::operator new(bytes, kAlignment, std::nothrow);
    if (block == nullptr) fail_no_room(bytes);
    return {static_cast<std::byte*>(block), [](std::byte* p) { ::operator delete(p, kAlignment); }};
  }
  if (bytes > std::numeric_limits<std::size_t>::max() - kHugePageBytes) fail_no_room(bytes);
  const std::size_t mapped = bytes + kHugePageBytes;
  void* base = ::mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (base == MAP_FAILED) fail_no_room(bytes);
  void* start = base;
  std::size_t room = mapped;
  std::align(kHugePageBytes, bytes, start, room);
  ::madvise(start, bytes, MADV_HUGEPAGE);  // only advice, so a refusal does not matter
  return {static_cast<std::byte*>(start), [base, mapped](std::byte*) { ::munmap(base, mapped); }};
}

}  // namespace paceline::cpu
