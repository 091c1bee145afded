#pragma once

#include <sys/mman.h>
#include <unistd.h>

#include <cstdint>
#include <filesystem>
#include <span>

#include "common/base/error.h"
#include "common/base/file_descriptor.h"

namespace paceline::test {

// Bytes that a parser can open by a path, without a disk.
class MemoryFile {
 public:
  explicit MemoryFile(std::span<const std::uint8_t> bytes)
      : file_(::memfd_create("input", MFD_CLOEXEC)) {
    invariant(::write(file_.get(), bytes.data(), bytes.size()) == std::ssize(bytes),
              "cannot write a file in memory");
  }

  std::filesystem::path path() const { return fmt::format("/proc/self/fd/{}", file_.get()); }

 private:
  FileDescriptor file_;
};

// Bad input may be refused with an Error. Any other exception ends the search as a finding.
template <typename Parse>
void allow_refusal(Parse parse) {
  try {
    parse();
  } catch (const Error& error) {
    invariant(*error.what() != '\0', "a refusal names no cause");
  }
}

}  // namespace paceline::test
