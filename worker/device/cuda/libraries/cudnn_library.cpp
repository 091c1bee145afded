#include "worker/device/cuda/libraries/cudnn_library.h"

#include <algorithm>
#include <array>
#include <mutex>
#include <optional>

namespace paceline::cuda {
namespace {

std::mutex opening_cudnn;
std::optional<CudnnLibrary> opened_cudnn;

// cuDNN finds NVRTC among pip's wheels, but NVRTC does not find its own built-ins there. Without
// them only the few engines that compile at run time are lost.
void open_nvrtc(const LibraryOpener& open_library) {
  try {
    void* nvrtc =
        open_library(fmt::format("libnvrtc.so.{}", cudnn_library().cudnnGetCudartVersion() / 1000));
    int major = 0;
    int minor = 0;
    find_function<int(int*, int*)>(nvrtc, "NVRTC", "nvrtcVersion")(&major, &minor);
    open_library(fmt::format("libnvrtc-builtins.so.{}.{}", major, minor));
  } catch (const Error&) {
    return;
  }
}

}  // namespace

void open_cudnn(const LibraryOpener& open_library) {
  const std::scoped_lock lock(opening_cudnn);
  if (opened_cudnn) return;
  opened_cudnn = CudnnLibrary{open_library(fmt::format("libcudnn.so.{}", CUDNN_MAJOR))};
  open_nvrtc(open_library);
}

const CudnnLibrary& cudnn_library() {
  invariant(opened_cudnn.has_value(), "cuDNN is opened before it is called");
  return *opened_cudnn;
}

void check(cudnnStatus_t status, const char* call) {
  if (status != CUDNN_STATUS_SUCCESS) fail("{} failed: {}", call, explain(status));
}

std::string explain(cudnnStatus_t status) {
  std::array<char, 400> detail{};
  cudnn_library().cudnnGetLastErrorString(detail.data(), detail.size() - 1);
  std::ranges::replace(detail, '\n', ' ');
  const char* name = cudnn_library().cudnnGetErrorString(status);
  return detail.front() == '\0' ? name : fmt::format("{} ({})", name, detail.data());
}

std::string cudnn_version_text() {
  const std::size_t version = cudnn_library().cudnnGetVersion();
  return fmt::format("{}.{}.{}", version / 10000, version / 100 % 100, version % 100);
}

}  // namespace paceline::cuda
