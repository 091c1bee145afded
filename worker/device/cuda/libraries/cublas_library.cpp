#include "worker/device/cuda/libraries/cublas_library.h"

#include <mutex>
#include <optional>

namespace paceline::cuda {
namespace {

std::mutex opening_cublas;
std::optional<CublasLibrary> opened_cublas;

}  // namespace

void open_cublas(const LibraryOpener& open_library) {
  const std::scoped_lock lock(opening_cublas);
  if (opened_cublas) return;
  opened_cublas = CublasLibrary{open_library(fmt::format("libcublas.so.{}", CUBLAS_VER_MAJOR))};
}

const CublasLibrary& cublas_library() {
  invariant(opened_cublas.has_value(), "cuBLAS is opened before it is called");
  return *opened_cublas;
}

void check(cublasStatus_t status, const char* call) {
  if (status == CUBLAS_STATUS_SUCCESS) return;
  fail("{} failed: {}", call, cublas_library().cublasGetStatusName(status));
}

}  // namespace paceline::cuda
