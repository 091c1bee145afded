#pragma once

// Running a layer on random values while it is prepared, so that whatever a library refuses or gets
// wrong on this card shows before training, when there is still another way.

#include <functional>
#include <limits>
#include <memory>
#include <string>
#include <vector>

#include "worker/device/cuda/cuda_kernel.h"

namespace paceline::cuda {

// A full batch of operands for a layer, and a stream.
class Trial {
 public:
  using Results = std::vector<std::vector<float>>;

  Trial(Gpu& gpu, const KernelSpec& spec);

  // Forward, and backward if the layer trains. Returns a sample of each array that they write.
  Results run(Kernel& kernel);

  // Of the same work. See time_work.
  float time(Kernel& kernel);

 private:
  struct Array {
    Memory memory;
    DType type;
    std::size_t count;
  };

  void* add(std::vector<Array>& list, DType type, std::size_t count);
  void fill(const std::vector<Array>& list, std::uint64_t seed);
  void enqueue(Kernel& kernel);

  Gpu* gpu_;
  bool trains_;
  bool keeps_output_gradient_ = false;  // as the addend's gradient; otherwise it is no result
  Pass pass_;
  std::vector<Array> read_;
  std::vector<Array> written_;
  Operands operands_;
  CudaStream stream_;
};

// The milliseconds that the GPU takes for what `enqueue` puts on the stream: the least of a few
// runs, or of fewer if it is far above `to_beat`.
float time_work(const Gpu& gpu, CudaStream& stream, const std::function<void()>& enqueue,
                float to_beat = std::numeric_limits<float>::infinity());

// Both ends of an array on the GPU. Waits for the stream.
std::vector<float> sample(CudaStream& stream, const void* array, DType type, std::size_t count);
std::size_t sample_size(std::size_t count);
// The element of the array that is at this place in its sample.
std::size_t sampled_element(std::size_t position, std::size_t count);

// Whether they differ only by rounding.
bool agree(const std::vector<float>& ours, const std::vector<float>& theirs);

// Equal for layers that can share their tuning.
std::string tuning_key(const KernelSpec& spec);

// Takes cuDNN's kernel for full batches if it runs, agrees with our own and is faster, and
// otherwise our own. `make_library` may throw Error, or return null if cuDNN has no such kernel.
std::unique_ptr<Kernel> choose(Gpu& gpu, const KernelSpec& spec, std::unique_ptr<Kernel> own,
                               const std::function<std::unique_ptr<Kernel>()>& make_library);

}  // namespace paceline::cuda
