#include "scheduler/telemetry/prometheus.h"

#include <fmt/core.h>

#include <cmath>
#include <set>
#include <string_view>

namespace paceline::report {
namespace {

// `value` is UTF-8, because it came from JSON.
std::string label(std::string_view name, std::string_view value) {
  std::string text = fmt::format("{}=\"", name);
  for (const char letter : value) {
    if (letter == '\\' || letter == '"' || letter == '\n') text += '\\';
    // Prometheus's lexer takes a zero byte for the end of its input.
    if (letter == '\0') {
      text += "\u2400";
    } else {
      text += letter == '\n' ? 'n' : letter;
    }
  }
  return text + '"';
}

std::string member(int rank, const std::string& host) {
  return fmt::format("rank=\"{}\",{}", rank, label("host", host));
}

// Appends the samples of one metric. A name that ends in _total is a counter's.
class Family {
 public:
  Family(std::string& page, std::string_view name, std::string_view help)
      : page_(page), name_(name), help_(help) {}

  // Leaves out a figure that is not known.
  void add(double value, const std::string& labels = "") {
    if (std::isfinite(value)) add_even_nan(value, labels);
  }

  void add_even_nan(double value, const std::string& labels) {
    if (seen_.empty()) {
      page_ += fmt::format("# HELP paceline_{0} {1}\n# TYPE paceline_{0} {2}\n", name_, help_,
                           name_.ends_with("_total") ? "counter" : "gauge");
    }
    if (!seen_.insert(labels).second) return;
    page_ += fmt::format("paceline_{}{} {}\n", name_, labels.empty() ? "" : "{" + labels + "}",
                         std::isnan(value) ? "NaN" : fmt::format("{}", value));
  }

 private:
  std::string& page_;
  std::string_view name_;
  std::string_view help_;
  std::set<std::string> seen_;
};

void add_curves(Family family, const Curves& curves) {
  for (const auto& [name, series] : curves) family.add_even_nan(series.last(), label("name", name));
}

void expose_workers(std::string& page, const std::vector<WorkerUse>& workers) {
  Family time(page, "worker_seconds_total", "Time of a worker's steps, by where it went.");
  for (const WorkerUse& worker : workers) {
    for (std::size_t cause = 0; cause < kBottlenecks.size(); ++cause) {
      time.add(worker.time[cause],
               member(worker.rank, worker.host) + "," + label("cause", kBottlenecks[cause].name));
    }
  }
  const auto each = [&](const char* name, const char* help, double WorkerUse::*figure) {
    Family family(page, name, help);
    for (const WorkerUse& worker : workers) {
      family.add(worker.*figure, member(worker.rank, worker.host));
    }
  };
  each("worker_steps_total", "Steps of a worker that were timed.", &WorkerUse::steps);
  each("worker_sent_bytes_total", "Sent by a worker over TCP.", &WorkerUse::bytes_sent);
  each("worker_received_bytes_total", "Received by a worker over TCP.", &WorkerUse::bytes_received);
}

void expose_servers(std::string& page, const std::map<int, ServerUse>& servers) {
  const auto each = [&](const char* name, const char* help, double ServerUse::*figure) {
    Family family(page, name, help);
    for (const auto& [rank, server] : servers)
      family.add(server.*figure, member(rank, server.host));
  };
  each("server_busy_ratio", "Share of the time that a server is busy.", &ServerUse::busy);
  each("server_weights_bytes", "Weights that a server holds.", &ServerUse::bytes_held);
  each("server_sent_bytes_total", "Sent by a server over TCP.", &ServerUse::bytes_sent);
  each("server_received_bytes_total", "Received by a server over TCP.", &ServerUse::bytes_received);
}

void expose_tables(std::string& page, const std::vector<TableUse>& tables) {
  const auto each = [&](const char* name, const char* help, double TableUse::*figure) {
    Family family(page, name, help);
    for (const TableUse& table : tables) family.add(table.*figure, label("table", table.name));
  };
  each("table_rows", "Rows that the servers hold of a table.", &TableUse::rows);
  each("table_bytes", "Memory of a table, without its backups.", &TableUse::bytes);
  each("table_waiting_ids", "Ids that wait for admission to a table.", &TableUse::waiting);
  each("table_evictions_total", "Rows that were evicted from a table.", &TableUse::evictions);
  each("table_fetched_rows_per_step", "Rows that all workers fetch in a step.",
       &TableUse::fetched_per_step);
  each("table_pushed_rows_per_step", "Rows that all workers push in a step.",
       &TableUse::pushed_per_step);
  each("table_traffic_bytes_per_step", "Bytes of those rows, both ways.",
       &TableUse::bytes_per_step);
}

}  // namespace

std::string expose_counts(std::uint64_t steps, std::uint64_t samples) {
  std::string page;
  Family(page, "steps_total", "Steps that the job has completed.").add(static_cast<double>(steps));
  Family(page, "samples_total", "Samples trained on.").add(static_cast<double>(samples));
  return page;
}

std::string expose_speed(double logged, const Telemetry::Slowness& slowness) {
  std::string page;
  Family(page, "samples_per_second",
         "Throughput over the last logged window. It falls while no step ends.")
      .add(slowness.samples_per_second.value_or(logged));
  Family awaited(page, "worker_awaited_seconds", "How long others have been waiting for a worker.");
  for (const auto& [rank, host, seconds] : slowness.awaited)
    awaited.add(seconds, member(rank, host));
  return page;
}

std::string expose_job(const RunRecord& run) {
  std::string page;
  const auto one = [&](const char* name, const char* help, double value) {
    Family(page, name, help).add(value);
  };
  Family(page, "job_info", "The job's mode, and whether its devices are paced.")
      .add(1, label("mode", run.mode) + "," + label("paced", run.paced ? "true" : "false"));
  one("workers", "Workers in the job now.", run.workers);
  one("servers", "Servers in the job.", run.servers);
  one("planned_steps", "Steps of the whole run.", run.total_steps > 0 ? run.total_steps : kUnknown);
  one("epoch", "The epoch in progress, from 0.", run.epoch);
  one("learning_rate", "The rate of the last logged step.", run.learning_rate);
  one("staleness_updates", "Mean updates that an async gradient is late by.", run.mean_staleness);
  one("restarts_total", "Restarts of the job.", run.restarts);
  one("checkpoints_total", "Checkpoints saved.", static_cast<double>(run.checkpoints.count));
  one("skipped_samples_total", "Unusable samples that were skipped.", run.skipped_samples);
  add_curves({page, "train_metric", "A metric over the last logged window."}, run.training);
  add_curves({page, "validation_metric", "A metric of the last validation."}, run.validation);
  if (run.verdict.bottleneck.empty()) return page;
  Family bottleneck(page, "bottleneck", "1 for the largest cause in the verdict.");
  for (const BottleneckLabel& cause : kBottlenecks) {
    bottleneck.add(run.verdict.bottleneck == cause.name ? 1 : 0, label("cause", cause.name));
  }
  return page;
}

std::string expose_members(const RunRecord& run) {
  std::string page;
  expose_workers(page, run.worker_use);
  expose_servers(page, run.server_use);
  expose_tables(page, run.tables);
  Family busy(page, "link_busy_ratio", "Share of a step for which a host's link is the limit.");
  for (const LinkUse& link : run.link_use) busy.add(link.busy, label("host", link.host));
  Family rate(page, "link_bytes_per_second", "A link's rate while it is the limit.");
  for (const LinkUse& link : run.link_use) {
    rate.add(link.bits_per_second / 8, label("host", link.host));
  }
  return page;
}

}  // namespace paceline::report
