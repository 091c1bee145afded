// Throughput, loss and accuracy against the step.

#include <algorithm>
#include <limits>

#include "scheduler/report/chart.h"
#include "scheduler/report/figures.h"
#include "scheduler/report/sections.h"

namespace paceline::report {
namespace {

// A loss that exploded once would flatten the rest of its curve.
bool spans_decades(const std::vector<Line>& lines) {
  double lowest = std::numeric_limits<double>::max();
  double highest = 0;
  for (const Line& line : lines) {
    for (const Series::Stretch& point : line.points) {
      lowest = std::min(lowest, point.mean);
      highest = std::max(highest, point.mean);
    }
  }
  return highest / 100 > lowest;
}

Html metric_chart(const RunRecord& run, const std::string& name) {
  const bool is_accuracy = name.find("accuracy") != std::string::npos;
  Chart chart{
      .title = name == "loss"       ? "Loss"
               : name == "accuracy" ? "Accuracy"
                                    : name,
      .lines = {{"training", "first", Line::Style::kSolid, curve(run.training, name).stretches()},
                {"validation", "second", Line::Style::kMarked,
                 curve(run.validation, name).stretches()}},
      .y_percent = is_accuracy};
  chart.y_logarithmic = !is_accuracy && spans_decades(chart.lines);
  return draw(chart);
}

}  // namespace

Html throughput_section(const RunRecord& run) {
  constexpr std::size_t kEnoughPoints = 10;
  const std::size_t windows = run.throughput.stretches().size();
  const bool sparse =
      windows < std::min(kEnoughPoints, run.accounted_throughput.stretches().size());
  const Series& series = sparse ? run.accounted_throughput : run.throughput;
  Chart chart{.title = run.paced ? "Samples/s over the job, paced" : "Samples/s over the job",
              .lines = {{"", "good", Line::Style::kMarked, series.stretches()}}};
  for (const RunEvent& change : run.changes.items) {
    if (change.kind != "verdict") chart.marks.push_back(change.step);
  }
  Html content = draw(chart);
  if (!content.empty() && !chart.marks.empty()) {
    content += note("Dotted lines mark restarts and changes of membership.");
  }
  return section("Throughput", content);
}

Html learning_section(const RunRecord& run) {
  std::vector<std::string> names{"loss", "accuracy"};
  for (const Curves* curves : {&run.training, &run.validation}) {
    for (const auto& [name, series] : *curves) {
      if (std::find(names.begin(), names.end(), name) == names.end()) names.push_back(name);
    }
  }
  Html charts;
  Html remarks;
  for (const std::string& name : names) {
    charts += metric_chart(run, name);
    const std::uint64_t gaps =
        curve(run.training, name).gaps() + curve(run.validation, name).gaps();
    if (gaps == 0) continue;
    remarks += note(html("Not drawn, for being NaN or infinite: {} of {}.",
                         {counted(static_cast<double>(gaps), "value"), name}));
  }
  if (!charts.empty()) charts = html("<div class=\"pair\">{}</div>", {charts});
  return section("Loss and accuracy", charts += remarks);
}

}  // namespace paceline::report
