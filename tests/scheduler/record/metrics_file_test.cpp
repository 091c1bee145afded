#include "scheduler/record/metrics_file.h"

#include <sys/resource.h>

#include <csignal>
#include <fstream>
#include <set>

#include "common/base/json.h"
#include "common/run/metric_names.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"
#include "scheduler/record/run_files.h"
#include "scheduler/record/run_history.h"
#include "tests/support/catch.h"
#include "tests/support/read_text.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {
namespace {

std::string line_at(int step) {
  return R"({"event":"train","seconds":1.0,"step":)" + std::to_string(step) + "}\n";
}

TEST_CASE("a script that writes its own metrics.jsonl costs neither it nor the run a line") {
  const TempDir run;
  MetricsFile metrics(run.path(), false);
  const bool first = GENERATE(false, true);
  const bool appends = GENERATE(false, true);
  if (!first) metrics.append(line_at(1));
  std::ofstream script(run / kMetricsFile, appends ? std::ios::app : std::ios::out);
  if (first) metrics.append(line_at(1));
  script << "{\"loss\": 1}\n" << std::flush;
  metrics.append(line_at(2));
  CHECK(read_text(find_run_file(run.path(), kMetricsFile)) == line_at(1) + line_at(2));

  MetricsFile(run.path(), true).append(line_at(3));
  CHECK(read_metrics(run.path()) == line_at(1) + line_at(2) + line_at(3));
  MetricsFile(run.path(), false).append(line_at(4));
  CHECK(read_metrics(run.path()) == line_at(4));
  CHECK(read_text(run / kMetricsFile) == (appends && !first ? line_at(1) : "") + "{\"loss\": 1}\n");
}

TEST_CASE("lines that a full disk refused are an error until they are written") {
  const TempDir run;
  MetricsFile metrics(run.path(), false);
  rlimit usual{};
  ::getrlimit(RLIMIT_FSIZE, &usual);
  const rlimit small{50, usual.rlim_max};
  const auto handler = std::signal(SIGXFSZ, SIG_IGN);
  ::setrlimit(RLIMIT_FSIZE, &small);
  for (const int step : {1, 2, 3}) metrics.append(line_at(step));
  std::string failure;
  try {
    metrics.complete();
  } catch (const std::exception& error) {
    failure = error.what();
  }
  ::setrlimit(RLIMIT_FSIZE, &usual);
  std::signal(SIGXFSZ, handler);
  CHECK_THAT(failure, Says("File too large"));
  metrics.complete();
  CHECK(read_text(run / kMetricsFile) == line_at(1) + line_at(2) + line_at(3));
}

TEST_CASE("a metric overwrites no field of its line and no other metric") {
  const TempDir run;
  RunFiles files(run.path());
  const auto record = [&](const MetricSums& metrics) {
    files.record_window({.last = {.number = 6}, .metrics = metrics}, Seconds(2));
    const std::string text = read_text(run / kMetricsFile);
    return parse_json(text.substr(text.rfind('{')));
  };
  MetricSums metrics;
  metrics.samples = 1;
  const Json bare = record(metrics);
  std::set<std::string> names{"loss", "cross-entropy", "metric/step", "metric/loss", ""};
  for (const auto& field : bare.items()) names.insert(field.key());
  for (const std::string& name : names) metrics.add({name, 0.5, 1});
  const Json line = record(metrics);
  CHECK(line.size() == bare.size() + names.size());
  for (const auto& field : bare.items()) {
    CHECK(line[field.key()] == field.value());
    CHECK(line["metric/" + field.key()] == 0.5);
  }
}

TEST_CASE("the field loss stays with the metric that had it first") {
  using Means = MetricNames::Means;
  MetricNames names;
  CHECK(names.as_fields({{"cross-entropy", 1}}) == Means{{"loss", 1}});
  CHECK(names.as_fields({{"loss", 2}}) == Means{{"metric/loss", 2}});
}

TEST_CASE("a metric that only some steps or workers report is the mean over their samples") {
  Metrics metrics(2, wire::SYNC);
  wire::StepReport report;
  report.set_samples(4);
  metrics.add(1, report);
  wire::Metric& loss = *report.add_metrics();
  loss.set_name("loss");
  loss.set_sum(12);
  const MetricSums step = metrics.add(0, report).value().metrics;
  CHECK(step.samples == 8);
  CHECK(step.mean("loss") == 3);
  CHECK(parse_history(format_history({.log = {.window = step}})).log.window.mean("loss") == 3);
}

}  // namespace
}  // namespace paceline::test
