#include "worker/data/dataset/index_file.h"

#include <type_traits>

#include "common/base/error.h"
#include "common/base/random.h"
#include "common/files/atomic_file.h"
#include "common/files/crc32c.h"
#include "common/files/input_file.h"

namespace paceline {
namespace {

// Change the number with the layout, or with what a scan finds.
const std::string kVersion = "paceline index 6\n";

class Writer {
 public:
  explicit Writer(const std::filesystem::path& path) : file_(path) {}

  void bytes(std::span<const std::byte> from) {
    checksum_ = derive_seed(checksum_, crc32c(from));
    if (pending_.size() + from.size() > kBlockBytes) flush();
    if (from.size() > kBlockBytes) return file_.write(from);
    pending_.insert(pending_.end(), from.begin(), from.end());
  }

  template <typename Items>
  void count(const Items& items) {
    const std::uint64_t size = items.size();
    bytes(std::as_bytes(std::span(&size, 1)));
  }

  void finish() {
    flush();
    file_.write(std::as_bytes(std::span(&checksum_, 1)));
    file_.commit();
  }

 private:
  static constexpr std::size_t kBlockBytes = 1 << 16;

  void flush() {
    file_.write(pending_);
    pending_.clear();
  }

  AtomicFile file_;
  std::vector<std::byte> pending_;
  std::uint64_t checksum_ = 0;
};

class Reader {
 public:
  explicit Reader(const std::filesystem::path& path) : file_(path) {}

  void bytes(std::span<std::byte> to) {
    file_.read(at_, to);
    at_ += to.size();
    checksum_ = derive_seed(checksum_, crc32c(to));
  }

  template <typename Items>
  void count(Items& items) {
    std::uint64_t size = 0;
    bytes(std::as_writable_bytes(std::span(&size, 1)));
    const std::uint64_t least_bytes = std::min<std::size_t>(sizeof(items[0]), sizeof(size));
    if (size > (file_.size() - at_) / least_bytes) fail("a count is beyond the file");
    items.resize(size);
  }

  bool checksum_holds() const {
    std::uint64_t stored = 0;
    file_.read(at_, std::as_writable_bytes(std::span(&stored, 1)));
    return stored == checksum_;
  }

 private:
  InputFile file_;
  std::uint64_t at_ = 0;
  std::uint64_t checksum_ = 0;
};

// The layout, stated once for both ways. For a Writer the values are const.
template <typename Archive, typename Text, typename Index>
void transfer(Archive& archive, Text& key, Index& index) {
  const auto flat = [&](auto items) {
    if constexpr (std::is_const_v<Index>) {
      archive.bytes(std::as_bytes(items));
    } else {
      archive.bytes(std::as_writable_bytes(items));
    }
  };
  const auto values = [&](auto&... value) { (flat(std::span(&value, 1)), ...); };
  const auto array = [&](auto& items) {
    archive.count(items);
    flat(std::span(items));
  };
  array(key);
  archive.count(index.segments);
  for (auto& segment : index.segments) {
    values(segment.root, segment.stamp, segment.end);
    array(segment.below);
    archive.count(segment.gaps);
    for (auto& gap : segment.gaps) {
      values(gap.offset, gap.bytes, gap.records, gap.cut);
      array(gap.reason);
    }
  }
  archive.count(index.class_names);
  for (auto& name : index.class_names) array(name);
  values(index.unlisted, index.unused.count);
  archive.count(index.unused.named);
  for (auto& name : index.unused.named) array(name);
  archive.count(index.damaged);
  for (auto& damage : index.damaged) {
    array(damage.location);
    array(damage.reason);
    values(damage.samples);
  }
  archive.count(index.warnings);
  for (auto& warning : index.warnings) array(warning);
  array(index.offsets);
  array(index.labels);
  array(index.names);
}

}  // namespace

void write_index_file(const std::filesystem::path& path, const std::string& key,
                      const SampleIndex& index) {
  Writer writer(path);
  const std::string versioned = kVersion + key;
  transfer(writer, versioned, index);
  writer.finish();
}

std::optional<SampleIndex> read_index_file(const std::filesystem::path& path,
                                           const std::string& key) {
  try {
    Reader reader(path);
    std::string versioned;
    SampleIndex index;
    transfer(reader, versioned, index);
    if (reader.checksum_holds() && versioned == kVersion + key) return index;
    return std::nullopt;
  } catch (const Error&) {
    return std::nullopt;
  }
}

}  // namespace paceline
