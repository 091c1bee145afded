#pragma once

#include <filesystem>
#include <fstream>
#include <sstream>
#include <string>

namespace paceline::test {

// All of a file, or "" if it cannot be read.
inline std::string read_text(const std::filesystem::path& path) {
  std::ostringstream text;
  text << std::ifstream(path).rdbuf();
  return text.str();
}

}  // namespace paceline::test
