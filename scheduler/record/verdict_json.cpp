#include "scheduler/record/verdict_json.h"

#include <algorithm>

#include "common/base/json.h"

namespace paceline::verdict {
namespace {

Json ratio(double amount, double whole) { return whole > 0 ? Json(amount / whole) : Json(); }

Json to_json(const Finding& finding) {
  Json remedies = Json::array();
  for (const Remedy& remedy : finding.remedies) {
    remedies.push_back({{"change", remedy.change},
                        {"amount", remedy.amount},
                        {"text", remedy.text},
                        {"expected_samples_per_sec", remedy.expected_rate}});
  }
  return {{"cause", name_of(finding.cause)},
          {"share", finding.share},
          {"hosts", finding.hosts},
          {"workers", finding.workers},
          {"servers", finding.servers},
          {"headline", finding.headline},
          {"evidence", finding.evidence},
          {"advice", finding.advice()},
          {"expected_samples_per_sec",
           remedies.empty() ? Json() : Json(finding.remedies.front().expected_rate)},
          {"remedies", remedies}};
}

void add_bytes(Json& member, const std::map<int, LinkSums>& links) {
  double sent = 0;
  double received = 0;
  for (const auto& [peer, link] : links) {
    sent += link.bytes_sent;
    received += link.bytes_received;
  }
  member["bytes_sent"] = static_cast<std::uint64_t>(sent);
  member["bytes_received"] = static_cast<std::uint64_t>(received);
}

Json to_json(const WorkerLoad& worker, const WorkerSums& sums, bool present) {
  Json by_cause;
  for (const Bottleneck cause : kBottlenecks)
    by_cause[name_of(cause)] = worker.parts[cause] * worker.steps;
  const InputLoad input = worker.input.value_or(InputLoad());
  Json result{{"rank", worker.rank},
              {"host", worker.host},
              {"present", present},
              {"steps", static_cast<std::uint64_t>(sums.steps)},
              {"samples", static_cast<std::uint64_t>(sums.samples)},
              {"seconds", sums.seconds},
              {"by_cause", by_cause},
              {"compute_samples_per_sec", ratio(worker.batch, worker.devices())},
              {"input_samples_per_sec", ratio(worker.batch, input.whole)},
              {"decode_samples_per_sec_per_core", ratio(worker.batch, input.working)},
              {"decode_cores", input.loader.cores()}};
  add_bytes(result, sums.links);
  return result;
}

Json to_json(const ServerLoad& server, const ServerSums& sums, double step) {
  Json result{{"rank", server.rank},
              {"host", server.host},
              {"busy", ratio(server.busy, step)},
              {"working", ratio(server.working, step)},
              {"cores", server.cores},
              {"seconds_per_step", server.busy}};
  add_bytes(result, sums.links);
  return result;
}

Json to_json(const LinkLoad& link, double step) {
  // A link that is seldom the limit is timed over a few bursts, which says little of its rate.
  constexpr double kTelling = 0.1;
  return {
      {"host", link.host},
      {"loopback", link.loopback},
      {"bytes_sent_per_step", link.sent},
      {"bytes_received_per_step", link.received},
      {"busy", ratio(link.busy, step)},
      {"bits_per_sec", link.busy > kTelling * step ? ratio(8 * link.bytes(), link.busy) : Json()}};
}

Json staleness_of(const Period& period) {
  double sum = 0;
  double count = 0;
  double most = 0;
  for (const auto& [rank, server] : period.servers) {
    sum += server.staleness_sum;
    count += server.staleness_count;
    most = std::max(most, server.staleness_most);
  }
  if (count == 0) return {};
  return {{"mean", sum / count}, {"most", static_cast<std::uint64_t>(most)}};
}

}  // namespace

Json to_json(const Verdict& verdict) {
  std::string text;
  for (const std::string& line : verdict.lines("Verdict"))
    text += (text.empty() ? "" : "\n") + line;
  Json findings = Json::array();
  for (const Finding& finding : verdict.findings) findings.push_back(to_json(finding));
  findings.front()["cause"] = verdict.bottleneck_name();
  return {{"bottleneck", verdict.bottleneck_name()},
          {"paced", verdict.paced},
          {"text", text},
          {"samples_per_sec", verdict.rate},
          {"unit", verdict.counts_samples ? "samples" : "steps"},
          {"findings", findings},
          {"notes", verdict.notes}};
}

Json local_steps_json(const wire::LocalStepsDescription& local) {
  if (local.period() == 0) return {};
  return {
      {"period", local.period()}, {"wire_dtype", local.wire_type()}, {"leased", local.leased()}};
}

Json accounts_json(const JobAccounts& accounts, const JobOutline& job) {
  const Period& run = accounts.run();
  const Breakdown whole = break_down(run, job);
  if (whole.workers.empty()) return {};
  // Figures for a step mean something only while the job keeps its size.
  const Breakdown stretch = break_down(accounts.stretch(), job);
  const Breakdown& steady = stretch.workers.empty() ? whole : stretch;
  Json result{{"mode", job.async && !job.takes_local_steps() ? "async" : "sync"},
              {"local_steps", local_steps_json(job.local_steps)},
              {"step_seconds", steady.step},
              {"samples_per_sec", steady.rate},
              {"timed_steps", static_cast<std::uint64_t>(run.steps())},
              {"workers", Json::array()},
              {"servers", Json::array()},
              {"links", Json::array()},
              {"encryption", nullptr},
              {"elements", job.elements},
              {"wire_bytes_per_element", nullptr},
              {"row_bytes_per_step", nullptr},
              {"staleness", staleness_of(run)}};
  for (const WorkerLoad& worker : whole.workers) {
    result["workers"].push_back(
        to_json(worker, run.workers.at(worker.rank), accounts.is_present(worker.rank)));
  }
  for (const ServerLoad& server : steady.servers) {
    result["servers"].push_back(to_json(server, run.servers.at(server.rank), steady.step));
  }
  for (const LinkLoad& link : steady.links) result["links"].push_back(to_json(link, steady.step));
  if (const EncryptionLoad& load = steady.encryption; load.working > 0) {
    result["encryption"] = {
        {"host", load.host}, {"seconds_per_step", load.working}, {"cores", load.cores}};
  }
  if (steady.push_bytes > 0) {
    const double elements = static_cast<double>(job.elements) / job.exchange_period();
    result["wire_bytes_per_element"] = {{"push", ratio(steady.push_bytes, elements)},
                                        {"reply", ratio(steady.reply_bytes, elements)}};
  }
  if (steady.has_rows()) {
    result["row_bytes_per_step"] = {{"push", steady.row_push_bytes},
                                    {"reply", steady.row_reply_bytes}};
  }
  return result;
}

}  // namespace paceline::verdict
