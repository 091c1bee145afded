#include "scheduler/record/run_history.h"

#include <cmath>

#include "common/base/error.h"
#include "common/base/json.h"

namespace paceline {
namespace {

Json to_json(const MetricSums& metrics) {
  return {{"samples", metrics.samples}, {"sums", metrics.sums}};
}

MetricSums parse_sums(const Json& json) {
  MetricSums metrics{.samples = json.at("samples")};
  for (const Json& sum : json.at("sums")) {
    // JSON has null for whatever is not finite.
    metrics.add(sum.at(0), sum.at(1).is_null() ? std::nan("") : sum.at(1).get<double>());
  }
  return metrics;
}

}  // namespace

std::string format_history(const RunHistory& history) {
  const RunProgress& progress = history.progress;
  Json open_epochs = Json::array();
  for (const auto& [epoch, metrics] : progress.open_epochs) {
    open_epochs.push_back(Json::array({epoch, to_json(metrics)}));
  }
  return to_text({{"steps", progress.steps},
                  {"samples", progress.samples},
                  {"skipped_samples", progress.skipped_samples},
                  {"skipped_places", progress.skipped_places},
                  {"last_epoch", to_json(progress.last_epoch)},
                  {"last_validation", to_json(progress.last_validation)},
                  {"open_epochs", open_epochs},
                  {"epoch", history.log.epoch ? Json(*history.log.epoch) : Json()},
                  {"batch", history.log.batch},
                  {"window", to_json(history.log.window)},
                  {"seconds", history.seconds},
                  {"metrics_bytes", history.metrics_bytes}},
                 -1);
}

RunHistory parse_history(const std::string& text) {
  try {
    const Json json = parse_json(text);
    RunHistory history{.log = {.batch = json.at("batch"), .window = parse_sums(json.at("window"))},
                       .seconds = json.at("seconds"),
                       .metrics_bytes = json.at("metrics_bytes")};
    if (!json.at("epoch").is_null()) history.log.epoch = json["epoch"].get<std::uint64_t>();
    RunProgress& progress = history.progress;
    progress.steps = json.at("steps");
    progress.samples = json.at("samples");
    progress.skipped_samples = json.at("skipped_samples");
    json.at("skipped_places").get_to(progress.skipped_places);
    progress.last_epoch = parse_sums(json.at("last_epoch"));
    progress.last_validation = parse_sums(json.at("last_validation"));
    for (const Json& open : json.at("open_epochs")) {
      progress.open_epochs[open.at(0).get<std::uint64_t>()] = parse_sums(open.at(1));
    }
    return history;
  } catch (const Json::exception& error) {
    fail("its history is malformed: {:.200}", error.what());
  }
}

}  // namespace paceline
