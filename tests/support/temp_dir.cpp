#include "tests/support/temp_dir.h"

#include <cstdlib>
#include <string>

#include "common/base/error.h"

namespace paceline::test {

TempDir::TempDir() {
  std::string name = std::filesystem::temp_directory_path() / "paceline-test-XXXXXX";
  if (::mkdtemp(name.data()) == nullptr) fail_errno("cannot create {}", name);
  path_ = name;
}

TempDir::~TempDir() {
  std::error_code ignored;
  std::filesystem::remove_all(path_, ignored);
}

}  // namespace paceline::test
