#include "worker/device/cuda/cuda_device.h"

#include <algorithm>
#include <set>
#include <utility>

#include "common/base/units.h"
#include "common/program/console.h"
#include "common/program/member_config.h"
#include "worker/device/cuda/allocation_bounds.h"
#include "worker/device/cuda/cuda_kernel.h"
#include "worker/device/cuda/nccl_group.h"

namespace paceline::cuda {
namespace {

class CudaDevice final : public Device, private Operations {
 public:
  CudaDevice(int ordinal, const GpuOptions& options, LibraryOpener open_library)
      : gpu_(ordinal, options.tuning),
        open_library_(std::move(open_library)),
        names_cudnn_(options.computes_layers) {
    // Two persistent kernels on one GPU might starve each other. And one waits until no kernel of
    // NCCL is running, which its trial cannot time, and which ends the overlap with backward.
    gpu_.allows_persistent = options.tuning == Tuning::kLibrary
                                 ? std::ranges::count(options.ordinals, ordinal) == 1
                                 : options.ordinals.size() == 1;
    require_kernels();
    if (options.computes_layers) gpu_.open_layers(open_library_);
  }

  std::string name() const override { return gpu_.name(); }

  std::string description() const override {
    const cudaDeviceProp& card = gpu_.properties;
    int driver = 0;
    PACELINE_CALL(cudaDriverGetVersion, &driver);
    return fmt::format("{} ({}, sm_{}{}, {}; CUDA {} on a driver for {}{})", name(), card.name,
                       card.major, card.minor, format_bytes(card.totalGlobalMem),
                       cuda_version_text(CUDART_VERSION), cuda_version_text(driver),
                       names_cudnn_ ? ", cuDNN " + cudnn_version_text() : "");
  }

  std::string pci_address() const override {
    const cudaDeviceProp& card = gpu_.properties;
    return fmt::format("{:04x}:{:02x}:{:02x}.0", card.pciDomainID, card.pciBusID, card.pciDeviceID);
  }

  bool shares_host_memory() const override { return false; }
  std::optional<std::uint64_t> free_bytes() const override { return gpu_.free_bytes(); }
  Memory allocate(std::size_t bytes) override { return gpu_.allocate(bytes); }

  bool in_one_allocation(const void* first, std::size_t bytes) const override {
    return AllocationBounds::all().in_one_block(first, bytes);
  }

  // Pinned for every GPU. Where the system refuses, CUDA stages the copies through a pinned buffer
  // of its own, which is slower but as right.
  Memory pin(std::span<std::byte> host) override {
    if (host.empty()) return nullptr;
    gpu_.select();
    const cudaError_t status = cudaHostRegister(host.data(), host.size(), cudaHostRegisterPortable);
    if (status == cudaSuccess) {
      AllocationBounds::all().add(host.data(), host.size());
      return {host.data(), [ordinal = gpu_.ordinal, bytes = host.size()](std::byte* memory) {
                AllocationBounds::all().remove(memory, bytes);
                cudaSetDevice(ordinal);
                cudaHostUnregister(memory);
              }};
    }
    std::call_once(warned_, [&] {
      warn(fmt::format("cannot pin {} of host memory, so copies to and from {} will be slower: {}",
                       format_bytes(host.size()), name(), cudaGetErrorString(status)));
    });
    return nullptr;
  }

  std::unique_ptr<Stream> make_stream() override { return std::make_unique<CudaStream>(gpu_); }
  std::unique_ptr<Stream> make_urgent_stream() override {
    return std::make_unique<CudaStream>(gpu_, true);
  }
  std::unique_ptr<Event> make_event() override { return std::make_unique<CudaEvent>(gpu_); }

  std::unique_ptr<DeviceGroup> make_group(std::span<Device* const> members) override {
    std::vector<Gpu*> gpus;
    std::set<int> ordinals;
    for (Device* member : members) {
      auto* device = dynamic_cast<CudaDevice*>(member);
      // NCCL refuses the same GPU twice.
      if (device == nullptr || !ordinals.insert(device->gpu_.ordinal).second) return nullptr;
      gpus.push_back(&device->gpu_);
    }
    // NCCL does not promise the order in which it adds.
    if (gpu_.tuning == Tuning::kDeterministic) return nullptr;
    if (environment_variable("PACELINE_NCCL") == "0") return nullptr;
    // NCCL would switch peer access on, for our copies too.
    if (environment_variable("PACELINE_PEER_ACCESS") == "0" &&
        environment_variable("NCCL_P2P_DISABLE") != "1") {
      return nullptr;
    }
    try {
      return make_nccl_group(gpus, open_library_);
    } catch (const Error& error) {
      warn(fmt::format("the GPUs exchange by peer copies instead of NCCL: {}", error.what()));
      return nullptr;
    }
  }

  Operations& operations() override { return *this; }

 private:
  void require_kernels() {
    const Memory word = gpu_.allocate(sizeof(float));
    CudaStream stream(gpu_);
    const cudaError_t status = launch(stream.handle(), kernels::FillRandom{{1}, word.get()});
    if (status != cudaSuccess) {
      const cudaDeviceProp& card = gpu_.properties;
      fail("{} cannot run this build's kernels: {}.\n{}", description(), cudaGetErrorString(status),
           gpu_.before_turing()
               ? "Cards before Turing need a build with CUDA 12."
               : fmt::format("Update the driver, or build with -DPACELINE_CUDA_ARCHITECTURES={}{}.",
                             card.major, card.minor));
    }
    stream.synchronize();
  }

  bool computes_in(DType type) const override {
    return type != DType::kBFloat16 || gpu_.properties.major >= 8;
  }

  std::unique_ptr<Kernel> prepare(const KernelSpec& spec) override {
    if (!computes_in(spec.type)) {
      fail("{} ({}) cannot compute in bfloat16, which came with Ampere.\nUse --dtype float16.",
           name(), gpu_.properties.name);
    }
    const std::string layer = summarize(spec.operation, spec.input);
    if (std::max(spec.input.size(), spec.output.size()) > kMostElements / spec.batch ||
        count_operands(spec.operation, spec.input).weights > kMostElements) {
      fail(
          "with a batch of {}, the layer '{}' has an array of more than {} elements, which is the "
          "limit on a GPU.\nLower --batch-size or --image-shape.",
          spec.batch, layer, kMostElements);
    }
    const std::scoped_lock lock(preparing_);
    gpu_.open_layers(open_library_);
    gpu_.select();
    try {
      return std::visit([&](const auto& op) { return make_kernel(gpu_, op, spec); },
                        spec.operation);
    } catch (const Error& error) {
      fail("cannot prepare the layer '{}' for a batch of {}: {}", layer, spec.batch, error.what());
    }
  }

  Gpu gpu_;
  LibraryOpener open_library_;
  bool names_cudnn_;
  std::mutex preparing_;
  std::once_flag warned_;
};

}  // namespace

std::string cuda_version_text(int version) {
  return fmt::format("{}.{}", version / 1000, version % 1000 / 10);
}

std::unique_ptr<Device> make_device(int ordinal, const GpuOptions& options,
                                    LibraryOpener open_library) {
  return std::make_unique<CudaDevice>(ordinal, options, std::move(open_library));
}

}  // namespace paceline::cuda
