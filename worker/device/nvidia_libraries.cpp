#include "worker/device/nvidia_libraries.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <set>
#include <sstream>
#include <vector>

#include "common/base/error.h"
#include "common/program/member_config.h"
#include "worker/device/library_folder.h"
#include "worker/device/wheel_advice.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

// Python is asked, because only it knows its environment. Empty if there is none.
std::vector<fs::path> python_folders() {
  const char* command = R"(python3 -c 'import sys; print(*sys.path, sep="\n")' 2>/dev/null)";
  const std::unique_ptr<FILE, int (*)(FILE*)> pipe(::popen(command, "re"), ::pclose);
  std::stringstream text;
  std::array<char, 4096> block{};
  while (pipe && std::fgets(block.data(), block.size(), pipe.get()) != nullptr) {
    text << block.data();
  }
  std::vector<fs::path> folders;
  for (std::string line; std::getline(text, line);) {
    // Code is never loaded from wherever the program happens to be started.
    if (line.starts_with('/')) folders.emplace_back(line);
  }
  return folders;
}

// Where this package lies, if it is the Python one, comes before the folders of `python3`.
std::vector<fs::path> package_folders() {
  std::vector<fs::path> folders = python_folders();
  const fs::path package = library_folder().parent_path();
  std::error_code unreadable;
  if (fs::exists(package / "__init__.py", unreadable)) {
    folders.insert(folders.begin(), package.parent_path());
  }
  return folders;
}

std::vector<fs::path> search_folders() {
  std::vector<fs::path> folders;
  for (const char* variable : {"CUDA_HOME", "CONDA_PREFIX"}) {
    const fs::path root = environment_variable(variable);
    if (root.is_absolute()) folders.insert(folders.end(), {root / "lib64", root / "lib"});
  }
  for (const fs::path& packages : package_folders()) {
    std::error_code absent;
    std::set<fs::path> wheels;
    for (const auto& wheel : fs::directory_iterator(packages / "nvidia", absent)) {
      wheels.insert(wheel.path() / "lib");
    }
    folders.insert(folders.end(), wheels.begin(), wheels.end());
  }
  folders.emplace_back("/usr/local/cuda/lib64");
  return folders;
}

[[noreturn]] void fail_missing(const std::string& library) {
  struct Product {
    const char* prefix;
    const char* name;
    const char* wheel;
  };
  for (const Product& product : {Product{"libcudnn", "cuDNN", "nvidia-cudnn"},
                                 Product{"libcublas", "cuBLAS", "nvidia-cudnn"},
                                 Product{"libnccl", "NCCL", "nvidia-nccl"}}) {
    if (!library.starts_with(product.prefix)) continue;
    // cuBLAS's name ends in the version of CUDA that the module was built with.
    const bool tells_cuda = library.starts_with("libcublas.so.");
    const std::string cuda =
        tells_cuda ? library.substr(library.rfind('.') + 1) : std::to_string(PACELINE_CUDA_MAJOR);
    fail(
        "{} is missing: cannot find {}.\nIf it is installed, add its folder to "
        "LD_LIBRARY_PATH.\n{}",
        product.name, library, wheel_advice(fmt::format("{}-cu{}", product.wheel, cuda)));
  }
  fail("cannot find the library {}.\nAdd its folder to LD_LIBRARY_PATH.", library);
}

// A library that is already open serves whoever needs it, wherever it lies. `tried` ends cycles.
void* open_library(const std::string& name, std::set<std::string>& tried) {
  for (;;) {
    if (void* handle = ::dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL)) return handle;
    // The loader starts its complaint with the bare name of what it could not find, and with a path
    // for any other fault.
    const std::string complaint = ::dlerror();
    const std::string missing = complaint.substr(0, complaint.find(':'));
    if (missing.find('/') != std::string::npos || !tried.insert(missing).second) {
      fail("cannot load {}: {}", name, complaint);
    }
    static const std::vector<fs::path> folders = search_folders();
    const auto folder = std::ranges::find_if(folders, [&](const fs::path& candidate) {
      std::error_code unreadable;
      return fs::exists(candidate / missing, unreadable);
    });
    if (folder == folders.end()) fail_missing(missing);
    open_library(*folder / missing, tried);
  }
}

}  // namespace

void* open_with_nvidia_libraries(const std::string& name) {
  std::set<std::string> tried;
  return open_library(name, tried);
}

}  // namespace paceline
