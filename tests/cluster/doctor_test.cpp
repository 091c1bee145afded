#include <fmt/core.h>

#include <algorithm>
#include <array>
#include <csignal>
#include <fstream>

#include "common/files/host_resources.h"
#include "common/net/endpoint.h"
#include "launcher/agent/agent_line.h"
#include "proto/agent.pb.h"
#include "tests/cluster/mock_ssh.h"
#include "tests/cluster/test_hosts.h"
#include "tests/support/catch.h"
#include "tests/support/toy_data.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;

Words doctor(const std::string& options, const Words& more = {}) {
  return words(program("paceline") + " doctor --seconds 0.1 " + options, more);
}

// Each value of that field in the JSON.
std::vector<double> values_of(const std::string& json, const std::string& field) {
  std::vector<double> values;
  const std::string key = "\"" + field + "\": ";
  for (auto at = json.find(key); at != std::string::npos; at = json.find(key, at + 1))
    values.push_back(std::strtod(json.c_str() + at + key.size(), nullptr));
  return values;
}

TEST_CASE("the doctor passes healthy hosts and measures their cores and loaders") {
  MockCluster cluster("127.0.0.2\n127.0.0.3\n");
  const Finished run = Process(doctor(cluster.options("--json"),
                                      {"--data-train", write_toy_recordio(cluster.folder(), 40)}))
                           .finish();
  CAPTURE(run.output);
  CHECK(run.status == 0);
  CHECK(values_of(run.output, "cores") == std::vector<double>(2, available_cores()));
  const std::vector<double> rates = values_of(run.output, "decoded_images_per_sec");
  CHECK(std::ranges::count_if(rates, [](double rate) { return rate > 0; }) == 2);
  // There is no link within a machine.
  CHECK(run.count("\"sent_bytes_per_sec\": null") == 2);
}

TEST_CASE("the doctor cuts a long pass over the data short and still has its rate") {
  const TempDir folder;
  const Finished run =
      Process(doctor("--json --seconds 0.05 paceline-worker --network mlp --batch-size 1",
                     {"--data-train", write_toy_idx(folder.path(), 20'000)}))
          .finish();
  CAPTURE(run.output);
  CHECK(run.status == 0);
  CHECK(values_of(run.output, "decoded_images_per_sec").at(0) > 0);
}

TEST_CASE("the doctor names every host's problem in one go") {
  wire::FromAgent greeting;
  greeting.mutable_hello()->set_build("0.0.1+old");
  MockCluster cluster("127.0.0.2\n127.0.0.3\n127.0.0.4\n127.0.0.5\n127.0.0.6\n127.0.0.7\n",
                      "case $host in\n"
                      "*3) echo 'Permission denied (publickey).' >&2; exit 255 ;;\n"
                      "*4) printf '" +
                          to_agent_line(greeting.SerializeAsString()) +
                          "'; exec head -c 100000 ;;\n"
                          "*5) more=CUDA_VISIBLE_DEVICES=0,1 ;;\n"
                          "*) more=CUDA_VISIBLE_DEVICES=0,1,2,3 ;;\n"
                          "esac\n"
                          "mkdir -p $host; cd $host");
  for (const auto& [host, samples] : {std::pair{2, 40}, {5, 40}, {6, 44}}) {
    const fs::path home = cluster.folder() / fmt::format("127.0.0.{}", host);
    fs::create_directory(home);
    fs::rename(write_toy_recordio(home, samples), home / "train.rec");
  }
  // So that one path means another file on each host.
  const fs::path wrapper =
      write_script(cluster.folder() / "paceline-worker",
                   R"(cd "$HOME" && exec )" + program("paceline-worker") + R"( "$@")");
  const Finished run =
      Process(doctor(cluster.options(""), {wrapper, "--gpus", "0,3", "--data-train", "train.rec"}))
          .finish();
  CAPTURE(run.output);
  CHECK(run.status == 1);
  CHECK_THAT(run.output,
             Says("problem: 127.0.0.3: cannot start there") && Says("Permission denied") &&
                 Says("problem: 127.0.0.4: it has build 0.0.1+old") &&
                 Says("problem: 127.0.0.5: --gpus 0,3 needs 4 GPUs, and it has 2") &&
                 Says("problem: 127.0.0.6: it has a training set of 44 images") &&
                 Says("problem: 127.0.0.7: ") && Says("train.rec") && Says("5 problems to fix"));
}

TEST_CASE("the doctor finds missing programs and GPUs and a port that is taken") {
  MockCluster cluster("127.0.0.1 slots=4\n127.0.0.3 slots=4\n", "more=CUDA_VISIBLE_DEVICES=0,1");
  const FileDescriptor taken = listen_on({"127.0.0.1", 0});
  const Endpoint place = bound_endpoint(taken);
  const Finished run =
      Process(doctor(cluster.options(fmt::format("--port {} no-such-program", place.port))))
          .finish();
  CAPTURE(run.output);
  CHECK(run.status == 1);
  CHECK_THAT(run.output, Says("the scheduler cannot listen on " + place.text()) &&
                             Says("127.0.0.1 and 127.0.0.3: cannot find the program") &&
                             Says("gives 127.0.0.1 4 slots, but it has 2 GPUs") &&
                             Says("gives 127.0.0.3 4 slots"));
}

TEST_CASE("Ctrl-C ends the doctor and its probes") {
  MockCluster cluster("127.0.0.2\n");
  const fs::path stuck = write_script(cluster.folder() / "paceline-worker", "exec sleep 100");
  Process run(doctor(cluster.options(""), {stuck, "--data-train", "x"}));
  run.await_output("decoding");
  const std::vector<pid_t> pids = run.descendants();
  ::kill(run.pid(), SIGINT);
  CHECK(run.finish().status == 128 + SIGINT);
  for (const pid_t pid : pids) CHECK(ends_soon(pid));
}

TEST_CASE("the doctor measures each host's own link and finds a cut between two", "[slow]") {
  const auto hosts = TestHosts::make(3);
  if (!hosts || !hosts->shape(2, "20mbit"))
    SKIP_TEST("test hosts need root, iproute2, openssh-server and the kernel's tbf");
  hosts->separate(1, 3);
  const auto measure = [&](double seconds) {
    const std::string options = fmt::format(
        "--json --seconds {:g} --timeout {:g} --start-timeout 60", seconds, 10 * seconds);
    return Process(hosts->on(0, doctor(hosts->options(options)))).finish();
  };
  const auto singles_out_the_slow_link = [](const Finished& ended) {
    constexpr double kShaped = 20e6 / 8;
    return std::ranges::all_of(
        std::array{"sent_bytes_per_sec", "received_bytes_per_sec"}, [&](const char* field) {
          const std::vector<double> rates = values_of(ended.output, field);
          return rates.size() == 3 && rates[1] > 0 && rates[1] < 1.5 * kShaped &&
                 std::min(rates[0], rates[2]) > 2 * kShaped;
        });
  };
  const Finished run = with_enough_time(0.2, measure, singles_out_the_slow_link).first;
  CAPTURE(run.output);
  CHECK(run.status == 1);
  CHECK_THAT(run.output, Says("it cannot reach 10.88.0.4 at 10.88.0.4:9092") &&
                             Says("it cannot reach 10.88.0.2 at 10.88.0.2:9092"));
  CHECK(singles_out_the_slow_link(run));
}

}  // namespace
}  // namespace paceline::test
