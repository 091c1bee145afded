#include "scheduler/report/scaling.h"

#include <fmt/core.h>

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <span>
#include <tuple>

#include "common/program/console.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"
#include "scheduler/report/chart.h"
#include "scheduler/report/figures.h"
#include "scheduler/report/report.h"
#include "scheduler/report/sections.h"

namespace paceline::report {
namespace {

namespace fs = std::filesystem;

using Points = std::span<const ScalingPoint>;

// The trainer's setting reads "4 GPUs, led by ...", "1 CPU device with ..." or "a paced device".
int devices_of_worker(const RunRecord& run) {
  const std::string text = run.setting("each worker");
  int devices = 1;
  std::from_chars(text.data(), text.data() + text.size(), devices);
  return std::max(devices, 1);
}

std::string workload_of(const RunRecord& run) {
  const std::string network = network_name(run);
  const std::string devices = run.setting("each worker");
  const std::string rate = run.setting("paced-rate");
  std::string text = network.empty() ? "A program" : network;
  if (run.paced) return text + (rate.empty() ? ", paced" : ", paced at " + rate + " samples/s");
  if (devices.find("GPU") != std::string::npos) return text + " on GPUs";
  return devices.empty() ? text : text + " on CPUs";
}

bool is_measured(const ScalingPoint& point) {
  return point.rate > 1e-30 && point.rate < 1e30 && point.devices >= 1 && point.devices < 1e30;
}

std::vector<Points> by_workload(Points points) {
  std::vector<Points> groups;
  while (!points.empty()) {
    std::size_t count = 1;
    while (count < points.size() && points[count].workload == points[0].workload) ++count;
    groups.push_back(points.first(count));
    points = points.subspan(count);
  }
  return groups;
}

// Starts with "./", so that no name can read as a scheme such as "javascript:".
std::string link_to(const ScalingPoint& point, const fs::path& folder) {
  std::error_code ignored;
  std::string link = "./";
  for (const unsigned char letter :
       fs::relative(find_run_file(point.directory, kReportFile), folder, ignored).string()) {
    const bool plain = std::isalnum(letter) != 0 || letter == '/' || letter == '.' || letter == '-';
    link += plain ? std::string(1, static_cast<char>(letter)) : fmt::format("%{:02X}", letter);
  }
  return link;
}

Series::Stretch at(double size, double value) { return {size, value, value, value, 1}; }

Html charts(Points points, const std::string& unit) {
  Line best{"measured", "first", Line::Style::kMarked};
  Line others{"", "plain", Line::Style::kDots};
  Line best_efficiency = best;
  Line other_efficiency = others;
  std::vector<double> sizes;
  for (const ScalingPoint& point : points) {
    if (!is_measured(point)) continue;
    const bool fastest = sizes.empty() || sizes.back() != point.devices;
    if (fastest) sizes.push_back(point.devices);
    (fastest ? best : others).points.push_back(at(point.devices, point.rate));
    (fastest ? best_efficiency : other_efficiency)
        .points.push_back(at(point.devices, point.efficiency));
  }
  if (sizes.empty()) return {};
  const double first = sizes.front();
  const double last = sizes.back();
  const double base = best.points.front().mean;
  const bool wide = last > 16 * first;
  const Line ideal{
      "linear", "plain", Line::Style::kDashed, {at(first, base), at(last, base * last / first)}};
  const Line whole{"linear", "plain", Line::Style::kDashed, {at(first, 1), at(last, 1)}};
  const std::string paced = points[0].paced ? ", paced" : "";
  return html("<div class=\"pair\">{}{}</div>",
              {draw({.title = "Samples/s" + paced,
                     .x_name = unit + "s",
                     .lines = {ideal, others, best},
                     .x_ticks = sizes,
                     .x_logarithmic = wide,
                     .y_logarithmic = wide}),
               draw({.title = "Efficiency" + paced,
                     .x_name = unit + "s",
                     .lines = {whole, other_efficiency, best_efficiency},
                     .x_ticks = sizes,
                     .x_logarithmic = wide,
                     .y_percent = true})});
}

// Of the largest job that was measured.
Html conclusion(Points points, const std::string& unit) {
  const ScalingPoint* largest = &points[0];
  for (const ScalingPoint& point : points) {
    if (is_measured(point) && point.devices > largest->devices) largest = &point;
  }
  if (!is_measured(points[0])) return note("None of these runs has a speed.");
  if (largest == &points[0]) return note("A curve needs runs of different sizes.");
  const std::size_t cause = find_label(largest->bottleneck);
  return html(
      "<p class=\"lead\">{} run at <b>{} times</b> the speed of {}: <b>{} efficiency</b>. {}</p>",
      {counted(largest->devices, unit), rounded(largest->rate / points[0].rate),
       whole(points[0].devices), percent(largest->efficiency, 1),
       cause < kBottlenecks.size() ? std::string(kBottlenecks[cause].limit) + "." : ""});
}

Html workload_section(Points points, const fs::path& folder) {
  const bool by_device = std::any_of(points.begin(), points.end(), [](const ScalingPoint& point) {
    return point.devices > point.workers;
  });
  const std::string unit = by_device ? "device" : "worker";
  std::vector<std::vector<Html>> rows;
  Html bars;
  TimeByBottleneck time{};
  for (const ScalingPoint& point : points) {
    rows.push_back({html("<a href=\"{}\">{}</a> <small>{}</small>",
                         {link_to(point, folder), point.name, point.remark}),
                    whole(point.workers), by_device ? whole(point.devices) : "",
                    whole(point.servers), rounded(point.rate),
                    is_measured(point)
                        ? meter(point.efficiency, "first", percent(point.efficiency, 1))
                        : Html(),
                    point.bottleneck});
    if (!(total_of(point.time) > 0)) continue;
    for (std::size_t cause = 0; cause < time.size(); ++cause) time[cause] += point.time[cause];
    bars += html("<div><span>{}</span>{}<span>{}</span></div>\n",
                 {point.name, cause_bar(point.time), counted(point.devices, unit)});
  }
  Html content = conclusion(points, unit);
  content += charts(points, unit);
  content += table(
      {"Run", "Workers", "Devices", "Servers", "Samples/s", "Efficiency", "Bottleneck"}, rows);
  if (!bars.empty()) {
    content += html("<h3>Where each step goes</h3>{}<div class=\"rows\">{}</div>",
                    {cause_legend(time, false), bars});
  }
  return section(points[0].workload, content);
}

}  // namespace

ScalingPoint::ScalingPoint(const RunRecord& run)
    : directory(run.directory),
      name(run_name(run)),
      workload(workload_of(run)),
      remark(run.local_steps > 0   ? counted(run.local_steps, "local step")
             : run.mode == "async" ? "async"
                                   : ""),
      paced(run.paced),
      workers(run.workers),
      servers(run.servers),
      devices(run.workers * devices_of_worker(run)),
      rate(run.samples_per_second),
      bottleneck(run.verdict.bottleneck),
      time(run.time()) {
  if (run.state == RunRecord::State::kFinished) return;
  remark += fmt::format("{}{}", remark.empty() ? "" : ", ", state_name(run.state));
}

void compare(std::vector<ScalingPoint>& points) {
  const auto order = [](const ScalingPoint& point) {
    const bool measured = is_measured(point);
    return std::tuple(std::string_view(point.workload), !measured, measured ? point.devices : 0,
                      measured ? -point.rate : 0);
  };
  std::ranges::stable_sort(points, {}, order);
  std::map<std::string, int> uses;
  for (const ScalingPoint& point : points) ++uses[point.name];
  const ScalingPoint* base = nullptr;
  for (ScalingPoint& point : points) {
    if (uses[point.name] > 1) point.name = point.directory.string();
    if (base == nullptr || base->workload != point.workload) base = &point;
    if (is_measured(point))
      point.efficiency = point.rate / point.devices / (base->rate / base->devices);
  }
}

std::string scaling_page(const std::vector<ScalingPoint>& points, const fs::path& folder) {
  const bool paced = std::ranges::any_of(points, &ScalingPoint::paced);
  Html body = html(
      "<header><p class=\"kicker\">Paceline runs</p><div><h1>Scaling of {}</h1>{}</div></header>\n",
      {counted(std::ssize(points), "run"),
       paced ? html("<span class=\"tag read\">paced devices</span>") : Html()});
  for (const Points group : by_workload(points)) body += workload_section(group, folder);
  body += html(
      "<footer>Efficiency is a run's speed for each device, over that of the smallest run with the "
      "same network and kind of device. Where sizes are equal, the line takes the fastest "
      "run.</footer>\n");
  return document("Scaling · Paceline", body);
}

std::string scaling_table(const std::vector<ScalingPoint>& points) {
  std::string text;
  const auto row = [&](std::array<std::string, 6> cells) {
    for (std::string& cell : cells) cell = cell.empty() ? "-" : printable(cell);
    text += fmt::format("  {:>7}  {:>7}  {:>10}  {:>10}  {:<10}  {}\n", cells[0], cells[1],
                        cells[2], cells[3], cells[4], cells[5]);
  };
  for (const Points group : by_workload(points)) {
    text += printable(group[0].workload) + "\n";
    row({"workers", "devices", "samples/s", "efficiency", "bottleneck", "run"});
    for (const ScalingPoint& point : group) {
      row({whole(point.workers), whole(point.devices), rounded(point.rate),
           percent(point.efficiency, 1), point.bottleneck,
           point.name + (point.remark.empty() ? "" : " (" + point.remark + ")")});
    }
  }
  return text;
}

}  // namespace paceline::report
