#pragma once

#include <string>
#include <vector>

#include "scheduler/report/html.h"
#include "scheduler/report/series.h"

namespace paceline::report {

struct Line {
  enum class Style : std::uint8_t {
    kSolid,   // with a band between the extremes of each stretch
    kMarked,  // with a dot on each point, if they are few
    kDots,
    kDashed,
  };

  std::string name;  // empty: not in the legend
  const char* colour = "";
  Style style = Style::kSolid;
  std::vector<Series::Stretch> points;  // finite, by rising step
};

struct Chart {
  std::string title;
  std::string x_name = "step";
  std::vector<Line> lines;
  std::vector<double> marks;    // steps at which something happened
  std::vector<double> x_ticks;  // empty: round numbers from zero
  bool x_logarithmic = false;
  bool y_logarithmic = false;
  bool y_percent = false;
};

// An SVG that fills the width it is given, while its text keeps its size. Nothing if no line has a
// point.
Html draw(const Chart& chart);

}  // namespace paceline::report
