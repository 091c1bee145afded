// The input as a TFRecord file, and as the data of a record with sound checksums, which a search
// would not hit upon.

#include <algorithm>
#include <array>
#include <bit>

#include "common/files/crc32c.h"
#include "tests/fuzz/memory_file.h"
#include "worker/data/formats/tfrecord.h"

namespace paceline::test {
namespace {

using Bytes = std::vector<std::uint8_t>;

void append_checked(std::span<const std::uint8_t> bytes, Bytes& file) {
  const std::uint32_t masked = std::rotr(crc32c(std::as_bytes(bytes)), 15) + 0xA282EAD8;
  file.insert(file.end(), bytes.begin(), bytes.end());
  std::ranges::copy(std::bit_cast<std::array<std::uint8_t, 4>>(masked), std::back_inserter(file));
}

void read_all(std::span<const std::uint8_t> bytes) {
  const InputFile file(MemoryFile(bytes).path());
  ScanMeter meter;
  allow_refusal([&] {
    const std::optional<int> label_index = bytes.size() % 2 == 0 ? std::optional(1) : std::nullopt;
    const FileScan scan = scan_tfrecords(file, {"input", label_index}, meter);
    invariant(bytes.empty() || !scan.offsets.empty() || !scan.gaps.empty(), "bytes were ignored");
    Bytes buffer;
    for (const std::uint64_t offset : scan.offsets) {
      const std::span<const std::uint8_t> image = read_tfrecord_image(file, offset, buffer);
      invariant(image.data() >= buffer.data() &&
                    image.data() + image.size() <= buffer.data() + buffer.size(),
                "an image lies outside its record");
    }
  });
}

}  // namespace
}  // namespace paceline::test

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace paceline::test;
  read_all({data, size});
  Bytes framed;
  append_checked(std::bit_cast<std::array<std::uint8_t, 8>>(std::uint64_t{size}), framed);
  append_checked({data, size}, framed);
  read_all(framed);
  return 0;
}
