#pragma once

// Short files that people write by hand.

#include <cstddef>
#include <filesystem>
#include <string>
#include <string_view>

namespace paceline {

// All of a file or a pipe. Throws Error, which calls it `what`, beyond `limit` bytes.
std::string read_small_file(const std::filesystem::path& path, std::size_t limit,
                            std::string_view what);

}  // namespace paceline
