#include "scheduler/telemetry/telemetry.h"

#include <atomic>
#include <cmath>
#include <mutex>

#include "common/base/error.h"
#include "scheduler/report/run_reader.h"
#include "scheduler/telemetry/event_file.h"
#include "scheduler/telemetry/metrics_server.h"
#include "scheduler/telemetry/prometheus.h"

namespace paceline {

using namespace report;

struct Telemetry::State {
  using Text = std::shared_ptr<const std::string>;

  Scalars scalars_of(const JsonView& line);
  void add_shares(Scalars& scalars);
  void publish(bool with_members);
  std::string page();

  RunRecord run;
  TimeByCause plotted_time{};
  std::optional<EventFile> events;

  // The server's thread holds the lock only to copy these pointers, so no client delays the job.
  std::mutex mutex;
  Text job_text;
  Text members_text;
  std::atomic<std::uint64_t> steps = 0;
  std::atomic<std::uint64_t> samples = 0;
  std::optional<MetricsServer> server;  // last, so that it stops first
};

// Of the time since the last account, which shows a change that the totals would hide.
void Telemetry::State::add_shares(Scalars& scalars) {
  TimeByCause time = run.time();
  const TimeByCause before = std::exchange(plotted_time, time);
  for (std::size_t cause = 0; cause < time.size(); ++cause) {
    time[cause] = std::max(0.0, time[cause] - before[cause]);
  }
  const double total = total_of(time);
  for (std::size_t cause = 0; total > 0 && cause < time.size(); ++cause) {
    scalars.values.emplace_back(std::string("time_share/") + kCauses[cause].name,
                                time[cause] / total);
  }
}

Scalars Telemetry::State::scalars_of(const JsonView& line) {
  Scalars scalars{.step = line["step"].number()};
  const auto add = [&](const char* tag, double value) {
    if (!std::isnan(value)) scalars.values.emplace_back(tag, value);
  };
  const std::string event = line["event"].text();
  if (event == "train" || event == "epoch" || event == "validation") {
    for (const auto& [name, value] : metrics_of(line)) {
      scalars.values.emplace_back(event + "/" + name, value);
    }
    add("train/learning_rate", line["lr"].number());
    add(run.paced ? "job/paced_samples_per_sec" : "job/samples_per_sec",
        line["samples_per_sec"].number());
  } else if (event == "account") {
    add_shares(scalars);
    add("job/staleness", line["staleness"]["mean"].number());
  } else if (event == "start" || event == "membership") {
    // Accounts count from each start of the scheduler.
    if (event == "start") plotted_time = {};
    add("job/workers", run.workers);
  }
  return scalars;
}

void Telemetry::State::publish(bool with_members) {
  Text job = std::make_shared<const std::string>(expose_job(run));
  Text members = with_members ? std::make_shared<const std::string>(expose_members(run)) : nullptr;
  const std::lock_guard lock(mutex);
  job_text.swap(job);
  if (members) members_text.swap(members);
}

std::string Telemetry::State::page() {
  std::unique_lock lock(mutex);
  const Text job = job_text;
  const Text members = members_text;
  lock.unlock();
  return expose_counts(steps, samples) + *job + *members;
}

Telemetry::Telemetry(const std::filesystem::path& directory, const TelemetryConfig& config)
    : state_(std::make_unique<State>()) {
  State& state = *state_;
  state.publish(true);
  if (config.metrics_port) {
    const std::string host = config.metrics_host.empty() ? "127.0.0.1" : config.metrics_host;
    try {
      state.server.emplace(Endpoint{host, *config.metrics_port}, [&state] { return state.page(); });
    } catch (const Error& error) {
      fail("cannot serve the metrics of --metrics-port: {}", error.what());
    }
  }
  state.events.emplace(directory / kTensorBoardFolder);
  const double now = seconds_since_1970();
  read_events(directory, [&](const JsonView& line) {
    state.run.add_event(line);
    const double then = state.run.unix_time + state.run.seconds;
    state.events->add(state.scalars_of(line), std::isfinite(then) ? then : now);
  });
  state.events->flush();
  state.publish(true);
}

Telemetry::~Telemetry() = default;

void Telemetry::record(std::string_view line) {
  const JsonView json = JsonView::parse(line);
  state_->run.add_event(json);
  state_->events->add(state_->scalars_of(json), seconds_since_1970());
  state_->events->flush();
  if (state_->server) state_->publish(json["event"].text() != "train");
}

void Telemetry::refresh(std::string_view line) {
  if (!state_->server) return;
  state_->run.add_event(JsonView::parse(line));
  state_->publish(true);
}

void Telemetry::count(std::uint64_t steps, std::uint64_t samples) {
  state_->steps.store(steps, std::memory_order_relaxed);
  state_->samples.store(samples, std::memory_order_relaxed);
}

std::string Telemetry::metrics_url() const {
  return state_->server ? fmt::format("http://{}/metrics", state_->server->endpoint().text()) : "";
}

}  // namespace paceline
