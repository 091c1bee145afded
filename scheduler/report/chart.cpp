#include "scheduler/report/chart.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>

#include "scheduler/report/figures.h"

namespace paceline::report {
namespace {

constexpr double kIntervals = 5;
constexpr std::size_t kMostDots = 24;

struct Axis {
  double low = 0;
  double high = 1;
  bool logarithmic = false;
  std::vector<double> ticks;

  std::string label(double tick) const { return brief(tick, logarithmic ? 0 : ticks.back()); }

  // From 0 to 1.
  double place(double value) const {
    const double part =
        logarithmic ? std::log(value / low) / std::log(high / low) : (value - low) / (high - low);
    return part > 0 ? std::min(part, 1.0) : 0;
  }
};

// Includes zero, so that a small change looks small.
Axis linear_axis(double low, double high, double least_interval, bool ends_on_tick) {
  low = std::min(low, 0.0);
  high = std::max(high, 0.0);
  if (high - low < 1e-100) high = low + 1;
  const double rough = std::max((high - low) / kIntervals, least_interval);
  double interval = std::pow(10, std::floor(std::log10(rough)));
  for (const double factor : {2.0, 2.5, 2.0}) {
    if (interval < rough * 0.999) interval *= factor;
  }
  const int first = static_cast<int>(std::floor(low / interval));
  const int last = static_cast<int>(ends_on_tick ? std::ceil(high / interval - 1e-9)
                                                 : std::floor(high / interval + 1e-9));
  Axis axis{.low = first * interval, .high = std::max(high, last * interval)};
  for (int tick = first; tick <= last; ++tick) axis.ticks.push_back(tick * interval);
  return axis;
}

Axis logarithmic_axis(double low, double high) {
  const int first = static_cast<int>(std::floor(std::log10(low)));
  const int decades = std::max(1, static_cast<int>(std::ceil(std::log10(high))) - first);
  const int stride = static_cast<int>(std::ceil(decades / kIntervals));
  Axis axis{.logarithmic = true};
  for (int decade = 0; decade < decades + stride; decade += stride) {
    axis.ticks.push_back(std::pow(10, first + decade));
  }
  axis.low = axis.ticks.front();
  axis.high = axis.ticks.back();
  return axis;
}

class Plot {
 public:
  explicit Plot(const Chart& chart) : chart_(chart) {
    double last_step = 0;
    double lowest = std::numeric_limits<double>::max();
    double highest = -lowest;
    for (const Line& line : chart.lines) {
      for (const Series::Stretch& point : line.points) {
        last_step = std::max(last_step, point.step);
        lowest = std::min(lowest, point.mean);
        highest = std::max(highest, point.mean);
      }
    }
    for (const double mark : chart.marks) {
      if (mark < 1e100) last_step = std::max(last_step, mark);
    }
    y_ = chart.y_logarithmic && lowest > 1e-100 ? logarithmic_axis(lowest, highest)
                                                : linear_axis(lowest, highest, 0, true);
    x_ = linear_axis(0, last_step, 1, false);
    if (chart.x_ticks.empty()) return;
    const double first = chart.x_ticks.front();
    x_ = {.low = chart.x_logarithmic ? first : 0,
          .high = last_step,
          .logarithmic = chart.x_logarithmic};
    // Labels must not touch on a phone. The last is kept.
    for (std::size_t i = chart.x_ticks.size(); i-- > 0;) {
      const double tick = chart.x_ticks[i];
      if (x_.ticks.empty() || x_.place(x_.ticks.back()) - x_.place(tick) > 0.11) {
        x_.ticks.push_back(tick);
      }
    }
  }

  Html axes() const {
    Html drawn;
    for (const double tick : y_.ticks) {
      drawn += html(
          R"(<line class="grid" x2="100%" y1="{}" y2="{}"/><text class="y" x="-8" y="{}">{}</text>)",
          {y(tick), y(tick), y(tick),
           chart_.y_percent ? brief(tick * 100, 0) + "%" : y_.label(tick)});
    }
    for (const double tick : x_.ticks) {
      drawn += html(R"(<text x="{}" y="100%" dy="18">{}</text>)", {x(tick), x_.label(tick)});
    }
    for (const double mark : chart_.marks) {
      drawn += html(R"(<line class="mark" x1="{}" x2="{}" y2="100%"/>)", {x(mark), x(mark)});
    }
    return drawn += html(R"(<text x="50%" y="100%" dy="36">{}</text>)", {chart_.x_name});
  }

  // In a square of 1000, which is stretched over the plot.
  Html path(const Line& line) const {
    if (line.style == Line::Style::kDots) return {};
    Html middle;
    Html band;
    bool merged = false;
    for (const Series::Stretch& point : line.points) {
      middle += vertex(point.step, point.mean);
      band += vertex(point.step, point.highest);
      merged = merged || point.points > 1;
    }
    for (std::size_t i = line.points.size(); i-- > 0;) {
      band += vertex(line.points[i].step, line.points[i].lowest);
    }
    return html(
        R"({}<polyline class="{}{}" points="{}"/>)",
        {merged ? html(R"(<polygon class="band {}" points="{}"/>)", {line.colour, band}) : Html(),
         line.colour, line.style == Line::Style::kDashed ? " dashed" : "", middle});
  }

  Html dots(const Line& line) const {
    const std::size_t most = line.style == Line::Style::kDots     ? line.points.size()
                             : line.style == Line::Style::kMarked ? kMostDots
                             : line.style == Line::Style::kSolid  ? 1
                                                                  : 0;
    Html drawn;
    if (line.points.size() > most) return drawn;
    for (const Series::Stretch& point : line.points) {
      drawn += html(R"(<circle class="{}" cx="{}" cy="{}" r="4"><title>{} {}: {}</title></circle>)",
                    {line.colour, x(point.step), y(point.mean), chart_.x_name, whole(point.step),
                     chart_.y_percent ? percent(point.mean, 1) : rounded(point.mean)});
    }
    return drawn;
  }

 private:
  std::string x(double value) const { return css_percent(x_.place(value)); }
  std::string y(double value) const { return css_percent(1 - y_.place(value)); }
  std::string vertex(double step, double value) const {
    return fmt::format("{:.1f},{:.0f} ", 1000 * x_.place(step), 1000 * (1 - y_.place(value)));
  }

  const Chart& chart_;
  Axis x_;
  Axis y_;
};

}  // namespace

Html draw(const Chart& chart) {
  const auto blank = [](const Line& line) { return line.points.empty(); };
  if (std::all_of(chart.lines.begin(), chart.lines.end(), blank)) return {};
  const Plot plot(chart);
  Html legend;
  Html paths;
  Html dots;
  for (const Line& line : chart.lines) {
    if (blank(line)) continue;
    paths += plot.path(line);
    dots += plot.dots(line);
    if (line.name.empty()) continue;
    legend +=
        html(R"(<li><i class="{} {}"></i>{}</li>)",
             {line.colour, line.style == Line::Style::kDashed ? "dashed" : "stroke", line.name});
  }
  return html(
      "<figure><figcaption><h3>{}</h3><ul class=\"legend\">{}</ul></figcaption>\n"
      "<div class=\"plot\"><svg role=\"img\" aria-label=\"{} by {}\">{}\n"
      "<svg viewBox=\"0 0 1000 1000\" preserveAspectRatio=\"none\">{}</svg>\n"
      "{}</svg></div></figure>\n",
      {chart.title, legend, chart.title, chart.x_name, plot.axes(), paths, dots});
}

}  // namespace paceline::report
