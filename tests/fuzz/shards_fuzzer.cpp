// The input as a tar shard, as gzip, as any file that must be named, as rows of CIFAR, and as the
// names of shards. A tar header's checksum is mended, as a search would not hit upon it.

#include <fmt/core.h>
#include <unistd.h>

#include <algorithm>
#include <numeric>
#include <set>
#include <sstream>

#include "tests/fuzz/memory_file.h"
#include "worker/data/dataset/raw/cifar_dataset.h"
#include "worker/data/formats/foreign_files.h"
#include "worker/data/formats/gzip_stream.h"
#include "worker/data/formats/shard_names.h"
#include "worker/data/formats/tar.h"
#include "worker/data/formats/webdataset.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;
using Bytes = std::vector<std::uint8_t>;

Bytes with_tar_checksums(Bytes bytes) {
  for (std::size_t at = 0; at + kTarBlock <= bytes.size(); at += kTarBlock) {
    const std::span block = std::span(bytes).subspan(at, kTarBlock);
    if (block[257] != 'u') continue;
    std::fill_n(&block[148], 8, ' ');
    fmt::format_to(&block[148], "{:06o}", std::accumulate(block.begin(), block.end(), 0U));
  }
  return bytes;
}

void check_tar(const InputFile& file) {
  allow_refusal([&] { is_webdataset(file); });
  ScanMeter meter;
  FileScan scan;
  allow_refusal([&] { scan = scan_webdataset(file, {"input"}, meter); });
  invariant(std::ranges::adjacent_find(scan.offsets, std::greater_equal()) == scan.offsets.end() &&
                std::ranges::is_sorted(scan.gaps, {}, &Gap::offset),
            "records are out of order");
  std::uint64_t lost = 0;
  for (const Gap& gap : scan.gaps) lost += gap.bytes;
  invariant(lost < file.size() + kTarBlock, "more is lost than there was");
  Bytes buffer;
  for (const std::uint64_t offset : scan.offsets) {
    invariant(read_tar_member(file, offset, buffer).size() < file.size() - offset,
              "an image is too long");
  }
}

void check_gzip(const InputFile& file) {
  constexpr std::uint64_t kAllowance = 1 << 16;
  allow_refusal([&] {
    GzipStream stream(file, kAllowance);
    Bytes block(4096);
    std::uint64_t total = 0;
    while (const std::size_t count = stream.read_some(block)) total += count;
    invariant(total <= kAllowance + GzipStream::kMostGrowth * file.size(), "a bomb went off");
    invariant(stream.position() == file.size(), "bytes were ignored");
  });
}

// The reader goes by a file's name, so the input gets one through a link.
void check_cifar(const MemoryFile& input, std::size_t size) {
  const fs::path link = fs::temp_directory_path() / fmt::format("fuzz-cifar-{}.bin", ::getpid());
  if (size < 3073) return;
  fs::remove(link);
  fs::create_symlink(input.path(), link);
  allow_refusal([&] {
    if (!is_cifar_file(link)) return;
    const auto data = open_cifar_dataset({.paths = {link}}, {});
    Bytes buffer;
    invariant(data->size() == size / 3073 && data->classes() <= 100, "rows were ignored");
    invariant(data->read(data->size() - 1, buffer).size() == 3072, "an image has another size");
  });
  fs::remove(link);
}

void check_names(const Bytes& input) {
  std::string text(input.begin(), input.end());
  std::ranges::replace(text, '\0', '\n');  // which no file's name holds
  std::istringstream lines(text);
  std::vector<fs::path> paths;
  for (std::string line; paths.size() < 8 && std::getline(lines, line);) {
    paths.emplace_back(line.substr(0, 255));
    invariant(
        (split_name_of(paths.back()) == SplitName::kNone) ==
            (name_without_split(paths.back()).size() == paths.back().filename().native().size()),
        "a split has no word");
  }
  allow_refusal([&] {
    invariant(missing_shards(paths).size() <= kMostShards, "too many shards are missing");
  });
}

}  // namespace
}  // namespace paceline::test

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  using namespace paceline;
  const test::Bytes bytes = test::with_tar_checksums({data, data + size});
  const test::MemoryFile input(bytes);
  const InputFile file(input.path());
  test::check_tar(file);
  if (is_gzip(file)) test::check_gzip(file);
  test::allow_refusal([&] { refuse_foreign(file); });
  test::check_cifar(input, size);
  test::check_names(bytes);
  return 0;
}
