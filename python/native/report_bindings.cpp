// What feeds the job's log, summary and verdict.

#include <cmath>
#include <tuple>

#include "common/base/error.h"
#include "common/files/host_resources.h"
#include "python/native/bindings.h"

namespace paceline::python {
namespace {

using Sums = std::vector<std::pair<std::string, double>>;

std::vector<Metric> metrics_of(const Sums& sums) {
  std::vector<Metric> metrics;
  for (const auto& [name, sum] : sums) metrics.push_back({name, sum});
  return metrics;
}

Seconds duration_of(double seconds) {
  if (!std::isfinite(seconds) || seconds < 0) {
    fail<UsageError>("a duration cannot be {} seconds", seconds);
  }
  return Seconds(seconds);
}

// Python's time.monotonic() reads the same clock as ours.
Time past_time(double monotonic) {
  const Time when{Seconds(monotonic)};
  if (!(monotonic >= 0) || when > Clock::now() + Seconds(1)) {
    fail<UsageError>("{} is no earlier reading of time.monotonic()", monotonic);
  }
  return when;
}

Wait wait_named(const std::string& name) {
  if (name == "input") return Wait::kInput;
  if (name == "copies") return Wait::kCopies;
  if (name == "exchange") return Wait::kExchange;
  if (name == "peers") return Wait::kPeers;
  fail<UsageError>("there is no wait for '{}'. Choose input, copies, exchange or peers.", name);
}

void describe(Session& self,
              const std::vector<std::tuple<std::string, std::string, bool>>& settings,
              std::vector<std::string> warnings, std::uint64_t total_steps, std::uint64_t log_every,
              std::string model_json, std::map<std::string, std::string> phrases, bool lazy_keys,
              std::uint64_t local_steps, std::string wire_dtype) {
  if (log_every == 0) fail<UsageError>("log_every must be at least 1");
  RunDescription description{.warnings = std::move(warnings),
                             .total_steps = total_steps,
                             .log_every = log_every,
                             .model_json = std::move(model_json),
                             .phrases = std::move(phrases),
                             .lazy_keys = lazy_keys};
  if (local_steps > 0) {
    description.local_steps = {local_steps, std::move(wire_dtype), self.info().min_workers() > 0};
  }
  for (const auto& [name, value, local] : settings) {
    description.settings.push_back({name, value, local});
  }
  self.run([description](KVStore& store) { store.describe(description); }, "describe");
}

template <typename Report>
void send(const Session& self, const Report& report) {
  KVStore& store = self.store();
  without_gil([&] { store.report(report); });
}

// Reading it takes longer than the rest of a report. The GIL guards the last reading.
std::uint64_t recent_resident_bytes() {
  static std::optional<Time> read;
  static std::uint64_t bytes = 0;
  if (const Time now = Clock::now(); !read || now - *read > Seconds(0.25)) {
    read = now;
    bytes = resident_bytes();
  }
  return bytes;
}

void report_step(const Session& self, std::uint64_t step, std::uint64_t epoch,
                 std::uint64_t samples, double seconds, double learning_rate, const Sums& sums,
                 std::optional<double> ended) {
  const StepReport report{.step = step,
                          .epoch = epoch,
                          .samples = samples,
                          .duration = duration_of(seconds),
                          .learning_rate = learning_rate,
                          .metrics = metrics_of(sums),
                          .resident_bytes = recent_resident_bytes()};
  if (ended) self.store().accounts().step_ended(past_time(*ended));
  send(self, report);
}

}  // namespace

void bind_reports(StoreClass& store) {
  store.def("describe", &describe);
  store.def("report_step", &report_step);
  store.def("report_epoch",
            [](const Session& self, std::uint64_t epoch, double seconds, double idle) {
              send(self, EpochReport{epoch, duration_of(seconds), duration_of(idle)});
            });
  store.def("report_validation",
            [](const Session& self, std::uint64_t epoch, std::uint64_t samples, const Sums& sums) {
              send(self, ValidationReport{epoch, samples, metrics_of(sums)});
            });
  store.def("warn", [](const Session& self, const std::string& text) {
    send(self, InputReport{.warnings = {text}});
  });
  store.def("add_wait", [](const Session& self, const std::string& cause, double since) {
    self.store().accounts().enter(wait_named(cause), past_time(since), nullptr);
  });
}

}  // namespace paceline::python
