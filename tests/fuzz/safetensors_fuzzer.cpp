// The input as a safetensors file, and again with the length of its header put right.

#include <algorithm>
#include <cstring>

#include "common/tensor/safetensors.h"
#include "tests/fuzz/memory_file.h"

namespace paceline::test {
namespace {

void read_all(std::span<const std::uint8_t> bytes) {
  const MemoryFile input(bytes);
  allow_refusal([&] {
    const SafetensorsReader file(input.path());
    for (const TensorHeader& tensor : file.tensors()) {
      invariant(file.find(tensor.name) == &tensor, "a tensor is not found by its name");
      allow_refusal([&] {
        const std::size_t count = file.read_floats(tensor.name).size();
        invariant(count == element_count(tensor.shape) && count < bytes.size(),
                  "a tensor does not fit its shape or its file");
      });
    }
  });
}

}  // namespace
}  // namespace paceline::test

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  std::vector<std::uint8_t> bytes(data, data + size);
  paceline::test::read_all(bytes);
  const auto header_end =
      static_cast<std::uint64_t>(bytes.rend() - std::find(bytes.rbegin(), bytes.rend(), '}'));
  if (header_end > sizeof(header_end)) {
    const std::uint64_t length = header_end - sizeof(header_end);
    std::memcpy(bytes.data(), &length, sizeof(length));
    paceline::test::read_all(bytes);
  }
  return 0;
}
