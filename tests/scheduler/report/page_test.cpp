#include <algorithm>
#include <cmath>
#include <csignal>

#include "common/base/random.h"
#include "common/base/text.h"
#include "common/program/program.h"
#include "common/run/run_directory.h"
#include "scheduler/report/html.h"
#include "scheduler/report/report.h"
#include "scheduler/report/run_reader.h"
#include "scheduler/report/scaling.h"
#include "tests/jobs/runs.h"
#include "tests/scheduler/report/sample_run.h"
#include "tests/support/catch.h"
#include "tests/support/toy_data.h"

namespace paceline::test {
namespace {

using namespace report;
namespace fs = std::filesystem;

RunRecord record_of(const std::string& lines) {
  RunRecord run;
  std::istringstream stream(lines);
  for (std::string line; std::getline(stream, line);) run.add_event(JsonView::parse(line));
  return run;
}

std::string page_in(const fs::path& directory) { return run_page(read_run(directory)); }

// The characters that give a page its structure, and the first letter of each tag.
std::string skeleton(const std::string& page) {
  std::string bones;
  for (std::size_t i = 0; i < page.size(); ++i) {
    if (std::string_view("<>\"'").find(page[i]) != std::string_view::npos) bones += page[i];
    if (page[i] == '<') bones += page[i + 1];
  }
  return bones;
}

bool has_broken_number(const std::string& page) {
  for (const std::string word : {"nan", "inf"}) {
    for (auto at = page.find(word); at != std::string::npos; at = page.find(word, at + 1)) {
      if (std::isalpha(page[at - 1]) == 0 && std::isalpha(page[at + 3]) == 0) return true;
    }
  }
  return false;
}

Finished paceline_report(const Words& arguments) {
  Words command{program("paceline"), "report"};
  command.insert(command.end(), arguments.begin(), arguments.end());
  return Process(command).finish();
}

TEST_CASE("the page gives the verdict first and then each part with its figures") {
  const std::string page = run_page(record_of(SampleRun{}.lines()));
  std::size_t place = 0;
  for (const char* text : {"Limited by decoding",
                           "Devices are idle on gpu.",
                           "gpu has few <code>num_workers</code>.",
                           "Pack gpu with <code>paceline pack</code>.",
                           "+50%",
                           "87.50%",
                           "Where each step goes",
                           "Waiting for decoding <b>40%",
                           "gpu-1",
                           "width:60.00%",
                           "500 ms",
                           "<h2>Throughput",
                           "<h3>Loss",
                           "<h3>Accuracy",
                           "Link use",
                           "93%",
                           "102.2 MB",
                           "940 Mbit/s",
                           "Key placement",
                           "gpu.weight",
                           "width:75.00%",
                           "saved gpu",
                           "lost gpu",
                           "1 unusable sample",
                           "/data/gpu"}) {
    CAPTURE(text);
    place = page.find(text, place);
    REQUIRE(place != std::string::npos);
  }
  for (const char* absent : {"<script", "src=", "href=", "url(", "@import", "aced"}) {
    CHECK_THAT(page, !Says(absent));
  }
  CHECK_THAT(run_page(record_of(SampleRun{.paced = true}.lines())), Says("samples/s, paced"));
}

TEST_CASE("host names and paths and class names stay text") {
  TempDir folder;
  const auto pages = [&](const std::string& in_json, const std::string& on_disk) {
    const fs::path directory = folder / on_disk;
    const std::string summary = R"({"workers":2,"servers":2,"step_ms":null,)";
    write_text(directory / kMetricsFile, SampleRun{.name = in_json, .network = in_json}.lines());
    write_text(directory / kModelFile,
               R"({"format":1,"network":"","class_order":"","layers":[],"class_names":["class )" +
                   in_json + "\"]}");
    write_text(directory / kSummaryFile, summary + R"("status":"ok"})");
    std::vector<ScalingPoint> points(2, ScalingPoint(read_run(directory)));
    compare(points);
    const std::string both = page_in(directory) + scaling_page(points, folder.path());
    write_text(directory / kSummaryFile,
               summary + R"("status":"failed","error":")" + in_json + "\"}");
    return both + page_in(directory);
  };
  const std::string hostile = pages(R"(</style>\"'><script>x(){}&amp;\u001b\u0000\u202e\u00e9)",
                                    "javascript:\"'><img src=x>\xff\xc0\xaf\xed\xa0\x80\n");
  CHECK(skeleton(hostile) == skeleton(pages("plain", "plain")));
  CHECK(is_utf8(hostile));
  CHECK_THAT(hostile, Says("class &#60;/style&#62;&#34;&#39;&#62;&#60;script&#62;x(){}&#38;amp;"
                           "\\x1b\\x00\\u202e\u00e9"));
  CHECK_THAT(hostile, Says("src=x&#62;\\xff\\xc0\\xaf\\xed\\xa0\\x80"));
  CHECK_THAT(hostile, Says("href=\"./javascript%3A%22"));

