#include "scheduler/report/run_record.h"

#include "common/run/metric_names.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <numeric>

namespace paceline::report {
namespace {

// A program may report metrics of its own, under any number of names.
constexpr std::size_t kMostMetrics = 16;
constexpr double kHighestRank = 1 << 16;

// Leaves what is known alone where the file says nothing.
void update(double& figure, const JsonView& json) { figure = json.number(figure); }

void update(std::string& text, const JsonView& json) {
  if (std::string read = json.text(); !read.empty()) text = std::move(read);
}

int rank_of(const JsonView& rank, std::size_t otherwise) {
  return static_cast<int>(
      std::clamp(rank.number(static_cast<double>(otherwise)), 0.0, kHighestRank));
}

double amount(const JsonView& json) { return std::clamp(json.number(0), 0.0, 1e30); }

void add_servers(RunRecord& run, const JsonView& servers) {
  std::size_t index = 0;
  for (const JsonView& entry : servers.items()) {
    ServerUse& server = run.server_use[rank_of(entry["rank"], index++)];
    update(server.host, entry["host"]);
    // Servers give their last figures only in a job that succeeds; the others have zeros.
    if (entry["chunks"].number() == 0 && server.chunks > 0) continue;
    update(server.bytes_held, entry["bytes"]);
    update(server.chunks, entry["chunks"]);
    update(server.busy, entry["busy"]);
    update(server.bytes_sent, entry["bytes_sent"]);
    update(server.bytes_received, entry["bytes_received"]);
    update(server.bytes_shared, entry["bytes_shared"]);
  }
}

void add_description(RunRecord& run, const JsonView& json) {
  update(run.mode, json["mode"]);
  update(run.local_steps, json["local_steps"]["period"]);
  update(run.restarts, json["restarts"]);
  run.resumed = run.resumed || json["resumed_from_step"].is_number();
  run.paced = run.paced || json["paced"].is_true();
  const auto settings = json["settings"].members();
  if (!settings.empty()) run.settings.clear();
  for (const auto& [name, value] : settings) run.settings.emplace_back(name, value.text());
  run.paced = run.paced || !run.setting("paced-rate").empty();
}

void add_start(RunRecord& run, const JsonView& line) {
  add_description(run, line);
  update(run.total_steps, line["total_steps"]);
  run.unix_time = line["unix_time"].number() - line["seconds"].number(0);
  if (std::isnan(run.began)) run.began = run.unix_time;
  run.workers = static_cast<double>(line["workers"].items().size());
  run.servers = static_cast<double>(line["servers"].items().size());
  // Accounts count from each start.
  run.worker_use.clear();
  // A resumed run may have fewer.
  std::erase_if(run.server_use, [&](const auto& server) { return server.first >= run.servers; });
  add_servers(run, line["servers"]);
}

void add_placement(RunRecord& run, const JsonView& placement) {
  if (!placement.is_object()) return;
  add_servers(run, placement["servers"]);
  update(run.key_count, placement["keys_total"]);
  run.keys.clear();
  for (const JsonView& entry : placement["keys"].items()) {
    KeyPlace key{.name = entry["name"].text(), .bytes = amount(entry["bytes"])};
    for (const JsonView& bytes : entry["bytes_by_server"].items()) {
      key.bytes_by_server.push_back(amount(bytes));
    }
    run.keys.push_back(std::move(key));
  }
}

void add_tables(RunRecord& run, const JsonView& tables) {
  if (!tables.items().empty()) run.tables.clear();
  for (const JsonView& entry : tables.items()) {
    run.tables.push_back({.name = entry["name"].text(),
                          .width = entry["width"].number(),
                          .most_rows = entry["most_rows"].number(),
                          .memory_limit = entry["memory_limit"].number(),
                          .rows = entry["rows"].number(),
                          .bytes = amount(entry["bytes"]),
                          .waiting = entry["waiting"].number(),
                          .evictions = entry["evictions"].number(),
                          .fetched_per_step = entry["rows_fetched_per_step"].number(),
                          .pushed_per_step = entry["rows_pushed_per_step"].number(),
                          .bytes_per_step = entry["bytes_per_step"].number()});
  }
}

void add_accounts(RunRecord& run, const JsonView& accounts) {
  if (!accounts.is_object()) return;
  update(run.samples_per_second, accounts["samples_per_sec"]);
  update(run.step_seconds, accounts["step_seconds"]);
  update(run.mean_staleness, accounts["staleness"]["mean"]);
  add_servers(run, accounts["servers"]);
  run.worker_use.clear();
  for (const JsonView& entry : accounts["workers"].items()) {
    WorkerUse worker{.rank = rank_of(entry["rank"], run.worker_use.size()),
                     .host = entry["host"].text(),
                     .present = !entry["present"].exists() || entry["present"].is_true(),
                     .steps = entry["steps"].number(),
                     .samples = entry["samples"].number(),
                     .bytes_sent = entry["bytes_sent"].number(),
                     .bytes_received = entry["bytes_received"].number()};
    for (std::size_t cause = 0; cause < kBottlenecks.size(); ++cause) {
      worker.time[cause] = amount(entry["by_cause"][kBottlenecks[cause].name]);
    }
    run.worker_use.push_back(std::move(worker));
  }
  run.link_use.clear();
  for (const JsonView& entry : accounts["links"].items()) {
    run.link_use.push_back({.host = entry["host"].text(),
                            .sent_per_step = entry["bytes_sent_per_step"].number(),
                            .received_per_step = entry["bytes_received_per_step"].number(),
                            .busy = entry["busy"].number(),
                            .bits_per_second = entry["bits_per_sec"].number(),
                            .loopback = entry["loopback"].is_true()});
  }
}

double rate_between(const std::vector<WorkerUse>& before, const std::vector<WorkerUse>& after) {
  std::map<int, const WorkerUse*> earlier;
  for (const WorkerUse& worker : before) earlier[worker.rank] = &worker;
  double rate = 0;
  for (const WorkerUse& worker : after) {
    if (!worker.present) continue;
    double samples = worker.samples;
    double seconds = total_of(worker.time);
    if (const WorkerUse* then = earlier[worker.rank]; then != nullptr && then->samples <= samples) {
      samples -= then->samples;
      seconds -= total_of(then->time);
    }
    if (!(seconds > 0)) return kUnknown;
    rate += samples / seconds;
  }
  return rate;
}

void add_verdict(RunRecord& run, const JsonView& json) {
  if (!json.is_object()) return;
  VerdictText verdict{.bottleneck = json["bottleneck"].text(),
                      .rate = json["samples_per_sec"].number()};
  for (const JsonView& entry : json["findings"].items()) {
    Finding finding{.cause = entry["cause"].text(),
                    .headline = entry["headline"].text(),
                    .evidence = entry["evidence"].text()};
    for (const JsonView& remedy : entry["remedies"].items()) {
      finding.remedies.push_back(
          {remedy["text"].text(), remedy["expected_samples_per_sec"].number()});
    }
    for (const JsonView& rank : entry["workers"].items()) {
      finding.workers.push_back(rank_of(rank, 0));
    }
    verdict.findings.push_back(std::move(finding));
  }
  for (const JsonView& note : json["notes"].items()) verdict.notes.push_back(note.text());
  run.verdict = std::move(verdict);
}

void add_metrics(Curves& curves, const JsonView& line) {
  for (const auto& [name, value] : metrics_of(line)) {
    if (curves.size() < kMostMetrics || curves.contains(name) || name == "loss" ||
        name == "accuracy") {
      curves[name].add(line["step"].number(), value);
    }
  }
}

}  // namespace

const Series& curve(const Curves& curves, const std::string& name) {
  static const Series none;
  const auto found = curves.find(name);
  return found == curves.end() ? none : found->second;
}

double total_of(const TimeByBottleneck& time) {
  return std::accumulate(time.begin(), time.end(), 0.0);
}

std::size_t find_label(std::string_view name) {
  std::size_t cause = 0;
  while (cause < kBottlenecks.size() && kBottlenecks[cause].name != name) ++cause;
  return cause;
}

std::vector<std::pair<std::string, double>> metrics_of(const JsonView& line) {
  std::vector<std::pair<std::string, double>> metrics;
  for (const auto& [name, value] : line.members()) {
    if (is_line_field(name)) continue;
    // JSON has no NaN, so a metric that was one reads as null.
    if (value.is_number() || value.is_null()) metrics.emplace_back(name, value.number());
  }
  return metrics;
}

void RunRecord::add_event(const JsonView& line) {
  const std::string event = line["event"].text();
  update(seconds, line["seconds"]);
  update(steps, line["step"]);
  const auto event_with = [&](std::string text) {
    return RunEvent{changes.count + checkpoints.count, event, seconds, steps, std::move(text)};
  };
  if (event == "train") {
    update(epoch, line["epoch"]);
    update(learning_rate, line["lr"]);
    if (const JsonView rate = line["samples_per_sec"]; rate.is_number()) {
      throughput.add(steps, rate.number());
    }
    add_metrics(training, line);
  } else if (event == "validation") {
    add_metrics(validation, line);
  } else if (event == "skipped") {
    skipped_samples += line["samples"].number(1);
    skipped.add({line["place"].text(), line["reason"].text()});
  } else if (event == "start") {
    add_start(*this, line);
  } else if (event == "placement") {
    add_placement(*this, line);
  } else if (event == "account") {
    const std::vector<WorkerUse> before = worker_use;
    add_accounts(*this, line);
    add_tables(*this, line["tables"]);
    if (const double rate = rate_between(before, worker_use); rate > 0) {
      accounted_throughput.add(steps, rate);
    }
  } else if (event == "verdict") {
    const std::string before = verdict.bottleneck;
    add_verdict(*this, line);
    if (!before.empty() && before != verdict.bottleneck) {
      changes.add(
          event_with(fmt::format("the verdict changed from {} to {}", before, verdict.bottleneck)));
    }
  } else if (event == "checkpoint") {
    checkpoints.add(event_with(line["text"].text()));
  } else if (event == "membership" || event == "resume") {
    update(workers, line["workers"]);
    changes.add(event_with(line["text"].text()));
  }
}

void RunRecord::add_summary(const JsonView& summary) {
  state = summary["status"].text() == "ok" ? State::kFinished : State::kFailed;
  error = summary["error"].text();
  if (state == State::kFailed && error.starts_with("interrupted by ")) state = State::kStopped;
  add_description(*this, summary);
  add_placement(*this, summary["placement"]);
  add_accounts(*this, summary["accounts"]);
  add_tables(*this, summary["tables"]);
  add_verdict(*this, summary["verdict"]);
  update(verdict.bottleneck, summary["bottleneck"]);
  update(workers, summary["workers"]);
  update(servers, summary["servers"]);
  // A worker on its own has one shard, which is no server.
  if (servers == 0) server_use.clear();
  if (servers != 0) add_servers(*this, summary["shards"]);
  // The launcher's summary of a job whose scheduler died has only zeros.
  if (summary["steps"].number(0) == 0 && steps > 0) return;
  update(steps, summary["steps"]);
  update(samples, summary["samples"]);
  update(seconds, summary["seconds"]);
  update(skipped_samples, summary["skipped_samples"]);
  update(samples_per_second, summary["samples_per_sec"]);
  if (summary["step_ms"].is_number()) step_seconds = summary["step_ms"].number() / 1000;
}

std::string RunRecord::setting(std::string_view name) const {
  for (const auto& [key, value] : settings) {
    if (key == name) return value;
  }
  return "";
}

TimeByBottleneck RunRecord::time() const {
  TimeByBottleneck sum{};
  for (const WorkerUse& worker : worker_use) {
    for (std::size_t cause = 0; cause < sum.size(); ++cause) sum[cause] += worker.time[cause];
  }
  return sum;
}

}  // namespace paceline::report
