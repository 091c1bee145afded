// What the links carry, and what the servers hold.

#include <algorithm>
#include <cmath>

#include "scheduler/report/figures.h"
#include "scheduler/report/sections.h"

namespace paceline::report {
namespace {

constexpr std::size_t kMostRows = 16;
constexpr std::size_t kRowsOfLargeJob = 8;
constexpr std::size_t kMostKeys = 10;
constexpr std::array kServerColours{"first", "good", "read", "server", "second", "straggler"};

using Rows = std::vector<std::vector<Html>>;

double or_zero(double figure) { return std::isnan(figure) ? 0 : figure; }

std::string traffic(double bytes) { return bytes > 0 ? size_text(bytes) : ""; }

Html share_meter(double share, const char* colour) {
  return std::isnan(share) ? Html() : meter(share, colour, percent(share));
}

// Of a large job, keeps the members with the highest `load`, and returns a remark on that.
template <typename Use, typename Load>
std::string keep_busiest(std::vector<Use>& members, Load load) {
  const auto count = std::ssize(members);
  if (members.size() <= kMostRows) return "";
  std::ranges::stable_sort(members, std::greater(), load);
  members.resize(kRowsOfLargeJob);
  return " These are the busiest " + whole(kRowsOfLargeJob) + " of " + whole(count) + ".";
}

bool spans_hosts(const RunRecord& run) {
  const auto elsewhere = [&](const std::string& host) {
    return host != run.worker_use.front().host;
  };
  return std::ranges::any_of(run.worker_use, elsewhere, &WorkerUse::host) ||
         std::ranges::any_of(run.server_use,
                             [&](const auto& server) { return elsewhere(server.second.host); });
}

Html server_name(const RunRecord& run, int rank, const ServerUse& server) {
  const bool coloured = !run.keys.empty() && run.server_use.size() <= kServerColours.size();
  return html(
      "{}server {} <small>{}</small>",
      {coloured ? html("<i class=\"key {}\"></i>",
                       {kServerColours[static_cast<std::size_t>(rank) % kServerColours.size()]})
                : Html(),
       std::to_string(rank), server.host});
}

Html server_table(const RunRecord& run) {
  std::vector<std::pair<int, ServerUse>> servers(run.server_use.begin(), run.server_use.end());
  double most = 0;
  double total = 0;
  for (const auto& [rank, server] : servers) {
    most = std::max(most, or_zero(server.bytes_held));
    total += or_zero(server.bytes_held);
  }
  if (most == 0) return {};
  const auto count = static_cast<double>(servers.size());
  std::string remark = "The servers hold " + size_text(total) + " of weights.";
  if (count > 1) remark += " The fullest has " + rounded(most * count / total) + " times the mean.";
  remark += keep_busiest(servers, [](const auto& server) {
    return std::pair(or_zero(server.second.busy), or_zero(server.second.bytes_held));
  });
  Rows rows;
  for (const auto& [rank, server] : servers) {
    rows.push_back({server_name(run, rank, server),
                    meter(server.bytes_held / most, "plain", size_text(server.bytes_held)),
                    share_meter(server.busy, "server"), whole(server.chunks),
                    traffic(server.bytes_received), traffic(server.bytes_sent),
                    traffic(server.bytes_shared)});
  }
  return html(
      "{}{}",
      {table({"Server", "Holds", "Busy", "Chunks", "Received", "Sent", "By shared memory"}, rows),
       note(remark)});
}

Html key_row(const KeyPlace& key, double largest) {
  const std::vector<double>& parts = key.bytes_by_server;
  const auto holders = std::count_if(parts.begin(), parts.end(), [](double b) { return b > 0; });
  const auto fullest = std::max_element(parts.begin(), parts.end()) - parts.begin();
  const std::string place = holders == 1 ? "on server " + std::to_string(fullest)
                                         : "on " + counted(static_cast<double>(holders), "server");
  Html bar;
  if (parts.empty() || parts.size() > kServerColours.size()) {
    bar = html(R"(<i class="first" style="width:{}"></i>)", {css_percent(key.bytes / largest)});
  } else {
    for (std::size_t server = 0; server < parts.size(); ++server) {
      if (parts[server] == 0) continue;
      bar += html(R"(<i class="{}" style="width:{}" title="server {}: {}"></i>)",
                  {kServerColours[server], css_percent(parts[server] / largest),
                   std::to_string(server), size_text(parts[server])});
    }
  }
  return html(
      "<div><span>{}</span><span class=\"bar\">{}</span><span>{} <small>{}</small></span></div>\n",
      {key.name, bar, size_text(key.bytes), parts.size() > 1 ? place : ""});
}

Html key_rows(const RunRecord& run) {
  if (run.keys.empty()) return {};
  const std::size_t shown = std::min(run.keys.size(), kMostKeys);
  Html rows;
  for (std::size_t key = 0; key < shown; ++key) rows += key_row(run.keys[key], run.keys[0].bytes);
  const auto count = static_cast<double>(shown);
  return html("<h3>{}</h3><div class=\"rows thin\">{}</div>",
              {run.key_count > count
                   ? "The largest " + whole(count) + " of " + counted(run.key_count, "key")
                   : "Keys, largest first",
               rows});
}

}  // namespace

Html link_section(const RunRecord& run) {
  std::vector<LinkUse> links = run.link_use;
  if (links.empty()) {
    if (run.worker_use.empty() || !(run.servers > 0)) return {};
    return section("Link use",
                   note(spans_hosts(run) ? "The run was too short to measure its links."
                                         : "No gradients or weights passed between hosts."));
  }
  std::string remark =
      "A link counts as saturated while the network takes less than there is to send, whichever "
      "end is the slower. The rate is that of those times.";
  remark += keep_busiest(links, [](const LinkUse& link) {
    return std::pair(or_zero(link.busy), or_zero(link.sent_per_step + link.received_per_step));
  });
  Rows rows;
  for (const LinkUse& link : links) {
    rows.push_back({link.host + (link.loopback ? " (loopback)" : ""),
                    share_meter(link.busy, "network"), size_text(link.sent_per_step),
                    size_text(link.received_per_step), bit_rate(link.bits_per_second)});
  }
  return section(
      "Link use",
      html("{}{}", {table({"Host", "Saturated", "Out per step", "In per step", "Rate"}, rows),
                    note(remark)}));
}

Html placement_section(const RunRecord& run) {
  Html content = run.servers == 0 ? Html() : server_table(run);
  content += key_rows(run);
  if (run.servers == 0 && !content.empty()) {
    content += note("This run has no servers. The worker holds every key.");
  }
  return section("Key placement", content);
}

Html tables_section(const RunRecord& run) {
  constexpr std::size_t kMostTables = 32;
  if (run.tables.empty()) return {};
  std::vector<TableUse> tables = run.tables;
  std::ranges::stable_sort(tables, std::greater(), &TableUse::bytes);
  double total = 0;
  for (const TableUse& use : tables) total += use.bytes;
  std::string remark = "Tables take " + size_text(total) +
                       " without their backups. The figures for a step are over all workers.";
  if (tables.size() > kMostTables) {
    remark +=
        " These are the largest " + whole(kMostTables) + " of " + whole(std::ssize(tables)) + ".";
    tables.resize(kMostTables);
  }
  const auto unless_zero = [](double count) { return count > 0 ? whole(count) : ""; };
  Rows rows;
  for (const TableUse& use : tables) {
    rows.push_back({use.name, whole(use.width),
                    whole(use.rows) + (use.most_rows > 0 ? " of " + whole(use.most_rows) : ""),
                    meter(use.bytes / tables.front().bytes, "plain", size_text(use.bytes)),
                    traffic(use.memory_limit), unless_zero(use.waiting), unless_zero(use.evictions),
                    whole(use.fetched_per_step), whole(use.pushed_per_step),
                    size_text(use.bytes_per_step)});
  }
  return section(
      "Tables",
      html("{}{}", {table({"Table", "Width", "Rows", "Memory", "Limit", "Waiting", "Evicted",
                           "Fetched per step", "Pushed per step", "Bytes per step"},
                          rows),
                    note(remark)}));
}

}  // namespace paceline::report
