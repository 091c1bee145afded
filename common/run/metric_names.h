#pragma once

#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace paceline {

inline constexpr const char* kLoss = "loss";
inline constexpr const char* kCrossEntropy = "cross-entropy";
inline constexpr const char* kMetricPrefix = "metric/";

// Whether a line of metrics.jsonl uses this name for something of its own, such as "step".
bool is_line_field(std::string_view name);

// Gives each of a run's metrics a field in metrics.jsonl that nothing else has. That is its name,
// after kMetricPrefix if the name is taken or starts with that itself. "cross-entropy" is written
// as "loss", unless the run has reported one by that name first.
class MetricNames {
 public:
  using Means = std::vector<std::pair<std::string, double>>;

  Means as_fields(Means metrics);

 private:
  std::string loss_;  // the metric that has that field; empty until one has
};

}  // namespace paceline
