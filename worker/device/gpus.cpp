#include "worker/device/gpus.h"

#include <dlfcn.h>

#include <filesystem>

#include "common/base/error.h"
#include "common/program/command_line.h"
#include "common/program/member_config.h"
#include "worker/device/library_folder.h"
#include "worker/device/nvidia_libraries.h"

namespace paceline {
namespace {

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
  void* library = open_with_nvidia_libraries(path);
  const auto* module = static_cast<const GpuModule*>(::dlsym(library, kGpuModuleSymbol));
  if (module == nullptr || module->interface != GpuModule::kInterface) {
    fail("{} is not the CUDA module of this version of Paceline", path.string());
  }
  return module->open(options, open_with_nvidia_libraries);
}

}  // namespace paceline
