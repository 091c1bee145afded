#include "scheduler/record/run_files.h"

#include <algorithm>
#include <chrono>
#include <numeric>
#include <utility>

#include "common/base/json.h"
#include "common/files/atomic_file.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"
#include "scheduler/record/verdict_json.h"

namespace paceline {
namespace {

using verdict::Analyst;
using verdict::JobOutline;
using verdict::Location;
using verdict::Verdict;

constexpr const char* kAccuracy = "accuracy";

Json or_null(std::optional<double> value, double scale = 1) {
  return value ? Json(*value * scale) : Json();
}

void add_means(Json& line, const MetricSums& metrics, MetricNames& names) {
  line["samples"] = metrics.samples;
  for (const auto& [field, mean] : names.as_fields(metrics.means())) line[field] = mean;
}

std::optional<double> loss_of(const MetricSums& metrics) {
  const std::optional<double> loss = metrics.mean(kCrossEntropy);
  return loss ? loss : metrics.mean(kLoss);
}

void add_metrics(Json& summary, const Metrics& metrics) {
  summary["steps"] = metrics.steps();
  summary["samples"] = metrics.samples();
  summary["samples_per_sec"] = or_null(metrics.samples_per_second());
  summary["step_ms"] = or_null(metrics.mean_step_seconds(), 1000);
  summary["val_accuracy"] = or_null(metrics.last_validation().mean(kAccuracy));
  summary["val_samples"] = metrics.last_validation().samples;
  summary["skipped_samples"] = metrics.skipped_samples();
  summary["val_loss"] = or_null(loss_of(metrics.last_validation()));
  summary["train_accuracy"] = or_null(metrics.last_epoch().mean(kAccuracy));
  summary["train_loss"] = or_null(loss_of(metrics.last_epoch()));
}

Json to_json(const ShardSummary& shard) {
  const wire::ShardReport& report = shard.report;
  return {{"host", shard.host},
          {"chunks", report.chunks()},
          {"bytes", report.bytes()},
          {"fewest_updates", report.fewest_updates()},
          {"most_updates", report.most_updates()},
          {"bytes_received", report.bytes_received()},
          {"bytes_sent", report.bytes_sent()},
          {"bytes_shared", report.bytes_shared()},
          {"bytes_to_backups", report.bytes_to_backups()}};
}

Json settings_of(const RunFacts& facts) {
  Json settings = Json::object();
  for (const wire::Setting& setting : facts.description.settings()) {
    settings[setting.name()] = setting.value();
  }
  return settings;
}

Json list_members(const std::map<int, Location>& members) {
  Json list = Json::array();
  for (const auto& [rank, where] : members) list.push_back({{"rank", rank}, {"host", where.host}});
  return list;
}

Json placement_of(const RunFacts& facts) {
  constexpr std::size_t kMostKeys = 64;
  const ChunkLayout& layout = facts.layout;
  std::vector<std::uint32_t> keys(layout.keys());
  std::iota(keys.begin(), keys.end(), 0);
  std::erase_if(keys, [&](std::uint32_t key) { return facts.tables.contains(key); });
  const std::size_t keys_total = keys.size();
  Json servers = Json::array();
  std::uint64_t elements = 0;
  for (int rank = 0; rank < std::ssize(facts.shards); ++rank) {
    std::uint64_t chunks = 0;
    for (const std::uint32_t key : keys) chunks += layout.chunks_on(key, rank).size();
    servers.push_back({{"rank", rank},
                       {"host", facts.shards[rank].host},
                       {"bytes", layout.load(rank) * sizeof(float)},
                       {"chunks", chunks}});
    elements += layout.load(rank);
  }
  std::ranges::stable_sort(keys, std::greater(), [&](auto key) { return layout.elements(key); });
  keys.resize(std::min(keys.size(), kMostKeys));
  Json largest = Json::array();
  for (const std::uint32_t key : keys) {
    Json parts = Json::array();
    for (int rank = 0; rank < layout.servers(); ++rank) {
      parts.push_back(layout.elements_on(key, rank) * sizeof(float));
    }
    largest.push_back({{"name", facts.key_names[key]},
                       {"bytes", layout.elements(key) * sizeof(float)},
                       {"bytes_by_server", parts}});
  }
  return {
      {"keys_total", keys_total}, {"elements", elements}, {"servers", servers}, {"keys", largest}};
}

std::string line_of(const std::string& event, RunMoment moment, const Json& fields) {
  Json line{{"event", event}, {"seconds", moment.since_start.count()}, {"step", moment.steps}};
  line.update(fields);
  return to_text(line, -1);
}

Json resumed_from(const RunFacts& facts) {
  return facts.resumed_from ? Json(*facts.resumed_from) : Json();
}

std::uint64_t failovers_before_restart(const std::filesystem::path& run) {
  const Json last = read_json(log_folder(run) / kLastAttemptFile);
  const auto count = last.find("failovers");
  return count != last.end() && count->is_number_unsigned() ? count->get<std::uint64_t>() : 0;
}

}  // namespace

std::optional<Staleness> staleness_of(const RunFacts& facts) {
  double sum = 0;
  double pushes = 0;
  std::uint64_t most = 0;
  for (const ShardSummary& shard : facts.shards) {
    sum += static_cast<double>(shard.report.staleness_sum());
    pushes += static_cast<double>(shard.report.pushes_measured());
    most = std::max(most, shard.report.most_staleness());
  }
  return pushes > 0 ? std::optional(Staleness{sum / pushes, most}) : std::nullopt;
}

std::optional<std::string> reason_to_observe(const RunFacts& facts) {
  for (const wire::Setting& setting : facts.description.settings()) {
    if (setting.name() == "observed") return setting.value();
  }
  return std::nullopt;
}

RunFiles::RunFiles(DiskWriter& writer, bool continues,
                   std::function<void(const std::string& line)> listener)
    : disk_(writer.disk().get()), metrics_(writer, continues), listener_(std::move(listener)) {}

void RunFiles::append(const std::string& line) {
  if (listener_) listener_(line);
  metrics_.append(line);
}

void RunFiles::record_start(const RunFacts& facts, const Analyst& analyst, RunMoment moment) {
  const JobOutline& job = analyst.job();
  append(
      line_of("start", moment,
              {{"mode", facts.mode},
               {"local_steps", verdict::local_steps_json(job.local_steps)},
               {"paced", job.paced},
               {"total_steps", facts.description.total_steps()},
               {"restarts", facts.restarts},
               {"resumed_from_step", resumed_from(facts)},
               {"step_offset", facts.step_offset ? Json(*facts.step_offset) : Json()},
               {"unix_time", Seconds(std::chrono::system_clock::now().time_since_epoch()).count()},
               {"alone", job.alone},
               {"workers", list_members(job.workers)},
               {"servers", list_members(job.servers)},
               {"settings", settings_of(facts)}}));
}

void RunFiles::record_placement(const RunFacts& facts, RunMoment moment) {
  append(line_of("placement", moment, placement_of(facts)));
}

std::string RunFiles::accounts_line(const RunFacts& facts, const Analyst& analyst,
                                    RunMoment moment) {
  Json accounts = accounts_json(analyst.accounts(), analyst.job());
  if (!accounts.is_null() && !facts.tables.empty()) accounts["tables"] = facts.tables.to_json();
  return accounts.is_null() ? "" : line_of("account", moment, accounts);
}

void RunFiles::record_accounts(const RunFacts& facts, const Analyst& analyst, RunMoment moment) {
  if (const std::string line = accounts_line(facts, analyst, moment); !line.empty()) append(line);
}

void RunFiles::record_verdict(const Verdict& verdict, bool final, RunMoment moment) {
  Json fields{{"final", final}};
  fields.update(to_json(verdict));
  append(line_of("verdict", moment, fields));
}

void RunFiles::record_note(const std::string& event, const std::string& text, int workers,
                           RunMoment moment) {
  append(line_of(event, moment, {{"workers", workers}, {"text", text}}));
}

void RunFiles::record_shares(const ShareHistory& shares, RunMoment moment) {
  append(line_of("shares", moment, {{"shares", shares.to_json()}}));
}

void RunFiles::record_stop(std::uint64_t total_samples, RunMoment moment) {
  append(line_of("stop", moment, {{"total_samples", total_samples}}));
}

void RunFiles::record_window(const LogWindow& window, std::uint64_t total_samples,
                             Seconds since_start) {
  Json line{{"event", "train"},
            {"seconds", since_start.count()},
            {"epoch", window.last.epoch},
            {"batch", window.last_batch},
            {"step", window.last.number + 1},
            {"lr", window.last.learning_rate},
            {"samples_per_sec", or_null(window.samples_per_second)},
            {"resident_bytes", window.last.resident_bytes},
            {"total_samples", total_samples}};
  add_means(line, window.metrics, names_);
  append(to_text(line, -1));
}

void RunFiles::record_epoch(const char* event, const JobEpoch& epoch, RunMoment moment) {
  Json line{{"event", event},
            {"seconds", moment.since_start.count()},
            {"epoch", epoch.epoch},
            {"step", moment.steps}};
  add_means(line, epoch.metrics, names_);
  append(to_text(line, -1));
}

void RunFiles::record_skip(const wire::SkippedSample& sample, RunMoment moment) {
  append(line_of(
      "skipped", moment,
      {{"place", sample.place()}, {"reason", sample.reason()}, {"samples", sample.samples()}}));
}

void RunFiles::write_summary(const RunFacts& facts, const Metrics* metrics, const Analyst* analyst,
                             const Verdict* verdict) const {
  Json summary = blank_summary(facts.workers, facts.servers);
  if (facts.error.empty()) {
    summary["status"] = "ok";
  } else {
    summary["error"] = facts.error;
  }
  summary["steps"] = facts.earlier.steps;
  summary["samples"] = facts.earlier.samples;
  if (metrics != nullptr) add_metrics(summary, *metrics);
  summary["model"] = facts.model.empty() ? Json() : Json(facts.model);
  summary["joined"] = metrics != nullptr;
  const std::optional<std::string> observed = reason_to_observe(facts);
  summary["observed"] = observed ? Json(*observed) : Json();
  summary["mode"] = facts.mode;
  summary["local_steps"] = verdict::local_steps_json(facts.description.local_steps());
  summary["seconds"] = facts.seconds;
  summary["shards"] = Json::array();
  std::uint64_t updates = facts.tables.most_updates();
  for (const ShardSummary& shard : facts.shards) {
    summary["shards"].push_back(to_json(shard));
    updates = std::max(updates, shard.report.most_updates());
  }
  // A program that reports no steps of its own still updates the servers.
  if (summary["steps"] == 0) summary["steps"] = updates;
  summary["tables"] = facts.tables.to_json();
  summary["restarts"] = facts.restarts;
  summary["resumed_from_step"] = resumed_from(facts);
  const std::optional<Staleness> staleness = staleness_of(facts);
  summary["staleness"] =
      staleness ? Json{{"mean", staleness->mean}, {"most", staleness->most}} : Json();
  summary["shares"] = facts.shares.to_json();
  summary["settings"] = settings_of(facts);
  if (verdict != nullptr) summary["bottleneck"] = verdict->bottleneck_name();
  summary["paced"] = analyst != nullptr && analyst->job().paced;
  summary["verdict"] = verdict != nullptr ? to_json(*verdict) : Json();
  summary["accounts"] =
      analyst != nullptr ? accounts_json(analyst->accounts(), analyst->job()) : Json();
  summary["placement"] = placement_of(facts);
  disk_->insist("the summary", [summary, own = facts.failovers,
                                restarted = facts.restarts > 0](const std::filesystem::path& run) {
    Json whole = summary;
    whole["failovers"] = own + (restarted ? failovers_before_restart(run) : 0);
    write_file_atomically(place_run_file(run, kSummaryFile), to_text(whole, 2));
  });
}

}  // namespace paceline
