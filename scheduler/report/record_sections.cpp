// The lists at the end of a run's page: what happened, what was skipped, and the settings.

#include <algorithm>

#include "scheduler/report/figures.h"
#include "scheduler/report/sections.h"

namespace paceline::report {
namespace {

constexpr std::size_t kCheckpointsShown = 5;
constexpr std::size_t kMostSettings = 100;
constexpr std::size_t kMostClasses = 100;

Html fact(const Html& name, const Html& value) {
  return html("<dt>{}</dt><dd>{}</dd>\n", {name, value});
}

Html facts(const Html& list) {
  return list.empty() ? Html() : html("<dl class=\"facts\">{}</dl>", {list});
}

Html only_the_last(std::size_t shown, std::uint64_t count, const char* noun) {
  if (shown == count) return {};
  return note("Of " + counted(static_cast<double>(count), noun) + ", the last " +
              std::to_string(shown) + " are shown. metrics.jsonl has them all.");
}

Html class_list(const std::vector<std::string>& names) {
  if (names.empty()) return {};
  Html list;
  for (std::size_t label = 0; label < std::min(names.size(), kMostClasses); ++label) {
    list += html("<li>{} <b>{}</b></li>", {std::to_string(label), names[label]});
  }
  return html("<details><summary>Class names</summary><ul class=\"legend\">{}</ul>{}</details>",
              {list, names.size() > kMostClasses
                         ? note("model.json has all " + whole(std::ssize(names)) + ".")
                         : Html()});
}

}  // namespace

Html events_section(const RunRecord& run) {
  const std::deque<RunEvent>& saved = run.checkpoints.items;
  const std::size_t shown = std::min(saved.size(), kCheckpointsShown);
  std::vector<RunEvent> events(saved.end() - static_cast<std::ptrdiff_t>(shown), saved.end());
  events.insert(events.end(), run.changes.items.begin(), run.changes.items.end());
  std::ranges::sort(events, {}, &RunEvent::order);
  Html list;
  for (const RunEvent& event : events) {
    const char* colour = event.kind == "checkpoint" ? "good"
                         : event.kind == "verdict"  ? "plain"
                                                    : "straggler";
    list += fact(
        html("step {} <small>at {}</small>", {whole(event.step), time_text(event.seconds)}),
        html("<i class=\"key {}\"></i>{}", {colour, event.text.empty() ? event.kind : event.text}));
  }
  Html content = facts(list);
  if (run.restarts > 0) {
    content += note("The job had " + counted(run.restarts, "restart") + "." +
                    (run.restart_cause.empty() ? "" : " Before the last: " + run.restart_cause));
  }
  content += only_the_last(shown, run.checkpoints.count, "checkpoint");
  content += only_the_last(run.changes.items.size(), run.changes.count, "other event");
  return section("Events", content);
}

Html skipped_section(const RunRecord& run) {
  Html list;
  for (const auto& [place, reason] : run.skipped.items) list += fact(place, reason);
  Html content = facts(list);
  content += only_the_last(run.skipped.items.size(), run.skipped.count, "place");
  return section(counted(run.skipped_samples, "unusable sample") + " skipped", content);
}

Html settings_section(const RunRecord& run) {
  Html list;
  for (std::size_t i = 0; i < std::min(run.settings.size(), kMostSettings); ++i) {
    list += fact(run.settings[i].first, run.settings[i].second);
  }
  return section("Settings", facts(list) += class_list(run.class_names));
}

}  // namespace paceline::report
