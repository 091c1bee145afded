// The input as a .rec file, as a .idx file, and as the payload of a record.

#include <algorithm>

#include "tests/fuzz/memory_file.h"
#include "worker/data/formats/image_records.h"
#include "worker/data/formats/recordio.h"

namespace paceline::test {
namespace {

void check_scan(const InputFile& file, const FileScan& scan) {
  invariant(std::ranges::is_sorted(scan.offsets), "records are out of order");
  std::vector<std::uint8_t> buffer;
  for (const std::uint64_t offset : scan.offsets) {
    try {
      invariant(read_image_record(file, offset, buffer).size() < file.size(),
                "an image is too long");
    } catch (const Error&) {
      invariant(false, "a record that was found cannot be read");
    }
  }
}

void check_round_trip(std::span<const std::uint8_t> payload) {
  std::vector<std::uint8_t> framed;
  append_record(payload, framed);
  const InputFile file(MemoryFile(framed).path());
  std::vector<std::uint8_t> read;
  const RecordExtent extent = read_record(file, 0, kRecordLimit, read);
  invariant(std::ranges::equal(read, payload) && extent.next_offset == file.size(),
            "a payload changed");
  invariant(find_record(file, 4, file.size()) == file.size(), "a payload looks like a record");
}

void fuzz(std::span<const std::uint8_t> input) {
  const InputFile file(MemoryFile(input).path());
  ScanMeter meter;
  const ScanOptions options{"input", input.size() % 8 == 4 ? std::optional(2) : std::nullopt};
  allow_refusal([&] { check_scan(file, scan_image_records(file, options, meter)); });
  // An index that is wrong in every way: each marker, whatever follows it, and one beyond the end.
  std::vector<std::uint64_t> listed;
  for (std::size_t at = 0; at < input.size(); ++at) {
    if (starts_like_recordio(input.subspan(at))) listed.push_back(at);
  }
  listed.push_back(input.size() + 4);
  allow_refusal(
      [&] { check_scan(file, scan_listed_records(file, listed, "index", options, meter).scan); });
  allow_refusal(
      [&] { scan_listed_records(file, read_record_index(file), "index", options, meter); });
  if (std::ssize(listed) <= kMostRecordParts) check_round_trip(input);
}

}  // namespace
}  // namespace paceline::test

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  paceline::test::fuzz({data, size});
  return 0;
}
