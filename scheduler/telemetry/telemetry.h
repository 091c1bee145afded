#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace paceline {

inline constexpr const char* kTensorBoardFolder = "tensorboard";

struct TelemetryConfig {
  std::optional<std::uint16_t> metrics_port;  // zero: any free one
  std::string metrics_host;                   // empty: loopback
};

// Shows a running job to other tools: scalars for TensorBoard, and a page for Prometheus. Both
// follow the lines of metrics.jsonl. For one thread at a time.
class Telemetry {
 public:
  // Starts from what the directory's metrics.jsonl holds already, as it does after a resume. Throws
  // Error if it cannot listen on the port.
  Telemetry(const std::filesystem::path& directory, const TelemetryConfig& config);
  Telemetry(const Telemetry&) = delete;
  Telemetry& operator=(const Telemetry&) = delete;
  ~Telemetry();

  // A line that was added to metrics.jsonl.
  void record(std::string_view line);

  // A line in the same form that was not, and is only for Prometheus: a long run writes its
  // accounts more and more rarely.
  void refresh(std::string_view line);

  // The job's totals. Cheap enough for every step.
  void count(std::uint64_t steps, std::uint64_t samples);

  // Such as "http://127.0.0.1:9100/metrics", or empty without a port.
  std::string metrics_url() const;

 private:
  struct State;
  std::unique_ptr<State> state_;
};

}  // namespace paceline
