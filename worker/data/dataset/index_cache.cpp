#include "worker/data/dataset/index_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <thread>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "common/base/file_descriptor.h"
#include "common/base/random.h"
#include "common/program/member_config.h"
#include "worker/data/dataset/index_file.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;
using namespace std::chrono_literals;

// A smaller index that was quicker to build is not worth a file.
constexpr std::size_t kLeastSamples = 1000;
constexpr Seconds kLeastBuildTime{0.25};
constexpr auto kLongestUnused = std::chrono::days(30);
constexpr auto kLongestDraft = std::chrono::days(1);
constexpr const char* kExtension = ".index";

bool make_writable(const fs::path& folder) {
  std::error_code ignored;
  fs::create_directories(folder, ignored);
  return ::access(folder.c_str(), W_OK | X_OK) == 0;
}

// Anyone could have made a folder of this name, and filled it.
bool make_private(const fs::path& folder) {
  ::mkdir(folder.c_str(), 0700);
  struct stat status = {};
  return ::lstat(folder.c_str(), &status) == 0 && S_ISDIR(status.st_mode) &&
         status.st_uid == ::geteuid() && (status.st_mode & 0777) == 0700;
}

std::string key_of(const DataFiles& files, const std::vector<fs::path>& inputs) {
  const auto line = [](const fs::path& path) {
    std::error_code error;
    const fs::path real = fs::canonical(path, error);
    return (error ? path : real).native() + '\0';
  };
  std::string key =
      fmt::format("{} {} ", files.format ? files.format->name : "", files.paths.size());
  for (const fs::path& path : files.paths) key += line(path);
  for (const fs::path& path : inputs) key += line(path);
  // Hosts may share a home folder, and each have its own copy of the data under the same path. They
  // must not wait for each other, and replace each other's index.
  return key + fmt::format("{} ", Stamp::of(files.paths.front()).changed_ns);
}

std::uint64_t hash_of(std::string_view text) {
  std::uint64_t hash = 0;
  for (const char letter : text) hash = derive_seed(hash, static_cast<std::uint8_t>(letter));
  return hash;
}

bool is_current(const SampleIndex& index, const DataFiles& files) {
  return std::ranges::all_of(index.segments, [&](const SampleIndex::Segment& segment) {
    return segment.root < files.paths.size() &&
           segment.stamp == Stamp::of(path_of(segment, files.paths));
  });
}

// File times are coarse: a second change within the same tick would leave a stamp as it is. So an
// index is trusted only if its building began after the ticks of all its stamps.
std::chrono::nanoseconds end_of_last_tick(const std::vector<Stamp>& stamps) {
  std::chrono::nanoseconds last{};
  for (const Stamp& stamp : stamps) {
    const std::chrono::nanoseconds changed(stamp.changed_ns);
    last = std::max(last, changed + (changed % 1s == 0s ? 2000ms : 20ms));
  }
  return last;
}

std::chrono::nanoseconds wall_time() { return std::chrono::system_clock::now().time_since_epoch(); }

}  // namespace

std::string cache_entry_name(std::string_view key, std::string_view extension) {
  return fmt::format("{:016x}{}", hash_of(key), extension);
}

// Locks one byte of a file that all entries share.
FileDescriptor lock_cache_entry(const DataSource& source, std::string_view name,
                                std::string_view work) {
  FileDescriptor file(
      ::open((source.index_cache / "lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666));
  struct flock lock = {};
  lock.l_type = F_WRLCK;
  lock.l_start = static_cast<off_t>(hash_of(name) >> 33);
  lock.l_len = 1;
  while (file && ::fcntl(file.get(), F_OFD_SETLK, &lock) != 0 &&
         (errno == EAGAIN || errno == EACCES)) {
    if (source.progress) {
      source.progress(fmt::format("Waiting for another process to {} {}", work, source.path), 0);
    }
    std::this_thread::sleep_for(50ms);
  }
  return file;
}

void remove_unused_entries(const fs::path& folder) {
  std::error_code error;
  for (fs::directory_iterator at(folder, error); !error && at != end(at); at.increment(error)) {
    std::error_code unknown;
    const fs::file_time_type used = at->last_write_time(unknown);
    const std::string name = at->path().filename();
    const bool draft = name.starts_with(".paceline-") && name.ends_with(".tmp");
    if (!unknown && (draft || name.ends_with(kExtension) || name.ends_with(kUnpackedExtension)) &&
        used < fs::file_time_type::clock::now() - (draft ? kLongestDraft : kLongestUnused)) {
      fs::remove(at->path(), unknown);
    }
  }
}

fs::path default_index_cache() {
  if (const std::string chosen = environment_variable("PACELINE_CACHE_DIR"); !chosen.empty()) {
    return chosen;
  }
  for (const auto& [variable, below] :
       {std::pair("XDG_CACHE_HOME", "paceline"), std::pair("HOME", ".cache/paceline")}) {
    const fs::path base = environment_variable(variable);
    if (base.is_absolute() && make_writable(base / below)) return base / below;
  }
  const fs::path last_resort = fmt::format("/var/tmp/paceline-{}", ::geteuid());
  return make_private(last_resort) ? last_resort : fs::path();
}

SampleIndex cached_index(DataFiles& files, const std::vector<fs::path>& inputs,
                         const DataSource& source, const std::function<SampleIndex()>& build) {
  if (source.index_cache.empty()) return build();
  std::string key = key_of(files, inputs) + fmt::format("{} {} ", source.index_path.empty(),
                                                        source.label_index.value_or(-1));
  const fs::path path = source.index_cache / cache_entry_name(key, kExtension);
  std::vector<Stamp> stamps;
  for (const fs::path& input : inputs) {
    const Stamp& stamp = stamps.emplace_back(Stamp::of(input));
    key += fmt::format("{} {} {} ", stamp.size, stamp.modified_ns, stamp.changed_ns);
  }
  const auto read_current = [&] {
    std::optional<SampleIndex> index = read_index_file(path, key);
    if (!index || !is_current(*index, files)) return std::optional<SampleIndex>();
    ::utimensat(AT_FDCWD, path.c_str(), nullptr, 0);
    return index;
  };

  if (std::optional<SampleIndex> index = read_current()) return *std::move(index);
  make_writable(source.index_cache);
  const FileDescriptor lock = lock_cache_entry(source, path.filename().native(), "index");
  if (std::optional<SampleIndex> index = read_current()) return *std::move(index);

  const std::chrono::nanoseconds began = wall_time();
  SampleIndex index = build();
  if (index.offsets.size() < kLeastSamples && wall_time() - began < kLeastBuildTime) return index;
  for (const SampleIndex::Segment& segment : index.segments) stamps.push_back(segment.stamp);
  // A stamp from the future comes from a file server's clock, and says nothing about ours.
  if (const auto safe = end_of_last_tick(stamps); safe > began && safe < wall_time() + 2s) {
    return index;
  }
  try {
    remove_unused_entries(source.index_cache);
    write_index_file(path, key, index);
  } catch (const Error& error) {
    files.warnings.push_back(
        fmt::format("the index of {} will be built again next time: {}. PACELINE_CACHE_DIR "
                    "chooses another folder.",
                    source.path, error.what()));
  }
  return index;
}

}  // namespace paceline