  Random random(1);
  for (int round = 0; round < 2000; ++round) {
    std::string text(random.below(12), ' ');
    for (char& letter : text) letter = static_cast<char>(random.below(256));
    const std::string markup = Html(text).markup();
    REQUIRE(skeleton(markup).empty());
    REQUIRE(is_utf8(markup));
  }
  CHECK(Html(std::string(1 << 20, '<')).markup().size() < 2 * Html::kLongestText);
}

TEST_CASE("a series keeps its mean and its extremes in bounded memory") {
  const int count = GENERATE(1, 400, 401, 1'000'003);
  Series series;
  Random random(count);
  double sum = 0;
  for (int step = 0; step < count; ++step) {
    const double value = step == count / 3 ? 500 : static_cast<double>(random.below(100));
    series.add(step, value);
    sum += value;
  }
  series.add(count, kUnknown);
  double kept = 0;
  double highest = 0;
  for (const Series::Stretch& stretch : series.stretches()) {
    kept += stretch.mean * static_cast<double>(stretch.points);
    highest = std::max(highest, stretch.highest);
  }
  CHECK(kept == Approx(sum));
  CHECK(highest == 500);
  CHECK(series.gaps() == 1);
  CHECK(series.stretches().size() <= Series::kMostStretches);
  CHECK(std::ssize(series.stretches()) >= std::min(count, 200));
  series.add(0, 1);
  CHECK(series.stretches().back().step == 0);
}

