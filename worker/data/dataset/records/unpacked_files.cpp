#include "worker/data/dataset/records/unpacked_files.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <numeric>
#include <string>

#include "common/base/error.h"
#include "common/base/units.h"
#include "common/files/atomic_file.h"
#include "common/files/input_file.h"
#include "worker/data/dataset/index_cache.h"
#include "worker/data/dataset/records/file_tasks.h"
#include "worker/data/dataset/sample_index.h"
#include "worker/data/formats/gzip_stream.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// A gzip file ends with the checksum and the length of what it holds.
std::string key_of_copy(const InputFile& file) {
  std::string trailer(std::min<std::uint64_t>(file.size(), 8), '\0');
  file.read(file.size() - trailer.size(), std::as_writable_bytes(std::span(trailer)));
  std::error_code ignored;
  return fmt::format("{} {} {} {}", fs::weakly_canonical(file.path(), ignored).native(),
                     file.size(), Stamp::of(file.path()).modified_ns, trailer);
}

// The space that the copies may take, which several threads draw on.
class DiskBudget {
 public:
  DiskBudget(const fs::path& folder, const DataSource& source) : folder_(folder), source_(source) {
    std::error_code unknown;
    free_ = fs::space(folder, unknown).available;
  }

  void check(std::uint64_t bytes) const {
    if (bytes <= free_ / 2) return;
    fail(
        "{} is gzip, and its unpacked copy would take over half of the {} that is free in {}.\n"
        "Unpack the files with gunzip, or set {} to another folder.",
        source_.path, format_bytes(free_), folder_.native(),
        folder_ == source_.index_cache ? "PACELINE_CACHE_DIR" : "TMPDIR");
  }

  void take(std::uint64_t bytes) { check(taken_ += bytes); }

 private:
  const fs::path& folder_;
  const DataSource& source_;
  std::uint64_t free_ = 0;
  std::atomic<std::uint64_t> taken_ = 0;
};

void unpack_file(const fs::path& from, const fs::path& to, std::uint64_t allowance,
                 DiskBudget& budget, ScanMeter& meter) {
  const InputFile file(from);
  GzipStream stream(file, allowance);
  AtomicFile copy(to);
  std::vector<std::uint8_t> block(1 << 20);
  while (const std::size_t count = stream.read_some(block)) {
    meter.reach(stream.position());
    budget.take(count);
    copy.write(std::as_bytes(std::span(block).first(count)));
  }
  copy.commit();
  // Whoever may not read the data may not read its copy.
  std::error_code ignored;
  fs::permissions(to, fs::status(from, ignored).permissions() | fs::perms::owner_read, ignored);
}

// Marks it as used, if it is there.
bool renew_copy(const fs::path& path) {
  ::utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
  return ::access(path.c_str(), R_OK) == 0;
}

}  // namespace

void UnpackedFiles::Remove::operator()(const fs::path* folder) const {
  const std::unique_ptr<const fs::path> owner(folder);
  std::error_code ignored;
  fs::remove_all(*folder, ignored);
}

const fs::path& UnpackedFiles::choose_folder(const DataSource& source) {
  std::error_code ignored;
  fs::create_directories(source.index_cache, ignored);
  if (::access((source.index_cache / "").c_str(), W_OK | X_OK) == 0) return source.index_cache;
  std::string name = fs::temp_directory_path(ignored) / "paceline-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr)
    fail_errno("cannot make {} to unpack {}", name, source.path);
  temporary_.reset(new fs::path(name));
  return *temporary_;
}

UnpackedFiles::UnpackedFiles(const std::vector<fs::path>& files, const DataSource& source)
    : paths_(files) {
  std::vector<std::size_t> packed;
  for (std::size_t i = 0; i < files.size(); ++i) {
    const InputFile file(files[i]);
    if (!is_gzip(file)) continue;
    packed.push_back(i);
    paths_[i] = cache_entry_name(key_of_copy(file), kUnpackedExtension);
  }
  if (packed.empty()) return;
  const std::uint64_t allowance =
      std::max<std::uint64_t>(GzipStream::kAllowance / packed.size(), 1 << 20);
  const fs::path& folder = choose_folder(source);
  const std::string first_name = paths_[packed.front()];
  for (const std::size_t i : packed) paths_[i] = folder / paths_[i];

  const auto is_unpacked = [&](std::size_t i) { return renew_copy(paths_[i]); };
  std::erase_if(packed, is_unpacked);
  if (packed.empty()) return;
  const FileDescriptor lock =
      temporary_ ? FileDescriptor() : lock_cache_entry(source, first_name, "unpack");
  std::erase_if(packed, is_unpacked);
  if (packed.empty()) return;

  remove_unused_entries(folder);
  std::vector<std::uint64_t> sizes;
  sizes.reserve(packed.size());
  for (const std::size_t i : packed) sizes.push_back(Stamp::of(files[i]).size);
  DiskBudget budget(folder, source);
  budget.check(std::reduce(sizes.begin(), sizes.end()));
  const auto unpack = [&](std::size_t at, ScanMeter& meter) {
    unpack_file(files[packed[at]], paths_[packed[at]], allowance, budget, meter);
  };
  run_file_tasks(sizes, unpack, fmt::format("Unpacking {} into {}", source.path, folder.native()),
                 source.progress);
}

}  // namespace paceline
