#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "worker/device/gpu_module.h"
#include "worker/device/operations.h"

namespace paceline::selftest {

struct Options {
  std::vector<int> gpus;  // empty: CPU devices
  int cpu_devices = 1;
  std::vector<DType> types{DType::kFloat32, DType::kBFloat16, DType::kFloat16};
  std::vector<std::string> networks{"resnet50", "alexnet-tv"};  // for real, time and speed
  int batch = 0;              // for those, on each device; 0: each group's default
  int timeout_seconds = 600;  // for one check
  bool one_process = false;
  bool brief = false;  // without the rows that passed
  bool json = false;   // one object a line, in place of the table

  std::size_t devices() const { return gpus.empty() ? cpu_devices : gpus.size(); }
};

// Opens the devices under test when they are first needed.
class TestDevices {
 public:
  explicit TestDevices(const Options& options) : options_(&options) {}

  // As many as the options name, or more if `at_least` says so, which then repeat the first. They
  // last until a call with other arguments.
  std::vector<Device*> open(Tuning tuning, std::size_t at_least = 1);

 private:
  const Options* options_;
  Tuning tuning_ = Tuning::kFastest;
  std::vector<std::unique_ptr<Device>> devices_;
};

struct Outcome {
  enum Status : std::uint8_t {
    kPassed,
    kFailed,
    kSkipped,
    kFellBack,  // right, but a slower way stood in for the intended one
  };

  Status status = kPassed;
  std::string detail;
  std::map<std::string, double> figures;  // the detail's measurements, for programs to read
};

// One row of the table. An exception is a failure.
struct Check {
  std::string group;
  DType type = DType::kFloat32;
  std::string name;
  std::function<Outcome(TestDevices&)> run;
};

// Gathers comparisons of arrays into an outcome that names the worst, or all that are wrong.
class Comparison {
 public:
  // Of the error's length, relative to the expected array's.
  explicit Comparison(double limit) : limit_(limit) {}

  void add(const std::string& name, std::span<const float> got, std::span<const float> expected);
  Outcome outcome(const std::string& note = {}) const;

 private:
  double limit_;
  double worst_ = 0;
  std::string worst_name_;
  std::vector<std::string> faults_;
};

// A skipped outcome that says so.
Outcome unsupported(const Device& device, DType type);

// Adds how the kernel computes. One that is right, but has fallen back, gets that status.
Outcome with_method(Outcome outcome, const Kernel& kernel);

void add_stream_checks(const Options& options, std::vector<Check>& checks);
void add_layer_checks(const Options& options, std::vector<Check>& checks);
void add_network_layer_checks(const Options& options, std::vector<Check>& checks);
void add_reduction_checks(const Options& options, std::vector<Check>& checks);
void add_training_checks(const Options& options, std::vector<Check>& checks);

}  // namespace paceline::selftest
