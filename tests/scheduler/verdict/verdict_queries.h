#pragma once

#include <algorithm>
#include <string>

#include "scheduler/verdict/verdict.h"

namespace paceline::test {

inline std::string text_of(const verdict::Verdict& verdict) {
  std::string text;
  for (const std::string& line : verdict.lines("Verdict")) text += line + "\n";
  return text;
}

inline double expected_of(const verdict::Finding& finding, const std::string& change) {
  const auto remedy = std::ranges::find(finding.remedies, change, &verdict::Remedy::change);
  return remedy == finding.remedies.end() ? 0 : remedy->expected_rate;
}

}  // namespace paceline::test