TEST_CASE("the page of a long run of 1024 workers is small and shows the one that is named") {
  const SampleRun sample{.workers = 1024};
  RunRecord run = record_of(sample.lines());
  const JsonView checkpoint =
      JsonView::parse(SampleRun::line("checkpoint", 7, "\"text\":\"kept\""));
  for (int step = 0; step < 100'000; ++step) {
    run.training["loss"].add(50.0 * step, 1 + std::sin(step));
    run.throughput.add(50.0 * step, step % 7);
    if (step < 5000) run.add_event(checkpoint);
  }
  const std::string page = run_page(run);
  CHECK(page.size() < 100'000);
  CHECK_THAT(page, Says("worker 682 <small>gpu-682") && Says("all 1,024 workers") &&
                       Says("busiest 8 of 1,024") && Says("Of 5,001 checkpoints") && Says(">4M<"));
}

TEST_CASE("no figure however wrong breaks the page") {
  const std::string lines = SampleRun{.workers = GENERATE(2, 20)}.lines();
  const std::array<std::string, 11> wrong{"null",   "0",      "-1",   "1e308", "-1e308", "5e-324",
                                          "1e-300", "\"no\"", "[[]]", "{}",    "1e18"};
  Random random(lines.size());
  for (int round = 0; round < 60; ++round) {
    std::string damaged;
    for (std::size_t i = 0; i < lines.size(); ++i) {
      damaged += lines[i];
      if (lines[i] != ':' || std::isdigit(lines[i + 1]) == 0 || random.below(4) > 0) continue;
      damaged += wrong[random.below(wrong.size())];
      i = lines.find_first_of(",}", i) - 1;
    }
    const RunRecord run = record_of(damaged);
    std::vector points{ScalingPoint(run), ScalingPoint(record_of(SampleRun{}.lines()))};
    compare(points);
    const std::string pages = run_page(run) + scaling_page(points, ".");
    CAPTURE(damaged);
    REQUIRE_FALSE(has_broken_number(pages));
    REQUIRE(pages.size() < 100'000);
  }
  const SampleRun sample;
  CHECK_THAT(run_page(record_of(sample.train(1) + sample.train(2, "null"))),
             Says("NaN or infinite: 1 value of loss"));
}

TEST_CASE("a job with no summary is running or crashed and a torn line costs only itself") {
  TempDir folder;
  const SampleRun sample;
  const std::string torn = sample.train(120).substr(0, 60);
  {
    const RunClaim claim(folder.path(), false);
    write_text(folder / kMetricsFile, sample.lines() + torn);
    CHECK_THAT(page_in(folder.path()), Says(">running<") && Says("of 200") &&
                                           Says("Devices are idle") && !Says("could not be read"));
  }
  CHECK_THAT(page_in(folder.path()), Says(">crashed<") && Says("after 100 steps"));

  write_text(folder / kMetricsFile, std::string(100'000, '[') + "\n" + std::string(99, '\0') +
                                        "\n" + torn + "\n" + sample.lines());
  record_failure(folder.path(), "the scheduler was killed", 2, 2);
  CHECK_THAT(page_in(folder.path()),
             Says("failed after 100 steps") && Says("the scheduler was killed") &&
                 Says("Devices are idle") && Says("3 lines of metrics.jsonl could not be read"));
  write_text(folder / "logs/scheduler.log", "");
  write_text(folder / "logs/last-attempt.json", R"({"error":"server 1 died"})");
  write_text(folder / kSummaryFile, R"({"status":"failed","workers":2,"servers":2,"step_ms":null,)"
                                    R"("restarts":1,"shards":[{"chunks":0,"bytes":0}]})");
  record_failure(folder.path(), describe_interruption(SIGTERM), 2, 2);
  CHECK_THAT(page_in(folder.path()), Says(">stopped<") && Says("SIGTERM") &&
                                         Says("1 restart. Before the last: server 1 died") &&
                                         Says("servers hold 10.0 kB"));
}

TEST_CASE("a run of release 0.1.0 gets a page from the fields that it has") {
  TempDir folder;
  write_text(
      folder / kMetricsFile,
      R"({"event":"train","seconds":1.6,"epoch":0,"batch":0,"step":1,"lr":0.07,"samples_per_sec":null,"resident_bytes":40361984,"samples":200,"accuracy":0.1,"loss":2.4}
{"event":"train","seconds":2.1,"epoch":0,"batch":20,"step":21,"lr":0.06,"samples_per_sec":8000.0,"resident_bytes":40361984,"samples":4000,"accuracy":0.5,"loss":1.4}
{"event":"epoch","seconds":2.7,"epoch":0,"step":50,"samples":10000,"accuracy":0.6473,"loss":1.01}
{"event":"validation","seconds":3.0,"epoch":0,"step":50,"samples":10000,"accuracy":0.772,"loss":0.6}
)");
  CHECK_THAT(page_in(folder.path()), Says(">crashed<") && Says("8,000"));
  write_text(
      folder / kSummaryFile,
      R"({"status":"ok","error":null,"workers":2,"servers":1,"steps":50,"samples":10000,"restarts":0,
"samples_per_sec":9039.0,"step_ms":22.14,"val_accuracy":0.772,"val_samples":10000,"skipped_samples":0,
"bottleneck":null,"mode":"sync","seconds":3.1,"shards":[{"host":"vm","chunks":7,"bytes":207656,
"fewest_updates":50,"most_updates":50,"bytes_received":0,"bytes_sent":0,"bytes_shared":83685368}],
"settings":{"network":"mlp, 109386 parameters, input 1x28x28, 10 classes"}})");
  CHECK_THAT(page_in(folder.path()), Says(">mlp<") && Says(">2 workers<") && Says(">1 server<") &&
                                         Says("older releases") && Says("9,039") &&
                                         Says("22.1 ms") && Says("77.20%") && Says("<h3>Loss") &&
                                         Says("83.7 MB"));
}

TEST_CASE("efficiency is against the smallest run of the same network and kind of device") {
  std::vector<ScalingPoint> points;
  for (const SampleRun& sample :
       {SampleRun{.workers = 2, .rate = 710, .devices = "4 GPUs"},
        SampleRun{.workers = 4, .rate = 90, .network = "vgg16"},
        SampleRun{.workers = 1, .rate = 100}, SampleRun{.workers = 1, .rate = 125},
        SampleRun{.workers = 2, .rate = 50, .network = "vgg16"}, SampleRun{.workers = 3, .rate = 0},
        SampleRun{.workers = 8, .rate = 9, .paced = true}}) {
    points.emplace_back(record_of(sample.lines()));
  }
  compare(points);
  std::string efficiencies;
  for (const ScalingPoint& point : points) efficiencies += fmt::format("{:.2f} ", point.efficiency);
  CHECK(efficiencies == "1.00 0.80 0.71 nan 1.00 1.00 0.90 ");
  CHECK_THAT(scaling_page(points, "."), Says("8 devices run at <b>5.68 times") &&
                                            Says("71.0% efficiency") && Says("resnet50, paced"));
}

TEST_CASE("paceline report rebuilds pages and compares runs and refuses what is no run") {
  TempDir folder;
  const std::string one = folder / "one";
  const std::string four = folder / "four";
  const std::string out = folder / "curve.html";
  write_text(folder / "one/metrics.jsonl", SampleRun{.workers = 1, .rate = 100}.lines());
  write_text(folder / "four/metrics.jsonl", SampleRun{.workers = 4, .rate = 300}.lines());
  CHECK(paceline_report({one}).status == 0);
  CHECK(read_text(folder / "one/report.html") == page_in(one));

  const Finished both = paceline_report({four, one, "--out", out, one + "/"});
  CHECK_THAT(both.output, Says("75.0%"));
  CHECK_THAT(read_text(out), Says("Scaling of 2 runs") && Says("href=\"./four/report.html\""));
  CHECK(fs::exists(folder / "four/report.html"));

  CHECK(paceline_report({}).status == 2);
  CHECK(paceline_report({one, "--out", one + "/metrics.jsonl"}).status == 2);
  for (const std::string& wrong : {folder.path().string(), out, one + "x"}) {
    const Finished refused = paceline_report({wrong});
    CHECK(refused.status == 1);
    CHECK_THAT(refused.output, Says(wrong + " is not a run directory"));
  }
}

TEST_CASE("every run ends with its report") {
  Runs runs;
  const fs::path data = write_toy_idx(runs.folder(), 200);
  for (const char* options : {"", "-n 2"}) {
    CAPTURE(options);
    const Run run = runs.train(
        options, data,
        words("--network mlp --batch-size 10 --max-steps 30 --disp-batches 2 --data-val", {data}));
    const std::string page = read_text(run.directory / kReportFile);
    CHECK(page == page_in(run.directory));
    CHECK_THAT(page, Says(">finished<") && Says("Verdict · ") && Says("Where each step goes") &&
                         Says("<h2>Throughput") && Says("<h3>Loss") && Says("fc1") &&
                         Says(fmt::format("{:.2f}%", 100 * run.number("/val_accuracy"))));

    const Words diverging = words("--network mlp --batch-size 10 --max-steps 200 --lr 1e6");
    const Run failed = runs.collect(Process(runs.train_command(options, data, diverging)).finish());
    CHECK_THAT(read_text(failed.directory / kReportFile),
               Says(">failed<") && Says(Html(failed.text("/error")).markup()));
  }

  Process job(runs.train_command("-n 1", data, words("--network mlp --max-steps 100000000")));
  job.await_output("Epoch[1]");
  ::kill(job.members().at("scheduler 0"), SIGKILL);
  const Run killed = runs.collect(job.finish());
  CHECK_THAT(read_text(killed.directory / kReportFile),
             Says("The run failed after") && Says("SIGKILL"));
}

}  // namespace
}  // namespace paceline::test
