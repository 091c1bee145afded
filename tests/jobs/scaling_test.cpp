#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>

#include "tests/jobs/runs.h"
#include "tests/support/catch.h"
#include "worker/device/paced/pacer.h"

namespace paceline::test {
namespace {

TEST_CASE("a paced device makes up for waking late but not for idling") {
  const auto at = [](double seconds) { return Time(Seconds(seconds)); };
  Pacer pacer;
  CHECK(pacer.begin(at(0), at(0), Seconds(4)) == at(4));
  pacer.end(at(5));
  CHECK(pacer.begin(at(0), at(5), Seconds(4)) == at(8));
  pacer.end(at(9));
  // Its stream waited for an event until 12.
  CHECK(pacer.begin(at(0), at(12), Seconds(4)) == at(15));
  pacer.end(at(16));
  CHECK(pacer.begin(at(20), at(20), Seconds(4)) == at(24));
}

TEST_CASE("paced workers update every weight with the same bytes on any transport") {
  Runs runs;
  const auto train = [&](const std::string& options, const std::string& flags) {
    const Run run = runs.launch(options, words("paceline-worker --network lenet --benchmark 1 "
                                               "--image-shape 1,28,28 --num-classes 10 --wd 0 "
                                               "--initializer zero --paced-rate 1e4 " +
                                               flags));
    CAPTURE(run.output);
    REQUIRE(run.status == 0);
    CHECK_THAT(run.output, Says("paced"));
    return run.weights();
  };
  const std::vector<float> shared = train("-n 2 -s 1", "--max-steps 5");
  CHECK(std::ranges::count(shared, 0.0F) < 10);
  CHECK(std::set(shared.begin(), shared.end()).size() > shared.size() / 2);
  CHECK((train("-n 2 -s 3", "--max-steps 5 --transport tcp") == shared));
}

TEST_CASE("bench scaling gives the efficiency at each size against one worker") {
  const TempDir out;
  Words command = words(
      "bench scaling --network mlp -n3 --image-shape 1,8,8 --steps=2 --json "
      "--batch-size 10 --paced-rate 500 --out");
  command.insert(command.begin(), program("paceline"));
  command.push_back(out.path());
  const Finished finished = Process(command).finish();
  CAPTURE(finished.output);
  REQUIRE(finished.status == 0);
  std::vector<nlohmann::json> points;
  std::istringstream lines(finished.output);
  for (std::string line; std::getline(lines, line);) points.push_back(nlohmann::json::parse(line));
  REQUIRE(points.size() == 3);
  const double alone = points.front().at("samples_per_sec");
  for (int workers = 1; workers <= 3; ++workers) {
    const nlohmann::json& point = points[workers - 1];
    const Run run{{}, out.path() / ("workers-" + std::to_string(workers))};
    CHECK(point.at("workers") == workers);
    CHECK(point.at("paced") == true);
    CHECK(run.number("/steps") == 5);
    CHECK(point.at("efficiency") == run.number("/samples_per_sec") / (workers * alone));
  }
}

TEST_CASE("bench scaling names a wrong flag of its own or of the workers") {
  const auto [flags, cause] = GENERATE(table<std::string, std::string>(
      {{"--steps", "needs a value"}, {"--sizes 0", "--sizes"}, {"--network none", "none"}}));
  Words command = words("bench scaling " + flags);
  command.insert(command.begin(), program("paceline"));
  const Finished finished = Process(command).finish();
  CHECK(finished.status == 2);
  CHECK_THAT(finished.output, Says(cause));
}

}  // namespace
}  // namespace paceline::test
