// What the launcher does for a Python script. These use no package, so they start quickly.

#include <fmt/format.h>

#include <fstream>
#include <map>
#include <sstream>

#include "tests/cluster/mock_ssh.h"
#include "tests/support/catch.h"

namespace paceline::test {
namespace {

using Environment = std::map<std::string, std::string>;

// Worker 0 proves that it can listen on its port, as torch.distributed would.
constexpr const char* kShowVariables = R"(
import os, socket, sys
if os.environ["RANK"] == "0":
    socket.create_server((os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
shown = ("RANK", "SIZE", "_ADDR", "_PORT", "IFNAME", "BUFFERED", "THREADS", "DEVICES", "GPUS")
print("ENV", *(f"{k}={v}" for k, v in os.environ.items() if k.endswith(shown)), "")
)";

Words python(const Runs& runs, const std::string& text) {
  const std::filesystem::path path = runs.folder() / "train.py";
  std::ofstream(path) << text;
  return {"python3", path.string()};
}

// In order of rank; for each, the last that was shown.
std::vector<Environment> environments(const Finished& job) {
  std::map<int, Environment> found;
  std::istringstream lines(job.output);
  for (std::string line; std::getline(lines, line);) {
    if (line.find("] ENV ") == std::string::npos) continue;
    Environment environment;
    for (const std::string& word : words(line)) {
      const std::size_t sign = word.find('=');
      if (sign != std::string::npos) environment[word.substr(0, sign)] = word.substr(sign + 1);
    }
    found[std::stoi(environment.at("PACELINE_RANK"))] = environment;
  }
  std::vector<Environment> all;
  for (const auto& [rank, environment] : found) all.push_back(environment);
  return all;
}

std::string column(const Finished& job, const std::string& name) {
  std::string text;
  for (Environment& environment : environments(job)) {
    text += (text.empty() ? "" : " ") + environment[name];
  }
  return text;
}

TEST_CASE("a script gets torchrun's variables on every host") {
  MockCluster cluster("127.0.0.2\n127.0.0.3\n");
  const Run run = cluster.launch(cluster.options("-n 3 --env-worker OMP_NUM_THREADS=5"),
                                 python(cluster, kShowVariables));
  INFO(run.output);
  REQUIRE(run.status == 0);
  CHECK(column(run, "RANK") == "0 1 2");
  CHECK(column(run, "WORLD_SIZE") == "3 3 3");
  // The two names are one machine.
  CHECK(column(run, "LOCAL_RANK") == "0 1 2");
  CHECK(column(run, "LOCAL_WORLD_SIZE") == "3 3 3");
  CHECK(column(run, "MASTER_ADDR") == "127.0.0.2 127.0.0.2 127.0.0.2");
  CHECK(column(run, "MASTER_PORT") ==
        fmt::format("{0} {0} {0}", environments(run).at(0).at("MASTER_PORT")));
  CHECK(column(run, "GLOO_SOCKET_IFNAME") == "lo lo lo");
  CHECK(column(run, "PYTHONUNBUFFERED") == "1 1 1");
  CHECK(column(run, "OMP_NUM_THREADS") == "5 5 5");
}

TEST_CASE("two jobs on one host get different ports and a restart gets the variables again") {
  Runs runs;
  Process first(runs.launch_command(
      "-n 1", python(runs, std::string(kShowVariables) + "import time; time.sleep(100)")));
  first.await_output(" \n");
  const Run second = runs.launch(
      "-n 2 --max-restarts 1",
      python(runs, std::string("import os, sys\nflag = sys.argv[0] + os.environ['RANK']\n"
                               "if os.environ['RANK'] == '1' and not os.path.exists(flag):\n"
                               "    open(flag, 'w'); os.kill(os.getpid(), 9)\n") +
                       kShowVariables));
  INFO(second.output);
  REQUIRE(second.status == 0);
  CHECK(second.count("Restart 1") == 1);
  CHECK(column(second, "RANK") == "0 1");
  const std::string port = environments(second).at(0).at("MASTER_PORT");
  CHECK(column(second, "MASTER_PORT") == port + " " + port);
  CHECK(first.output().find("MASTER_PORT=" + port + " ") == std::string::npos);
}

TEST_CASE("a script finds its own GPU under its local rank however it is started") {
  MockCluster cluster("127.0.0.1 slots=4\n", "more=CUDA_VISIBLE_DEVICES=4,5,6,7");
  const Words direct = python(cluster, kShowVariables);
  const Words wrapped{
      write_script(cluster.folder() / "go",
                   fmt::format("cd '{}' && exec python3 -m train\n", cluster.folder().string()))};
  for (const Words& command : {direct, wrapped}) {
    const Run run = cluster.launch(cluster.options("-n 2"), command);
    INFO(run.output);
    CHECK(column(run, "CUDA_VISIBLE_DEVICES") == "4,6,5,7 4,6,5,7");
    CHECK(column(run, "PACELINE_GPUS") == "0,2 1,3");
    CHECK(environments(run).at(0).contains("OMP_NUM_THREADS"));
  }
}

TEST_CASE("the hook for scripts comes first on a worker's Python path") {
  Runs runs;
  const Run run =
      runs.launch("-n 1 --env PYTHONPATH=/own",
                  {"sh", "-c", R"(ls "${PYTHONPATH%%:*}"; echo "then ${PYTHONPATH#*:}")"});
  CHECK_THAT(run.output, Says("] sitecustomize.py\n") && Says("] then /own\n"));
}

TEST_CASE("a traceback from before the store is shown once and is in the summary", "[slow]") {
  Runs runs;
  const auto [script, error] = GENERATE(
      std::pair("import no_such_package\n", "ModuleNotFoundError: No module named"),
      std::pair("def broken(:\n", "SyntaxError: "),
      std::pair("import os, time\nif os.environ['RANK'] != '1': time.sleep(100)\n"
                "try: {}[3]\nexcept KeyError as cause: raise ValueError('one\\ntwo') from cause\n",
                "ValueError: one\ntwo"));
  const Run run = runs.launch("-n 3 -s 1", python(runs, script));
  INFO(run.output);
  CHECK(run.status == 1);
  CHECK(run.count(error) == 1);
  CHECK(run.text("/error").find(error) != std::string::npos);
  CHECK(run.text("/error").find("train.py\", line ") != std::string::npos);
  CHECK(run.count("error: " + run.text("/error")) == 1);
  CHECK(run.count("[worker") == 0);
}

TEST_CASE("a traceback that a script survives is shown as its output") {
  Runs runs;
  const Run run = runs.launch(
      "-n 1",
      python(runs, "import traceback\ntry: 1 / 0\nexcept Exception: traceback.print_exc()"));
  CHECK(run.status == 0);
  CHECK(run.count("[worker 0] ZeroDivisionError") == 1);
}

}  // namespace
}  // namespace paceline::test
