#pragma once

#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "common/base/clock.h"
#include "worker/device/operations.h"
#include "worker/selftest/device_array.h"

namespace paceline::selftest {

// Seeded operands for one pass of a layer, the same for every device and type.
struct LayerValues {
  LayerValues(const KernelSpec& spec, int samples);

  int live;
  Floats input, addend, weight, bias, mean, variance, output_gradient, earlier_input_gradient;
  std::vector<std::uint8_t> images;
  std::vector<std::int32_t> labels;
  std::vector<std::uint64_t> seeds;
};

// All that a pass writes, by name.
using LayerResults = std::map<std::string, Floats>;

// For each place in a batch, the number of the sample of a LayerValues that lies there.
using SampleOrder = std::vector<int>;

struct LayerTimes {
  Seconds forward;
  Seconds backward;
};

// The operands of one pass of a layer, on a device. It serves one call of `results` or `times`.
class LayerRun {
 public:
  // Gives what the results should hold for an array that has a part for each sample.
  using SampleReader = std::function<Floats(const std::string& name, const DeviceArray& batch)>;

  // Without an order, the batch has each sample of `values` once.
  LayerRun(Device& device, const KernelSpec& spec, const LayerValues& values, bool training,
           SampleOrder order = {});

  // Runs forward, and backward if it is training. What backward may not read is overwritten with
  // NaNs first, as the planner would reuse it. Without a reader, arrays are read whole.
  LayerResults results(Kernel& kernel, const SampleReader& reader = {});

  // By the host's clock, over passes that follow each other without a wait.
  LayerTimes times(Kernel& kernel);

 private:
  template <typename Contents>
  DeviceArray& array(DType type, const Contents& contents);
  void arrange(const DeviceArray& from, DeviceArray& to, std::size_t sample_bytes);
  DeviceArray& samples(const Floats& values);
  template <typename T>
  const T* raw_samples(const std::vector<T>& values);
  void add_gradients(const KernelSpec& spec, const LayerValues& values);
  Seconds time_passes(Kernel& kernel, int passes, bool backward);

  Device* device_;
  Operation operation_;
  DType type_;
  std::size_t distinct_;
  SampleOrder order_;
  bool has_backward_ = false;
  std::deque<DeviceArray> arrays_;
  std::unique_ptr<Stream> stream_;  // after the arrays, so that its work ends before they are freed
  DeviceArray* input_ = nullptr;
  DeviceArray* addend_ = nullptr;
  DeviceArray* output_ = nullptr;
  DeviceArray* metrics_ = nullptr;
  std::map<std::string, const DeviceArray*> sample_gradients_;
  std::map<std::string, const DeviceArray*> parameter_gradients_;
  Pass pass_;
  Operands operands_;
};

}  // namespace paceline::selftest
