#pragma once

#include <memory>
#include <string>
#include <vector>

#include "worker/device/gpu_module.h"

namespace paceline {

inline constexpr int kMaxDevices = 64;

// Reads a list such as "0,1"; an empty text is an empty list. Throws UsageError that names
// `source`.
std::vector<int> parse_gpu_list(const std::string& source, const std::string& text);

// Loads the CUDA module, from PACELINE_CUDA_MODULE or else from the lib/ of this installation,
// and opens the GPUs. Throws Error that names whatever is missing.
std::vector<std::unique_ptr<Device>> open_gpus(const GpuOptions& options);

}  // namespace paceline
