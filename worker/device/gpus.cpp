#include "worker/device/gpus.h"

#include <dlfcn.h>
#include <link.h>

#include <filesystem>

#include "common/command_line.h"
#include "common/error.h"
#include "common/program.h"
#include "worker/device/nvidia_libraries.h"

namespace paceline {
namespace {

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

std::filesystem::path find_module() {
  if (const std::string chosen = environment_variable("PACELINE_CUDA_MODULE"); !chosen.empty()) {
    if (!std::filesystem::is_regular_file(chosen)) {
      fail("PACELINE_CUDA_MODULE names {}, which is not a file", chosen);
    }
    return std::filesystem::absolute(chosen);
  }
  auto path = library_folder() / "libpaceline-cuda.so";
  if (!std::filesystem::exists(path)) {
    fail(
        "this build has no GPU back end: {} is missing.\nInstall the CUDA toolkit and cuDNN 9, and "
        "build again.",
        path.string());
  }
  return path;
}

}  // namespace

std::vector<int> parse_gpu_list(const std::string& source, const std::string& text) {
  constexpr Bounds kOrdinals{0, 1023};
  std::vector<int> ordinals;
  for (const std::string& word : split_list(text)) {
    ordinals.push_back(static_cast<int>(parse_number(source, word, true, kOrdinals)));
  }
  if (ordinals.size() > kMaxDevices) {
    fail<UsageError>("{} names {} GPUs; the limit is {}", source, ordinals.size(), kMaxDevices);
  }
  return ordinals;
}

std::vector<std::unique_ptr<Device>> open_gpus(const GpuOptions& options) {
  const std::filesystem::path path = find_module();
  void* library = nullptr;
  try {
    library = open_with_nvidia_libraries(path);
  } catch (const Error& error) {
    if (::dlopen("libcuda.so.1", RTLD_LAZY) != nullptr) throw;
    fail("{}\nThis host has no NVIDIA driver either.", error.what());
  }
  const auto* module = static_cast<const GpuModule*>(::dlsym(library, kGpuModuleSymbol));
  if (module == nullptr || module->interface != GpuModule::kInterface) {
    fail("{} is not the CUDA module of this version of Paceline", path.string());
  }
  return module->open(options, open_with_nvidia_libraries);
}

}  // namespace paceline
