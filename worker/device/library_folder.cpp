#include "worker/device/library_folder.h"

#include <dlfcn.h>
#include <link.h>

#include "common/program/program.h"

namespace paceline {

// This code is part of a program in bin/, of the library in lib/, or of the Python package that
// holds both folders.
std::filesystem::path library_folder() {
  static const char kHere = 0;
  Dl_info info{};
  void* map = nullptr;
  ::dladdr1(&kHere, &info, &map, RTLD_DL_LINKMAP);
  const char* holder = map == nullptr ? "" : static_cast<const link_map*>(map)->l_name;
  if (*holder == '\0') return program_directory().parent_path() / "lib";
  const std::filesystem::path folder = std::filesystem::weakly_canonical(holder).parent_path();
  return folder.filename() == "lib" ? folder : folder / "lib";
}

}  // namespace paceline
