// The simulated module's entry. The module stands in for cuDNN and cuBLAS itself, and what it does
// not define is found in the real cuDNN, which it links.

#include <dlfcn.h>

#include "common/base/error.h"
#include "tests/worker/device/cuda/simulation/simulation.h"
#include "worker/device/cuda/open_devices.h"

namespace paceline::simulation {
namespace {

void* this_module() {
  Dl_info info{};
  ::dladdr(reinterpret_cast<void*>(&this_module), &info);
  return ::dlopen(info.dli_fname, RTLD_NOW | RTLD_NOLOAD);
}

std::vector<std::unique_ptr<Device>> open(const GpuOptions& options,
                                          const LibraryOpener& open_library) {
  return cuda::open_devices(options, [open_library](const std::string& name) {
    if (name.starts_with("libnvrtc")) fail("the simulated host has no NVRTC");
    if (!name.starts_with("libcudnn") && !name.starts_with("libcublas")) return open_library(name);
    const bool absent = has(name.starts_with("libcudnn") ? "no-cudnn" : "no-cublas");
    return absent ? open_library(name + "0") : this_module();
  });
}

}  // namespace
}  // namespace paceline::simulation

extern "C" const paceline::GpuModule paceline_gpu_module{paceline::GpuModule::kInterface,
                                                         paceline::simulation::open};
