#include "launcher/doctor/doctor_report.h"

#include <fmt/core.h>

#include <algorithm>
#include <map>
#include <sstream>

#include "common/base/json.h"
#include "common/base/units.h"
#include "common/program/console.h"

namespace paceline {
namespace {

using Rate = std::optional<double> (*)(const HostReport&);
using Row = std::vector<std::string>;

// Of the typical host's rate. Short measurements differ by less than this.
constexpr double kSlowShare = 0.7;

std::string format_link(double bytes_per_second) {
  const double megabits = bytes_per_second * 8e-6;
  if (megabits >= 1000) return fmt::format("{:.1f} Gbit/s", megabits / 1000);
  return fmt::format("{:.{}f} Mbit/s", megabits, megabits < 10 ? 1 : 0);
}

std::string format_images(double per_second) { return fmt::format("{:.0f} images/s", per_second); }

void note_slow(std::vector<HostReport>& hosts, Rate rate, const char* verb,
               std::string (*format)(double), const char* advice) {
  std::vector<double> rates;
  for (const HostReport& host : hosts) {
    if (rate(host)) rates.push_back(*rate(host));
  }
  if (rates.empty()) return;
  std::ranges::sort(rates);
  const double typical = rates[rates.size() / 2];
  for (HostReport& host : hosts) {
    if (!rate(host) || *rate(host) >= kSlowShare * typical) continue;
    host.warnings.push_back(fmt::format(
        "it {} {}, and the typical host {}. A sync job goes at the pace of its slowest host.\n  {}",
        verb, format(*rate(host)), format(typical), advice));
  }
}

void note_other_data(std::vector<HostReport>& hosts) {
  std::map<std::string, int> counts;
  const HostReport* usual = nullptr;
  for (const HostReport& host : hosts) {
    if (host.data.empty()) continue;
    ++counts[host.data];
    if (usual == nullptr || counts[host.data] > counts[usual->data]) usual = &host;
  }
  for (HostReport& host : hosts) {
    if (host.data.empty() || host.data == usual->data) continue;
    host.problems.push_back(
        fmt::format("it has {}, but {} has {}.\n  Copy the same data to every host.", host.data,
                    usual->name, usual->data));
  }
}

Row row_of(const HostReport& host) {
  const auto cell = [](const auto& value, const auto& format) -> std::string {
    return value ? format(*value) : "-";
  };
  const auto whole = [](int number) { return std::to_string(number); };
  return {printable(host.name),
          host.address.empty() ? "-" : printable(host.address),
          cell(host.gpus, whole),
          cell(host.cores, whole),
          cell(host.memory, format_bytes),
          cell(host.round_trip,
               [](Seconds trip) { return fmt::format("{:.2f} ms", trip.count() * 1e3); }),
          cell(host.sends, format_link),
          cell(host.receives, format_link),
          cell(host.decodes, format_images),
          !host.problems.empty()  ? "problem"
          : host.warnings.empty() ? "ok"
                                  : "warning"};
}

std::string table_of(const std::vector<HostReport>& hosts) {
  constexpr std::size_t kTextColumns = 2;
  std::vector<Row> rows{{"host", "address", "GPUs", "cores", "free memory", "round trip", "sends",
                         "receives", "decodes", "state"}};
  for (const HostReport& host : hosts) rows.push_back(row_of(host));
  std::vector<std::size_t> widths(rows.front().size());
  for (const Row& row : rows) {
    for (std::size_t column = 0; column < row.size(); ++column)
      widths[column] = std::max(widths[column], row[column].size());
  }
  std::string table;
  for (const Row& row : rows) {
    for (std::size_t column = 0; column + 1 < row.size(); ++column) {
      table += column < kTextColumns ? fmt::format("{:<{}}  ", row[column], widths[column])
                                     : fmt::format("{:>{}}  ", row[column], widths[column]);
    }
    table += row.back() + "\n";
  }
  return table;
}

// Hosts with the same remark share one.
std::string remarks_of(const DoctorReport& report, const char* kind,
                       std::vector<std::string> HostReport::*list) {
  std::vector<std::pair<std::string, std::vector<std::string>>> remarks;
  for (const std::string& text : report.job.*list) remarks.push_back({text, {}});
  for (const HostReport& host : report.hosts) {
    for (const std::string& text : host.*list) {
      auto same =
          std::ranges::find_if(remarks, [&](const auto& remark) { return remark.first == text; });
      if (same == remarks.end()) same = remarks.insert(same, {text, {}});
      same->second.push_back(host.name);
    }
  }
  std::string page;
  for (const auto& [text, names] : remarks) {
    std::istringstream lines(
        fmt::format("{}: {}{}{}", kind, format_list(names), names.empty() ? "" : ": ", text));
    for (std::string line; std::getline(lines, line);) page += printable(line) + "\n";
  }
  return page;
}

template <typename Value>
Json or_null(const std::optional<Value>& value) {
  return value ? Json(*value) : Json();
}

}  // namespace

std::size_t DoctorReport::count_problems() const {
  std::size_t count = job.problems.size();
  for (const HostReport& host : hosts) count += host.problems.size();
  return count;
}

void compare_hosts(std::vector<HostReport>& hosts) {
  note_other_data(hosts);
  note_slow(
      hosts, [](const HostReport& host) { return std::min(host.sends, host.receives); },
      "has a link of", format_link,
      "Check its cable and port, or choose another network with --interface.");
  note_slow(
      hosts, [](const HostReport& host) { return host.decodes; }, "decodes", format_images,
      "Look for other load on its cores or its disk, or leave it out of the host file.");
}

std::string to_page(const DoctorReport& report) {
  std::string page = table_of(report.hosts) + "\n";
  for (const std::string& note : report.notes) page += note + "\n";
  page += remarks_of(report, "warning", &HostReport::warnings);
  page += remarks_of(report, "problem", &HostReport::problems);
  const std::size_t problems = report.count_problems();
  return page +
         (problems == 0 ? "No problem found.\n" : format_count(problems, "problem") + " to fix.\n");
}

std::string to_json(const DoctorReport& report) {
  Json hosts = Json::array();
  for (const HostReport& host : report.hosts) {
    hosts.push_back(
        {{"host", host.name},
         {"address", host.address.empty() ? Json() : Json(host.address)},
         {"gpus", or_null(host.gpus)},
         {"cores", or_null(host.cores)},
         {"free_memory_bytes", or_null(host.memory)},
         {"round_trip_seconds", host.round_trip ? Json(host.round_trip->count()) : Json()},
         {"sent_bytes_per_sec", or_null(host.sends)},
         {"received_bytes_per_sec", or_null(host.receives)},
         {"decoded_images_per_sec", or_null(host.decodes)},
         {"problems", host.problems},
         {"warnings", host.warnings}});
  }
  return to_text({{"ok", report.count_problems() == 0},
                  {"hosts", hosts},
                  {"problems", report.job.problems},
                  {"warnings", report.job.warnings},
                  {"notes", report.notes}},
                 2);
}

}  // namespace paceline
