#include "common/base/mapping.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/stat.h>

#include <cstdint>
#include <utility>

#include "common/base/error.h"
#include "common/base/units.h"

namespace paceline {
namespace {

// Pages that start on a huge page's boundary.
std::span<std::byte> map_aligned(std::size_t bytes, int protection) {
  const std::size_t size = round_up(bytes, static_cast<std::size_t>(::getpagesize()));
  void* address = ::mmap(nullptr, size + kHugePageBytes, protection,
                         MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (address == MAP_FAILED) fail_errno("cannot allocate {} of memory", format_bytes(bytes));
  auto* start = static_cast<std::byte*>(address);
  const auto number = reinterpret_cast<std::uintptr_t>(address);
  const std::size_t before = round_up(number, kHugePageBytes) - number;
  if (before > 0) ::munmap(start, before);
  ::munmap(start + before + size, kHugePageBytes - before);
  return {start + before, bytes};
}

}  // namespace

Mapping::Mapping(Mapping&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}

Mapping& Mapping::operator=(Mapping&& other) noexcept {
  Mapping taken(std::move(other));
  std::swap(bytes_, taken.bytes_);
  return *this;
}

Mapping::~Mapping() {
  if (!bytes_.empty()) ::munmap(bytes_.data(), bytes_.size());
}

Mapping Mapping::anonymous(std::size_t bytes) {
  Mapping mapping;
  if (bytes == 0) return mapping;
  mapping.bytes_ = map_aligned(bytes, PROT_READ | PROT_WRITE);
  ::madvise(mapping.bytes_.data(), bytes, MADV_HUGEPAGE);
  return mapping;
}

Mapping Mapping::shared(const FileDescriptor& file) {
  const int seals = ::fcntl(file.get(), F_GET_SEALS);
  if (seals < 0 || (seals & F_SEAL_SHRINK) == 0) fail("the shared memory is not sealed");
  struct stat status {};
  if (::fstat(file.get(), &status) != 0) fail_errno("cannot size the shared memory");
  const auto bytes = static_cast<std::size_t>(status.st_size);
  if (bytes == 0) fail("the shared memory is empty");
  Mapping mapping;
  mapping.bytes_ = map_aligned(bytes, PROT_NONE);
  if (::mmap(mapping.bytes_.data(), bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED,
             file.get(), 0) == MAP_FAILED) {
    fail_errno("cannot map {} of shared memory", format_bytes(bytes));
  }
  ::madvise(mapping.bytes_.data(), bytes, MADV_HUGEPAGE);
  return mapping;
}

FileDescriptor make_shared_file(std::size_t bytes) {
  // Passing that limit would raise a signal that kills a program which has not prepared for it.
  if (rlimit limit{}; ::getrlimit(RLIMIT_FSIZE, &limit) == 0 && bytes > limit.rlim_cur) {
    fail("{} of shared memory is over the limit on file sizes (ulimit -f)", format_bytes(bytes));
  }
  FileDescriptor file(::memfd_create("paceline", MFD_CLOEXEC | MFD_ALLOW_SEALING));
  if (!file || ::ftruncate(file.get(), static_cast<off_t>(bytes)) != 0 ||
      ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) != 0) {
    fail_errno("cannot create {} of shared memory", format_bytes(bytes));
  }
  return file;
}

}  // namespace paceline
