#include "worker/selftest/check.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "common/base/error.h"
#include "common/files/host_resources.h"
#include "worker/device/cpu/cpu_device.h"
#include "worker/device/gpus.h"

namespace paceline::selftest {

std::vector<Device*> TestDevices::open(Tuning tuning, std::size_t at_least) {
  const std::size_t count = std::max(options_->devices(), at_least);
  if (tuning != tuning_ || count != devices_.size()) {
    devices_.clear();
    tuning_ = tuning;
    if (std::vector<int> ordinals = options_->gpus; !ordinals.empty()) {
      ordinals.resize(count, options_->gpus.front());
      devices_ = open_gpus({.ordinals = ordinals, .tuning = tuning, .computes_layers = true});
    }
    const int threads = std::max(available_cores() / static_cast<int>(count), 1);
    while (devices_.size() < count) {
      devices_.push_back(make_cpu_device({static_cast<int>(devices_.size()), threads}));
    }
  }
  std::vector<Device*> devices;
  for (const auto& device : devices_) devices.push_back(device.get());
  return devices;
}

void Comparison::add(const std::string& name, std::span<const float> got,
                     std::span<const float> expected) {
  invariant(got.size() == expected.size(), "compared arrays have one length");
  double size = 0;
  double squares = 0;
  double largest = 0;
  std::size_t position = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    const double distance =
        std::isfinite(got[i]) ? std::abs(double{got[i]} - expected[i]) : HUGE_VAL;
    size += double{expected[i]} * expected[i];
    squares += distance * distance;
    if (distance > largest) {
      largest = distance;
      position = i;
    }
  }
  const double error = std::sqrt(size > 0 ? squares / size : squares);
  if (const bool within = error <= limit_; !within) {
    faults_.push_back(fmt::format("{} is off by {:.1e}, most at {} of {}: {:.6g} for {:.6g}", name,
                                  error, position, got.size(), got[position], expected[position]));
  } else if (error > worst_) {
    worst_ = error;
    worst_name_ = name;
  }
}

Outcome Comparison::outcome(const std::string& note) const {
  const std::string tail = note.empty() ? "" : "; " + note;
  if (!faults_.empty()) {
    return {Outcome::kFailed,
            fmt::format("{}; the limit is {:.0e}{}", fmt::join(faults_, "; "), limit_, tail)};
  }
  if (worst_ == 0) return {Outcome::kPassed, "exact" + tail};
  return {Outcome::kPassed, fmt::format("{:.1e} in {}{}", worst_, worst_name_, tail)};
}

Outcome unsupported(const Device& device, DType type) {
  return {Outcome::kSkipped, fmt::format("{} has no {}", device.name(), name_of(type))};
}

Outcome with_method(Outcome outcome, const Kernel& kernel) {
  const std::string method = kernel.method();
  const std::string fallback = kernel.fallback();
  if (!method.empty()) outcome.detail += "; " + method;
  if (fallback.empty()) return outcome;
  if (method.find(fallback) == std::string::npos) outcome.detail += "; " + fallback;
  if (outcome.status == Outcome::kPassed) outcome.status = Outcome::kFellBack;
  return outcome;
}

}  // namespace paceline::selftest
