#include "scheduler/checkpoint/tables/table_chain.h"

#include <sys/stat.h>

#include <algorithm>

#include "scheduler/checkpoint/tables/table_file.h"

namespace paceline {

FileVersion version_of(int folder, const std::filesystem::path& path) {
  struct stat status {};
  if (::fstatat(folder, path.c_str(), &status, 0) != 0) return {};
  return {status.st_ino, static_cast<std::uint64_t>(status.st_size),
          std::int64_t{status.st_mtim.tv_sec} * 1'000'000'000 + status.st_mtim.tv_nsec};
}

std::uint64_t TableChain::bytes() const {
  std::uint64_t bytes = 0;
  for (const File& file : files) bytes += file.checksum.bytes;
  return bytes;
}

bool TableChain::should_end(std::span<const ManifestTable> now, std::uint64_t room,
                            bool hurried) const {
  constexpr std::size_t kUsualFiles = 32;
  constexpr std::size_t kMostFiles = 100;  // a resume keeps them all open
  const std::uint64_t whole = whole_bytes(now);
  // A disk that is too full for all rows may still take those that have changed.
  if (room < whole) return files.size() >= kMostFiles;
  // Only a whole file lets the others go, so one more must not take the room for that.
  if (room < 2 * whole) return true;
  if (hurried) return files.size() >= kMostFiles || bytes() > 3 * whole;
  return files.size() >= kUsualFiles || bytes() > whole / 2 * 3;
}

const ManifestTable* TableChain::base_of(const ManifestTable& now) const {
  const auto base = std::ranges::find(tables, now.name, &ManifestTable::name);
  // Only the rows that travel are inspected, so the others must be known to be finite.
  const bool fits = base != tables.end() && base->nonfinite == 0 && base->version <= now.version &&
                    base->least_version <= now.least_version &&
                    base->state_shape() == now.state_shape();
  return fits ? &*base : nullptr;
}

}  // namespace paceline
