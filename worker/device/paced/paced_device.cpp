#include "worker/device/paced/paced_device.h"

#include <algorithm>
#include <thread>
#include <utility>
#include <vector>

#include "common/base/error.h"
#include "common/base/mapping.h"
#include "common/base/random.h"
#include "common/tensor/update_kernels.h"
#include "worker/device/cpu/cpu_stream.h"
#include "worker/device/operations.h"
#include "worker/device/paced/pacer.h"

namespace paceline {
namespace {

// Gradients are copied from a table that fits the cache, so that they cost little more than a
// real device's transfer would.
class Noise {
 public:
  Noise() : unit_(kSize), scaled_(kSize) {
    Random random(0);
    for (float& value : unit_) value = static_cast<float>(random.uniform(-1, 1));
  }

  void fill(std::span<float> values, float amplitude, Random& random) {
    if (std::exchange(amplitude_, amplitude) != amplitude) {
      std::ranges::transform(unit_, scaled_.begin(), [=](float unit) { return unit * amplitude; });
    }
    for (std::size_t at = 0; at < values.size(); at += kSize / 2) {
      const std::size_t count = std::min(kSize / 2, values.size() - at);
      copy_streaming({&scaled_[random.below(kSize / 2)], count}, &values[at]);
    }
  }

 private:
  static constexpr std::size_t kSize = std::size_t{1} << 15;

  std::vector<float> unit_;
  std::vector<float> scaled_;
  float amplitude_ = 0;
};

// What the kernels of one device share. The last two belong to their stream's thread.
struct Pace {
  double samples_per_second = 1;
  std::map<std::uint64_t, double> changes;
  std::uint64_t passes = 0;  // of training
  double multiply_adds = 0;  // of all the kernels that exist
  Pacer pacer;
  Noise noise;
};

class PacedKernel final : public Kernel {
 public:
  PacedKernel(const KernelSpec& spec, Pace& pace, std::uint64_t number)
      : pace_(&pace),
        number_(number),
        multiply_adds_(multiply_adds(spec.operation, spec.input)),
        counts_(count_operands(spec.operation, spec.input)),
        is_loss_(std::holds_alternative<SoftmaxLoss>(spec.operation)) {
    pace_->multiply_adds += multiply_adds_;
  }
  PacedKernel(const PacedKernel&) = delete;
  PacedKernel& operator=(const PacedKernel&) = delete;
  ~PacedKernel() override { pace_->multiply_adds -= multiply_adds_; }

  void forward(Stream& stream, const Operands& /*operands*/, const Pass& pass) override {
    if (number_ == 0 && pass.training) {
      const auto change = pace_->changes.find(pace_->passes++);
      if (change != pace_->changes.end()) pace_->samples_per_second = change->second;
    }
    if (is_loss_) stream.zero(pass.metrics, sizeof(BatchMetrics));
    if (multiply_adds_ > 0) occupy(stream, share_of(pass) / 3, [] {});
  }

  void backward(Stream& stream, const Operands& operands, const Pass& pass) override {
    if (counts_.weights + counts_.biases == 0) return;
    occupy(stream, share_of(pass) * 2 / 3,
           [this, gradients = operands.gradients, pass] { invent(gradients, pass); });
  }

 private:
  Seconds share_of(const Pass& pass) const {
    if (multiply_adds_ == 0) return {};
    return Seconds(pass.live / pace_->samples_per_second * multiply_adds_ / pace_->multiply_adds);
  }

  template <typename Work>
  void occupy(Stream& stream, Seconds duration, Work work) {
    dynamic_cast<cpu::CpuStream&>(stream).enqueue([this, duration, work, queued = Clock::now()] {
      const Time due = pace_->pacer.begin(queued, Clock::now(), duration);
      work();
      std::this_thread::sleep_for(due - Clock::now());
      pace_->pacer.end(Clock::now());
    });
  }

  void invent(const ParameterPointers& gradients, const Pass& pass) const {
    constexpr float kAmplitude = 1e-3F;
    const float amplitude = kAmplitude * pass.gradient_scale * static_cast<float>(pass.live);
    Random random(derive_seed(pass.sample_seeds[0], number_));
    pace_->noise.fill({gradients.weight, counts_.weights}, amplitude, random);
    pace_->noise.fill({gradients.bias, counts_.biases}, amplitude, random);
    if (!counts_.statistics) return;
    std::fill_n(gradients.mean, counts_.biases, 0.0F);
    std::fill_n(gradients.variance, counts_.biases, pass.statistics_scale);
  }

  Pace* pace_;
  std::uint64_t number_;
  double multiply_adds_;
  OperandCounts counts_;
  bool is_loss_;
};

class PacedDevice final : public Device, private Operations {
 public:
  PacedDevice(double samples_per_second, std::map<std::uint64_t, double> changes)
      : pace_{samples_per_second, std::move(changes)} {}

  std::string name() const override { return "paced"; }
  std::string description() const override {
    return fmt::format("paced at {:g} samples/sec, with no arithmetic", pace_.samples_per_second);
  }
  bool shares_host_memory() const override { return true; }

  // Activations are never touched, so a batch may be larger than this host could hold.
  Memory allocate(std::size_t bytes) override {
    auto mapping = std::make_shared<Mapping>(Mapping::anonymous(bytes));
    return {mapping->bytes().data(), [mapping](std::byte*) { *mapping = {}; }};
  }

  Memory pin(std::span<std::byte> host) override {
    return {host.data(), [](std::byte*) {}};
  }

  std::unique_ptr<Stream> make_stream() override {
    return std::make_unique<cpu::CpuStream>(CpuDeviceOptions{});
  }

  std::unique_ptr<Event> make_event() override { return cpu::make_event(); }
  Operations& operations() override { return *this; }

 private:
  bool computes_in(DType /*type*/) const override { return true; }

  std::unique_ptr<Kernel> prepare(const KernelSpec& spec) override {
    return std::make_unique<PacedKernel>(spec, pace_, prepared_++);
  }

  Pace pace_;
  std::uint64_t prepared_ = 0;
};

}  // namespace

std::unique_ptr<Device> make_paced_device(double samples_per_second,
                                          std::map<std::uint64_t, double> changes) {
  invariant(samples_per_second > 0, "a paced device needs a rate");
  return std::make_unique<PacedDevice>(samples_per_second, std::move(changes));
}

}  // namespace paceline
