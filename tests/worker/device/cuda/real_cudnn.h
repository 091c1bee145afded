#pragma once

#include "worker/device/cuda/libraries/cudnn_library.h"
#include "worker/device/nvidia_libraries.h"

namespace paceline::cuda {

// Opens the cuDNN that a program would find, or else the one of this build. Returns its version.
inline std::size_t open_real_cudnn() {
  open_cudnn([](const std::string& name) {
    try {
      return open_with_nvidia_libraries(name);
    } catch (const Error&) {
      if (!name.starts_with("libcudnn")) throw;
      return open_with_nvidia_libraries(BUILT_CUDNN);
    }
  });
  return cudnn_library().cudnnGetVersion();
}

}  // namespace paceline::cuda
