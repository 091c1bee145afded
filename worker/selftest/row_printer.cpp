#include "worker/selftest/row_printer.h"

#include <fmt/format.h>

#include <algorithm>
#include <cstdio>

#include "common/base/json.h"

namespace paceline::selftest {
namespace {

void print_line(const std::string& line) {
  fmt::print("{}\n", line);
  std::fflush(stdout);
}

void print_object(const Json& object) { print_line(to_line(object)); }

void print_columns(std::string_view result, std::string_view group, std::string_view type,
                   std::string_view name, std::string detail) {
  std::ranges::replace(detail, '\n', ' ');
  print_line(fmt::format("{:8} {:6} {:8} {:60} {}", result, group, type, name, detail));
}

}  // namespace

void RowPrinter::heading(const std::vector<std::string>& devices, std::size_t checks) const {
  if (json) return print_object({{"devices", devices}, {"checks", checks}});
  print_line(fmt::format("{}\n", fmt::join(devices, "\n")));
  print_columns("Result", "Group", "Type", "Check", "Largest relative error; method");
}

void RowPrinter::row(const Check& check, const Outcome& outcome) const {
  if (brief && outcome.status == Outcome::kPassed) return;
  const char* status = std::array{"ok", "FAILED", "skipped", "fallback"}[outcome.status];
  if (!json)
    return print_columns(status, check.group, name_of(check.type), check.name, outcome.detail);
  Json object{{"status", status},
              {"group", check.group},
              {"type", name_of(check.type)},
              {"name", check.name},
              {"detail", outcome.detail}};
  for (const auto& [name, figure] : outcome.figures) object[name] = figure;
  print_object(object);
}

void RowPrinter::totals(const StatusCounts& counts) const {
  const auto [passed, failed, skipped, fell_back] = counts;
  if (json) {
    return print_object(
        {{"passed", passed}, {"failed", failed}, {"skipped", skipped}, {"fell_back", fell_back}});
  }
  print_line(fmt::format("\n{} passed, {} failed, {} skipped, {} fell back", passed, failed,
                         skipped, fell_back));
}

}  // namespace paceline::selftest
