#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <map>
#include <set>

#include "common/base/units.h"
#include "common/link/local_period.h"
#include "scheduler/verdict/explanation.h"

namespace paceline::verdict {
namespace {

// Of a link's bytes, for a remedy that helps only rows, or only keys.
constexpr double kNotableShare = 0.3;

std::string bytes_text(double bytes) { return format_bytes(static_cast<std::uint64_t>(bytes)); }

std::string format_link_rate(double bits) {
  return bits < 1e9 ? format_figure(bits / 1e6) + " Mbit/s" : format_figure(bits / 1e9) + " Gbit/s";
}

Option scale_link(const Facts& facts, const char* change, double amount, std::string text,
                  double factor) {
  Option option{change, amount, std::move(text), facts.before};
  option.stages.link *= factor;
  return option;
}

// The links that are as slow as the first, and carry as much.
std::vector<const LinkLoad*> limiting_links(const Breakdown& breakdown) {
  constexpr double kAlike = 0.8;
  const LinkLoad& first = breakdown.links.front();
  std::vector<const LinkLoad*> links;
  for (const LinkLoad& link : breakdown.links) {
    if (link.typical_busy >= kAlike * first.typical_busy &&
        link.bytes() >= kAlike * first.bytes()) {
      links.push_back(&link);
    }
  }
  return links;
}

// With a server on each worker's host, that host's share of the keys never crosses a link.
void offer_servers(const Facts& facts, Explanation& result) {
  const Breakdown& breakdown = facts.breakdown;
  const LinkLoad& limit = breakdown.links.front();
  // If some workers reduce together, so will those that now have every server on their own host.
  const bool reduces = std::ranges::any_of(
      facts.job.workers, [](const auto& worker) { return worker.second.sharers > 1; });
  std::map<std::string, double> hosts;  // the workers on each that would use its link
  double workers = 0;
  for (const WorkerLoad& worker : breakdown.workers) {
    double& local = hosts[facts.job.workers.at(worker.rank).network];
    if (reduces && local > 0) continue;
    ++local;
    ++workers;
  }
  std::set<std::string> served_hosts;
  for (const auto& [rank, server] : facts.job.servers) {
    if (hosts.contains(server.network)) served_hosts.insert(server.network);
  }
  // So it is already. What the links carry beyond that is for backups or checkpoints.
  if (served_hosts.size() == hosts.size() && facts.job.servers.size() == hosts.size()) return;
  const auto count = static_cast<double>(hosts.size());
  const double sharers = static_cast<double>(breakdown.workers.size()) / workers;
  const double push = breakdown.push_bytes + sharers * breakdown.row_push_bytes;
  const double reply = breakdown.reply_bytes + sharers * breakdown.row_reply_bytes;
  double bytes = 0;
  for (const auto& [network, local] : hosts) {
    const double own = local * (count - 1) / count;
    const double served = (workers - local) / count;
    bytes = std::max({bytes, own * push + served * reply, own * reply + served * push});
  }
  if (bytes > 0.85 * limit.bytes()) return;
  const auto servers = static_cast<double>(facts.job.servers.size());
  if (servers == 1 && breakdown.workers.size() > 1) {
    result.finding.evidence += " Every worker's traffic goes to the only server, which is there.";
  }
  // With -s, a host that is listed several times gets several servers.
  const std::string how =
      breakdown.workers.size() > hosts.size() ? "no `-s`" : fmt::format("`-s {}`", count);
  Option option =
      scale_link(facts, "servers", count,
                 count == 1 ? "with the server on the workers' host"
                            : fmt::format("add servers; with one on each worker's host ({})", how),
                 bytes / limit.bytes());
  option.stages.server *= std::min(servers / count, 1.0);
  result.options.push_back(std::move(option));
}

void offer_wire_type(const Facts& facts, Explanation& result) {
  const Breakdown& breakdown = facts.breakdown;
  const double narrow = 2 * static_cast<double>(facts.job.elements);
  if (facts.job.takes_local_steps() || breakdown.reply_bytes < 1.5 * narrow) return;
  const double rows = breakdown.links.front().row_share();
  if (rows > 1 - kNotableShare) return;
  // Pushes of 2 bits stay as they are, but then replies are the fuller direction.
  result.options.push_back(
      scale_link(facts, "wire-dtype", 16, "with " + facts.phrase("wire-dtype"), 0.5 + rows / 2));
}

// The share of today's time on the link that the whole model would take, once and in 4 bits.
double int4_exchange_share(const Facts& facts) {
  const JobOutline& job = facts.job;
  const double now = std::max(facts.breakdown.push_bytes, facts.breakdown.reply_bytes);
  int sharers = 1;  // that now cross the link as one
  for (const auto& [rank, worker] : job.workers) sharers = std::max(sharers, worker.sharers);
  if (job.local_steps.wire_type() == "int4" || now <= 0) return job.exchange_period();
  return sharers * bytes_per_element(Coding::kInt4) * static_cast<double>(job.elements) / now;
}

void offer_local_steps(const Facts& facts, Explanation& result) {
  // From here on it is the first remedy.
  constexpr double kHopeless = 5;
  const JobOutline& job = facts.job;
  const double compute = facts.breakdown.typical_compute();
  double at_best = facts.before.link;
  for (const Option& other : result.options) at_best *= other.stages.link / facts.before.link;
  if (!job.takes_local_steps() && at_best < kLinkTooSlowForSync * compute) return;

  const double exchange = facts.before.link * int4_exchange_share(facts);
  const auto period = static_cast<double>(
      std::max(fitting_local_steps(exchange, compute), job.local_steps.period()));
  if (period == job.exchange_period() && job.local_steps.wire_type() == "int4") return;
  Option option{"local-steps", period, "with " + facts.phrase("local-steps", period), facts.before};
  if (!job.takes_local_steps()) {
    option.text += job.async ? ", in sync mode" : "";
    option.text += " (check the accuracy)";
    option.stages.async = false;
  }
  option.stages.streamed = true;
  option.stages.link = exchange / period;
  option.stages.server *= job.exchange_period() / period;
  const bool first = job.takes_local_steps() || at_best >= kHopeless * compute;
  result.options.insert(first ? result.options.begin() : result.options.end(), std::move(option));
}

void offer_faster_link(const Facts& facts, double rate, bool several, Explanation& result) {
  // What TCP makes of a link's stated rate.
  constexpr double kGoodput = 0.94;
  constexpr std::array kGigabits{1.0, 2.5, 10.0, 25.0, 100.0, 200.0, 400.0, 800.0};
  const LinkLoad& limit = facts.breakdown.links.front();
  const double needed = std::max(8 * limit.bytes() / facts.breakdown.typical_compute(), 1.5 * rate);
  const auto* speed = std::ranges::find_if(
      kGigabits, [&](double gigabits) { return gigabits * 1e9 * kGoodput >= needed; });
  if (speed == kGigabits.end()) return;
  result.options.push_back(
      scale_link(facts, "link", *speed * 1e9,
                 several ? fmt::format("with links of {:g} Gbit/s", *speed)
                         : fmt::format("with a link of {:g} Gbit/s for {}", *speed, limit.host),
                 rate / (*speed * 1e9 * kGoodput)));
  double& link = result.options.back().stages.link;
  link = std::max(link, std::min(facts.breakdown.encryption.least_time(), facts.before.link));
}

// For a cost that comes once a step.
void offer_larger_batch(const Facts& facts, Explanation& result) {
  Option& option =
      result.options.emplace_back(Option{"batch", 2 * facts.breakdown.workers.front().batch,
                                         "with batches of twice the size", facts.before});
  for (Stages::Worker& worker : option.stages.workers) {
    worker = {2 * worker.batch, 2 * worker.devices, 2 * worker.input};
  }
}

// Half of the time that rows take in `stage` is for fetching, which can pass behind the computing.
void offer_prefetch(const Facts& facts, double Stages::*stage, double row_share,
                    Explanation& result) {
  if (!facts.job.has_tables || facts.job.fetches_ahead) return;
  Option& option = result.options.emplace_back(
      Option{"prefetch", 0, "with " + facts.phrase("prefetch"), facts.before});
  option.stages.*stage -=
      std::min(row_share * (facts.before.*stage) / 2, facts.breakdown.typical_compute());
}

void offer_fewer_rows(const Facts& facts, double row_share, Explanation& result) {
  // Of the distinct ids in a batch that doubles, if ids follow Zipf's law.
  constexpr double kGrowth = 0.75;
  // Of a row's bytes, since its id stays.
  constexpr double kSavedByHalving = 0.45;
  offer_prefetch(facts, &Stages::link, row_share, result);
  offer_larger_batch(facts, result);
  result.options.back().text += ", if popular ids repeat in them";
  result.options.back().stages.link *= 1 + kGrowth * row_share;
  result.options.push_back(scale_link(facts, "row-width", 0.5,
                                      "with rows of half the width (check the accuracy)",
                                      1 - kSavedByHalving * row_share));
}

}  // namespace

Explanation explain_network(const Facts& facts) {
  const Breakdown& breakdown = facts.breakdown;
  Explanation result{.subject = "the network"};
  if (breakdown.links.empty() || breakdown.link_time() <= 0) {
    result.finding.evidence = "The run was too short to measure its links.";
    return result;
  }
  const LinkLoad& limit = breakdown.links.front();
  const std::vector<const LinkLoad*> links = limiting_links(breakdown);
  Finding& finding = result.finding;
  for (const LinkLoad* link : links) {
    finding.hosts.push_back(link->host);
    finding.workers.insert(finding.workers.end(), link->workers.begin(), link->workers.end());
    finding.servers.insert(finding.servers.end(), link->servers.begin(), link->servers.end());
  }
  const double rate = 8 * limit.bytes() / breakdown.link_time();
  finding.evidence = fmt::format(
      "The {} of {} sends {} and receives {} a step, which takes {} at {}; computing takes {}.",
      limit.loopback ? "loopback" : "link", limit.host, bytes_text(limit.sent),
      bytes_text(limit.received), format_time(breakdown.link_time()), format_link_rate(rate),
      format_time(breakdown.typical_compute()));
  if (links.size() == 2) {
    finding.evidence += fmt::format(" That of {} is as full.", links.back()->host);
  } else if (links.size() > 2) {
    finding.evidence += fmt::format(" Those of {} more hosts are as full.", links.size() - 1);
  }
  if (3 * limit.metered < limit.busy) {
    finding.evidence += " Little of that was seen to queue, so some may be latency or coding.";
  }
  if (const std::string remark = facts.phrase("overlap");
      !remark.empty() && !facts.job.takes_local_steps())
    finding.evidence += " " + remark;
  const double rows = limit.row_share();
  if (rows >= 0.01) {
    finding.evidence +=
        fmt::format(" Rows of embeddings are {} of its bytes.", format_percent(rows));
  }
  if (!limit.loopback) {
    offer_servers(facts, result);
  } else if (rows <= 1 - kNotableShare) {
    result.options.push_back(
        scale_link(facts, "transport", 0, "with " + facts.phrase("transport"), rows));
  }
  if (rows >= kNotableShare) offer_fewer_rows(facts, rows, result);
  offer_wire_type(facts, result);
  if (limit.loopback) return result;
  if (!facts.job.has_tables && !breakdown.has_rows()) offer_local_steps(facts, result);
  offer_faster_link(facts, rate, links.size() > 1, result);
  return result;
}

std::string describe_encryption(const Breakdown& breakdown, bool awaited) {
  // Of a host's cores; or of a step, since only a few threads can share the work.
  constexpr double kLargeShareOfCores = 0.1;
  constexpr double kLargeShareOfStep = 0.25;
  const EncryptionLoad& load = breakdown.encryption;
  if (load.least_time() < kLargeShareOfCores * breakdown.step &&
      (!awaited || load.working < kLargeShareOfStep * breakdown.step)) {
    return "";
  }
  return fmt::format(
      "Encryption takes {} of processor time a step on {}, which is {} of its {}.{} On a network "
      "that you trust, `--no-encrypt` saves it all.",
      format_time(load.working), load.host, format_percent(load.least_time() / breakdown.step),
      format_count(static_cast<int>(load.cores), "core"),
      load.outdated ? " A current OpenSSL would save much of that." : "");
}

Explanation explain_own_reduction(const Facts& facts) {
  const auto& workers = facts.breakdown.workers;
  Explanation result{.subject = "the script's own all-reduce"};
  result.finding.evidence = fmt::format(
      "Every worker waits {} a step or more for it after backward; computing takes {}. Paceline "
      "does not carry these gradients, so it cannot tell which link is the slow one.",
      format_time(std::ranges::min_element(workers, {}, &WorkerLoad::exchange)->exchange()),
      format_time(facts.breakdown.typical_compute()));
  if (facts.job.has_tables)
    result.finding.evidence += " Some of that wait is for the rows of tables.";
  offer_larger_batch(facts, result);
  return result;
}

Explanation explain_server(const Facts& facts) {
  const Breakdown& breakdown = facts.breakdown;
  Explanation result{.subject = facts.job.alone ? "the update on the host" : "a busy server"};
  if (breakdown.server_time() <= 0) {
    if (!facts.job.alone) {
      result.finding.evidence = "The run was too short to measure its servers.";
      return result;
    }
    const WorkerLoad& worker = breakdown.workers.front();
    result.finding.workers = {worker.rank};
    result.finding.evidence = fmt::format(
        "This worker is its own server, and waits {} a step for that; computing takes {}.",
        format_time(worker.exchange()), format_time(worker.devices()));
    offer_larger_batch(facts, result);
    return result;
  }
  const ServerLoad& worst = *std::ranges::max_element(breakdown.servers, {}, &ServerLoad::busy);
  const auto wait = [](const WorkerLoad& worker) { return worker.parts[kServer]; };
  const double shortest_wait = wait(*std::ranges::min_element(breakdown.workers, {}, wait));
  if (worst.busy < 0.5 * shortest_wait) {
    result.subject = "the servers' replies";
    result.finding.servers = {worst.rank};
    result.finding.evidence = fmt::format(
        "Every worker waits {} a step or more, but {}, the busiest, needs only {}. The rest goes "
        "to passing messages and coding values, so more servers would not help.",
        format_time(shortest_wait), name_members("server", {worst.rank}, facts.job.servers),
        format_time(worst.busy));
    offer_prefetch(facts, &Stages::server, 1, result);
    offer_larger_batch(facts, result);
    return result;
  }
  double after_relief = 0;
  for (const ServerLoad& server : breakdown.servers) {
    const bool guilty = server.busy > 0.7 * worst.busy;
    if (guilty) result.finding.servers.push_back(server.rank);
    after_relief = std::max(after_relief, guilty ? server.working : server.busy);
  }
  const bool starved = worst.working < 0.6 * worst.busy;
  result.finding.evidence =
      fmt::format("{} needs {} for a step's updates, {}; computing takes {}.",
                  name_members("Server", {worst.rank}, facts.job.servers), format_time(worst.busy),
                  starved ? fmt::format("because it gets a core for only {} of that time",
                                        format_percent(worst.working / worst.busy))
                          : fmt::format("on {}", format_count(std::max(worst.cores, 1), "core")),
                  format_time(breakdown.typical_compute()));
  if (std::vector<int> others = result.finding.servers; others.size() > 1) {
    std::erase(others, worst.rank);
    result.finding.evidence +=
        fmt::format(" As busy: {}.", name_members("server", others, facts.job.servers));
  }
  Option option{.stages = facts.before};
  if (starved) {
    option.change = "server-cores";
    option.amount = 1;
    option.text = fmt::format("with a core kept free for {}",
                              name_members("server", result.finding.servers, facts.job.servers));
    option.stages.server = after_relief;
  } else {
    const double factor = std::clamp(std::ceil(worst.busy / breakdown.typical_compute()), 2.0, 8.0);
    option.change = "servers";
    option.amount = factor * static_cast<double>(facts.job.servers.size());
    option.text =
        fmt::format("with {0} servers (`-s {0}`), each on cores of its own", option.amount);
    option.stages.server /= factor;
  }
  result.options.push_back(std::move(option));
  return result;
}

}  // namespace paceline::verdict
