// Where each worker's step goes.

#include <fmt/core.h>

#include <algorithm>
#include <cmath>

#include "scheduler/report/figures.h"
#include "scheduler/report/sections.h"

namespace paceline::report {
namespace {

constexpr std::size_t kMostWorkerRows = 16;
constexpr std::size_t kTellingWorkers = 8;
constexpr std::size_t kMostColumns = 1024;
constexpr std::size_t kStraggler = kBottlenecks.size() - 1;

using Workers = std::vector<const WorkerUse*>;

Html row(const Html& name, const TimeByBottleneck& time, double steps) {
  return html("<div><span>{}</span>{}<span>{}</span></div>\n",
              {name, cause_bar(time), time_text(total_of(time) / steps)});
}

// Of a step, without the wait for others: the largest belongs to the worker that they wait for.
double own_seconds(const WorkerUse& worker) {
  return worker.steps > 0 ? (total_of(worker.time) - worker.time[kStraggler]) / worker.steps : 0;
}

Workers most_telling(Workers workers, const VerdictText& verdict) {
  std::vector<int> named;
  for (const Finding& finding : verdict.findings) {
    named.insert(named.end(), finding.workers.begin(), finding.workers.end());
  }
  std::sort(named.begin(), named.end());
  const auto weight = [&](const WorkerUse* worker) {
    return std::pair(std::binary_search(named.begin(), named.end(), worker->rank),
                     own_seconds(*worker));
  };
  std::ranges::stable_sort(workers, std::greater(), weight);
  workers.resize(kTellingWorkers);
  return workers;
}

// A column for each worker. Each cause is one outline, drawn over those that stack above it.
Html strip(const Workers& workers) {
  const std::size_t columns = std::min(workers.size(), kMostColumns);
  Html layers;
  for (std::size_t top = kBottlenecks.size(); top-- > 0;) {
    Html outline;
    long height = -1;
    bool used = false;
    for (std::size_t column = 0; column < columns; ++column) {
      const TimeByBottleneck& time = workers[column * workers.size() / columns]->time;
      used = used || time[top] > 0;
      double below = 0;
      for (std::size_t cause = 0; cause <= top; ++cause) below += time[cause];
      const long next = std::lround(100 * (1 - below / total_of(time)));
      if (next != height) outline += fmt::format("H{}V{}", column, next);
      height = next;
    }
    if (!used) continue;
    layers += html(R"(<path class="{}" d="M0 100{}H{}V100Z"/>)",
                   {kBottlenecks[top].name, outline, std::to_string(columns)});
  }
  return html(R"(<svg class="strip" viewBox="0 0 {} 100" preserveAspectRatio="none" role="img" )"
              R"(aria-label="Each worker's step, by rank">{}</svg>)"
              R"(<div class="ends note"><span>worker {}</span><span>worker {}</span></div>)",
              {std::to_string(columns), layers, std::to_string(workers.front()->rank),
               std::to_string(workers.back()->rank)});
}

}  // namespace

Html cause_legend(const TimeByBottleneck& time, bool with_shares) {
  Html items;
  for (std::size_t cause = 0; cause < kBottlenecks.size(); ++cause) {
    const double share = time[cause] / total_of(time);
    if (!(share > 0)) continue;
    items += html(
        R"(<li><i class="{}"></i>{} <b>{}</b></li>)",
        {kBottlenecks[cause].name, kBottlenecks[cause].label, with_shares ? percent(share) : ""});
  }
  return html("<ul class=\"legend\">{}</ul>\n", {items});
}

Html cause_bar(const TimeByBottleneck& time) {
  constexpr double kRoomForLabel = 0.08;
  Html parts;
  for (std::size_t cause = 0; cause < kBottlenecks.size(); ++cause) {
    const double share = time[cause] / total_of(time);
    if (!(share > 0)) continue;
    parts += html(R"(<i class="{}" style="width:{}" title="{}: {}">{}</i>)",
                  {kBottlenecks[cause].name, css_percent(share), kBottlenecks[cause].label,
                   percent(share, 1), share >= kRoomForLabel ? percent(share) : ""});
  }
  return html("<span class=\"bar\">{}</span>", {parts});
}

Html breakdown_section(const RunRecord& run) {
  Workers workers;
  double steps = 0;
  for (const WorkerUse& worker : run.worker_use) {
    if (!(total_of(worker.time) > 0)) continue;
    workers.push_back(&worker);
    steps += worker.steps;
  }
  if (workers.empty()) return {};
  Html content = cause_legend(run.time(), true);
  Html rows;
  std::string remark = "Times are of a mean step, without warm-up and validation.";
  if (run.resumed) remark += " They count from the last resume.";
  if (workers.size() > kMostWorkerRows) {
    content += strip(workers);
    rows += row(html("<b>all {}</b>", {counted(std::ssize(workers), "worker")}), run.time(), steps);
    workers = most_telling(workers, run.verdict);
    remark += " The rows are the workers that the verdict names, then the slowest.";
  }
  for (const WorkerUse* worker : workers) {
    rows += row(html("worker {} <small>{}{}</small>",
                     {std::to_string(worker->rank), worker->host, worker->present ? "" : ", lost"}),
                worker->time, worker->steps);
  }
  content += html("<div class=\"rows\">{}</div>{}", {rows, note(remark)});
  return section("Where each step goes", content);
}

}  // namespace paceline::report
