#include "worker/device/cuda/open_devices.h"

#include <cstdlib>
#include <numeric>
#include <set>
#include <vector>

#include "common/base/units.h"
#include "common/program/member_config.h"
#include "worker/device/cuda/cuda_device.h"
#include "worker/device/cuda/layer_context.h"

namespace paceline::cuda {
namespace {

std::string visibility() {
  const char* visible = std::getenv("CUDA_VISIBLE_DEVICES");
  if (visible == nullptr) return "";
  return fmt::format("\nCUDA_VISIBLE_DEVICES is '{}', and GPUs are numbered from 0 among those.",
                     visible);
}

void require_layer_libraries(const LibraryOpener& open_library) {
  try {
    open_layer_libraries(open_library);
  } catch (const Error& error) {
    int driver = 0;
    cudaDriverGetVersion(&driver);
    if (driver != 0) throw;
    fail("{}\nThis host has no NVIDIA driver either.", error.what());
  }
}

int count_gpus() {
  int count = 0;
  const cudaError_t status = cudaGetDeviceCount(&count);
  if (status == cudaSuccess && count > 0) return count;
  int driver = 0;
  cudaDriverGetVersion(&driver);
  if (driver == 0 || status == cudaErrorStubLibrary) {
    fail(
        "this host has no NVIDIA driver, so it cannot use GPUs.\nInstall one until nvidia-smi "
        "works; a container must be started with access to the GPUs.");
  }
  if (status == cudaErrorInsufficientDriver) {
    fail(
        "the NVIDIA driver supports CUDA {}, and this build needs {}.\nUpdate the driver, or build "
        "with an older CUDA toolkit.",
        cuda_version_text(driver), cuda_version_text(CUDART_VERSION));
  }
  if (status == cudaSuccess || status == cudaErrorNoDevice) {
    fail("the NVIDIA driver finds no GPU.{}", visibility());
  }
  fail("the NVIDIA driver does not start: {}.\nSee whether nvidia-smi works.",
       cudaGetErrorString(status));
}

void require_gpu(int ordinal, int count) {
  if (ordinal < count) return;
  std::string known;
  for (int i = 0; i < count; ++i) known += fmt::format("\n  {}: {}", i, properties_of(i).name);
  fail("there is no GPU {}. This host has {}:{}{}", ordinal, format_count(count, "GPU"), known,
       visibility());
}

// Copies pass between the first GPU and each other one. Without access they go through the host, so
// a refusal costs only speed.
void enable_peer_access(int from, int to) {
  int possible = 0;
  PACELINE_CALL(cudaDeviceCanAccessPeer, &possible, from, to);
  if (possible == 0) return;
  PACELINE_CALL(cudaSetDevice, from);
  cudaDeviceEnablePeerAccess(to, 0);
}

// Some hosts advertise peer access and then lose the data without an error, as behind an IOMMU.
void require_copies(Device& from, Device& to) {
  constexpr std::size_t kCount = std::size_t{1} << 16;
  constexpr std::size_t kBytes = kCount * sizeof(std::uint32_t);
  std::vector<std::uint32_t> sent(kCount);
  std::vector<std::uint32_t> arrived(kCount);
  std::iota(sent.begin(), sent.end(), 1);
  const Memory source = from.allocate(kBytes);
  const Memory target = to.allocate(kBytes);
  const std::unique_ptr<Stream> sender = from.make_stream();
  const std::unique_ptr<Stream> receiver = to.make_stream();
  sender->copy(sent.data(), source.get(), kBytes);
  sender->synchronize();
  receiver->zero(target.get(), kBytes);
  receiver->copy(source.get(), target.get(), kBytes);
  receiver->copy(target.get(), arrived.data(), kBytes);
  receiver->synchronize();
  if (arrived == sent) return;
  fail(
      "a copy from {} to {} arrived wrong, so this host's direct access between GPUs is "
      "broken.\nSet PACELINE_PEER_ACCESS=0, or switch off its IOMMU or PCIe ACS.",
      from.name(), to.name());
}

}  // namespace

std::vector<std::unique_ptr<Device>> open_devices(const GpuOptions& options,
                                                  const LibraryOpener& open_library) {
  if (options.computes_layers) require_layer_libraries(open_library);
  const int count = count_gpus();
  for (const int ordinal : options.ordinals) require_gpu(ordinal, count);
  std::vector<std::unique_ptr<Device>> devices;
  for (const int ordinal : options.ordinals) {
    devices.push_back(make_device(ordinal, options, open_library));
  }
  if (environment_variable("PACELINE_PEER_ACCESS") == "0") return devices;
  for (const int ordinal : std::set(options.ordinals.begin(), options.ordinals.end())) {
    if (ordinal == options.ordinals.front()) continue;
    enable_peer_access(options.ordinals.front(), ordinal);
    enable_peer_access(ordinal, options.ordinals.front());
  }
  for (std::size_t index = 1; index < devices.size(); ++index) {
    require_copies(*devices.front(), *devices[index]);
    require_copies(*devices[index], *devices.front());
  }
  return devices;
}

}  // namespace paceline::cuda
