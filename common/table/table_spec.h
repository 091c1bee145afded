#pragma once

#include <cstdint>
#include <optional>
#include <string>

namespace paceline {

// A row always fits one frame.
inline constexpr std::uint32_t kMostTableWidth = 16'384;

// What a table is, for as long as it lives.
struct TableSpec {
  std::optional<std::uint64_t> rows;  // its ids are below this; none: it grows, and takes any id
  std::uint32_t width = 0;
  // A growing table makes an id's row in the update that names it for this many'th time. Until
  // then the id reads as zeros, and its gradients are dropped.
  std::uint32_t admit_after = 1;
  // Bytes of a growing table over all servers, without backups. Beyond it, the rows go that have
  // had no update for longest. Zero: no limit.
  std::uint64_t memory_limit = 0;

  bool operator==(const TableSpec&) const = default;
};

// What is wrong with it, or nothing.
std::string find_flaw(const TableSpec& spec);
// Throws UsageError, which names the table.
void validate(const TableSpec& spec, const std::string& name);

}  // namespace paceline
