#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <string_view>

namespace paceline {

// Shows a run beyond its log: in TensorBoard, to Prometheus, and as report.html. All three follow
// the lines of metrics.jsonl. This base shows nothing, so a program that does not call
// make_telemetry links no HTML and no HTTP server. For one thread at a time.
class Telemetry {
 public:
  virtual ~Telemetry() = default;

  // Comes first. Starts from what the directory's metrics.jsonl holds already, as it does after a
  // resume. Throws Error if it cannot listen on the port.
  virtual void open(const std::filesystem::path& /*directory*/) {}

  // Such as "http://127.0.0.1:9100/metrics", or empty without a port.
  virtual std::string metrics_url() const { return ""; }

  // A line that was added to metrics.jsonl.
  virtual void record(std::string_view /*line*/) {}

  // A line in the same form that was not, and is only for Prometheus: a long run writes its
  // accounts more and more rarely.
  virtual void refresh(std::string_view /*line*/) {}

  // The job's totals. Cheap enough for every step.
  virtual void count(std::uint64_t /*steps*/, std::uint64_t /*samples*/) {}

  // Once the summary is written. A failure is a warning: the run's results stand without a report.
  virtual void write_report() {}
};

struct TelemetryConfig {
  std::optional<std::uint16_t> metrics_port;  // zero: any free one
  std::string metrics_host;                   // empty: loopback
};

std::shared_ptr<Telemetry> make_telemetry(const TelemetryConfig& config);

}  // namespace paceline
