#include "scheduler/telemetry/telemetry.h"

#include <atomic>
#include <cmath>
#include <mutex>
#include <utility>

#include "common/base/error.h"
#include "common/files/atomic_file.h"
#include "common/program/console.h"
#include "common/run/metric_names.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"
#include "scheduler/report/report.h"
#include "scheduler/report/run_reader.h"
#include "scheduler/telemetry/event_file.h"
#include "scheduler/telemetry/metrics_server.h"
#include "scheduler/telemetry/prometheus.h"

namespace paceline {
namespace report {
namespace {

class RunTelemetry final : public Telemetry {
 public:
  explicit RunTelemetry(TelemetryConfig config) : config_(std::move(config)) {}

  void open(DiskWriter& writer, std::string_view lines) override {
    writer_ = &writer;
    publish(true);
    if (config_.metrics_port) listen(*config_.metrics_port);
    replay(lines);
  }

  void replay(std::string_view lines) override {
    run_ = {};
    plotted_time_ = {};
    events_.emplace(*writer_);
    const double now = seconds_since_1970();
    for (std::size_t end = 0; (end = lines.find('\n')) != std::string_view::npos;
         lines.remove_prefix(end + 1)) {
      const JsonView line = JsonView::parse(lines.substr(0, end));
      run_.add_event(line);
      const double then = run_.unix_time + run_.seconds;
      events_->add(scalars_of(line), std::isfinite(then) ? then : now);
    }
    publish(true);
  }

  std::string metrics_url() const override {
    return server_ ? fmt::format("http://{}/metrics", server_->endpoint().text()) : "";
  }

  void record(std::string_view line) override {
    const JsonView json = JsonView::parse(line);
    run_.add_event(json);
    events_->add(scalars_of(json), seconds_since_1970());
    if (server_) publish(json["event"].text() != "train");
  }

  void refresh(std::string_view line) override {
    run_.add_event(JsonView::parse(line));
    publish(true);
  }

  void count(std::uint64_t steps, std::uint64_t samples) override {
    steps_.store(steps, std::memory_order_relaxed);
    samples_.store(samples, std::memory_order_relaxed);
  }

  void show(const Slowness& slowness) override {
    const std::lock_guard lock(mutex_);
    slowness_ = slowness;
  }

  void write_report(const std::filesystem::path& directory) override {
    try {
      const std::string page = run_page(read_run(directory));
      write_file_atomically(place_run_file(directory, kReportFile), page);
    } catch (const std::exception& error) {
      warn("the run has no report: " + explain(error));
    }
  }

 private:
  void listen(std::uint16_t port) {
    const std::string host = config_.metrics_host.empty() ? "127.0.0.1" : config_.metrics_host;
    try {
      server_.emplace(Endpoint{host, port}, [this] { return page(); });
    } catch (const Error& error) {
      fail("cannot serve the metrics of --metrics-port: {}", error.what());
    }
  }

  // Of the time since the last account, which shows a change that the totals would hide.
  void add_shares(Scalars& scalars) {
    TimeByBottleneck time = run_.time();
    const TimeByBottleneck before = std::exchange(plotted_time_, time);
    for (std::size_t cause = 0; cause < time.size(); ++cause) {
      time[cause] = std::max(0.0, time[cause] - before[cause]);
    }
    const double total = total_of(time);
    for (std::size_t cause = 0; total > 0 && cause < time.size(); ++cause) {
      scalars.values.emplace_back(std::string("time_share/") + kBottlenecks[cause].name,
                                  time[cause] / total);
    }
  }

  Scalars scalars_of(const JsonView& line) {
    Scalars scalars{.step = line["step"].number()};
    const auto add = [&](const std::string& tag, double value) {
      if (!std::isnan(value)) scalars.values.emplace_back(tag, value);
    };
    const std::string event = line["event"].text();
    if (event == "train" || event == "epoch" || event == "validation") {
      for (const auto& [name, value] : metrics_of(line)) {
        const bool taken = event == "train" && name == "learning_rate";
        scalars.values.emplace_back(fmt::format("{}/{}{}", event, taken ? kMetricPrefix : "", name),
                                    value);
      }
      add("train/learning_rate", line["lr"].number());
      add(run_.paced ? "job/paced_samples_per_sec" : "job/samples_per_sec",
          line["samples_per_sec"].number());
    } else if (event == "account") {
      add_shares(scalars);
      add("job/staleness", line["staleness"]["mean"].number());
      for (const JsonView& table : line["tables"].items()) {
        for (const char* figure : {"rows", "bytes", "waiting", "evictions"})
          add(fmt::format("table_{}/{}", figure, table["name"].text()), table[figure].number());
      }
    } else if (event == "start" || event == "membership") {
      // Accounts count from each start of the scheduler.
      if (event == "start") plotted_time_ = {};
      add("job/workers", run_.workers);
    }
    return scalars;
  }

  void publish(bool with_members) {
    std::string job = expose_job(run_);
    std::string members = with_members ? expose_members(run_) : "";
    const std::lock_guard lock(mutex_);
    job_text_.swap(job);
    logged_speed_ = run_.throughput.last();
    if (with_members) members_text_.swap(members);
  }

  std::string page() {
    const std::lock_guard lock(mutex_);
    return expose_counts(steps_, samples_) + expose_speed(logged_speed_, slowness_) + job_text_ +
           members_text_;
  }

  TelemetryConfig config_;
  DiskWriter* writer_ = nullptr;
  RunRecord run_;
  TimeByBottleneck plotted_time_{};
  std::optional<EventFile> events_;

  // The server's thread holds the lock only to copy these texts, so no client delays the job.
  std::mutex mutex_;
  std::string job_text_;
  std::string members_text_;
  double logged_speed_ = kUnknown;
  Slowness slowness_;
  std::atomic<std::uint64_t> steps_ = 0;
  std::atomic<std::uint64_t> samples_ = 0;
  std::optional<MetricsServer> server_;  // last, so that it stops first
};

}  // namespace
}  // namespace report

std::shared_ptr<Telemetry> make_telemetry(const TelemetryConfig& config) {
  return std::make_shared<report::RunTelemetry>(config);
}

}  // namespace paceline
