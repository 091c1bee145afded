#include "worker/data/formats/unused_files.h"

#include <fmt/core.h>

#include "common/base/units.h"

namespace paceline {

void UnusedFiles::add(std::string name) {
  ++count;
  if (named.size() < kMostNamed) named.push_back(std::move(name));
}

void UnusedFiles::add(const UnusedFiles& others) {
  for (const std::string& name : others.named) add(name);
  count += others.count - others.named.size();
}

std::string UnusedFiles::describe(std::string_view noun) const {
  std::vector<std::string> parts = named;
  if (count > named.size()) parts.push_back(fmt::format("{} more", count - named.size()));
  return fmt::format("{}: {}", format_count(count, noun), format_list(parts));
}

}  // namespace paceline
