#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace paceline {

// Files and folders that lie with a data set, and are plainly none of its samples.
struct UnusedFiles {
  static constexpr std::size_t kMostNamed = 5;

  std::uint64_t count = 0;
  std::vector<std::string> named;  // the first of them

  void add(std::string name);
  void add(const UnusedFiles& others);

  // Such as "7 files: a, b, c, d, e and 2 more". There is at least one.
  std::string describe(std::string_view noun = "file") const;
};

}  // namespace paceline
