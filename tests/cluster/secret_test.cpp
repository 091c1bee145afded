#include <fmt/core.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <fstream>

#include "common/base/random.h"
#include "common/link/scheduler_link.h"
#include "common/program/secret.h"
#include "launcher/agent/agent_line.h"
#include "proto/exchange.pb.h"
#include "tests/cluster/mock_ssh.h"
#include "tests/jobs/hand_job.h"
#include "tests/support/catch.h"
#include "tests/support/messages.h"
#include "tests/support/sanitizer.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;

fs::path write_secret(const fs::path& path, const std::string& text) {
  std::ofstream(path) << text;
  fs::permissions(path, fs::perms::owner_read);
  return path;
}

// What each member of a job for two workers is given. The second worker waits for the gate.
struct Pass {
  explicit Pass(const std::string& secret)
      : variables{
            {"PROBE_GATE", gate.path()},
            {kSecretFileVariable, secret.empty() ? "" : write_secret(folder / "secret", secret)}} {}

  TempDir folder;
  Gate gate;
  HandJob::Variables variables;
};

void start_workers(HandJob& job) {
  for (int worker = 0; worker < 2; ++worker) job.add(probe("dist_sync one-waits tcp"));
  job.scheduler.await_output("Paceline: 2 workers");
}

Endpoint local(const ReservedPort& port) {
  return {"127.0.0.1", static_cast<std::uint16_t>(std::stoi(port.number()))};
}

// Sends `headers`, and returns whether the listener turned us away without an answer.
bool is_refused(const Endpoint& listener, const Protection& protection,
                const std::vector<std::string>& headers) {
  Channel channel;
  channel.dial(listener, "peer", protection);
  for (const std::string& header : headers) channel.send("peer", header);
  for (const Time end = Clock::now() + Seconds(30); Clock::now() < end;) {
    channel.wait(Seconds(0.1), {});
    if (channel.receive()) return false;
    for (const LinkEvent& event : channel.take_events()) {
      if (event.kind == LinkEvent::Kind::kRefused) return true;
    }
  }
  return false;
}

// The scheduler's refusal of one member too many bears it.
std::uint64_t job_id(const Endpoint& scheduler, const std::string& secret) {
  Channel channel;
  channel.dial(scheduler, "peer", Protection::of_scheduler(secret));
  channel.send("peer", join(wire::WORKER, 0).header.SerializeAsString());
  wire::ToMember answer;
  for (const Time end = Clock::now() + Seconds(30); Clock::now() < end && !answer.has_stamp();) {
    channel.wait(Seconds(0.1), {});
    if (const auto delivery = channel.receive()) answer.ParseFromString(delivery->header);
  }
  return answer.stamp().job();
}

TEST_CASE("idle strangers cannot take the descriptors that a job needs") {
  SKIP_UNDER_SANITIZER("the checks need descriptors of their own");
  Runs runs;
  const Gate gate;
  Words command =
      runs.launch_command("-n 2 -s 1" + gate.launcher_option(), probe("dist_sync one-waits"));
  command.insert(command.begin(), {find_program("sh"), "-c", R"(ulimit -n 128; exec "$@")", "sh"});
  Process job(command);
  job.await_output("Paceline: 2 workers");
  const std::string log = read_text(runs.collect({}).directory / "logs/scheduler.log");
  const auto number = static_cast<std::uint16_t>(std::stoi(log.substr(log.find(':') + 1)));
  const sockaddr_in address{AF_INET, htons(number), {htonl(INADDR_LOOPBACK)}};
  std::vector<FileDescriptor> strangers;
  for (int count = 0; count < 300; ++count) {
    const int socket =
        strangers.emplace_back(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0)).get();
    REQUIRE(::connect(socket, reinterpret_cast<const sockaddr*>(&address), sizeof(address)) == 0);
  }
  job.await_output("turned away a connection");
  gate.open();
  const Run run = runs.collect(job.finish());
  CAPTURE(run.output);
  REQUIRE(run.status == 0);
  CHECK((run.weights() == std::vector<float>(40'000, 2)));
}

TEST_CASE("without the secret nobody can join or push or pull or stop a job") {
  const bool encrypted = GENERATE(false, true);
  const std::string secret = make_secret();
  const Pass pass(secret);
  HandJob job(encrypted ? "-n 2" : "-n 2 --no-encrypt", 1, pass.variables);
  const fs::path wrong = write_secret(job.folder / "wrong", make_secret());
  for (const std::string& file : {wrong.string(), std::string()}) {
    auto variables = job.variables;
    variables[kSecretFileVariable] = file;
    for (const Words& command : {probe("dist_sync short"), Words{program("paceline-server")},
                                 command_of("paceline", "status --timeout 60")}) {
      const Finished stranger = Process(command, variables).finish();
      CHECK(stranger.status == 1);
      CHECK_THAT(stranger.output,
                 Says(file.empty() ? "it needs a secret" : "it has another secret"));
    }
  }
  start_workers(job);

  wire::ToScheduler stop;
  stop.mutable_failure()->set_cause("stop");
  // An admitted peer would get an answer to the last of each.
  const std::vector<std::string> to_scheduler{stop.SerializeAsString(),
                                              join(wire::WORKER, 0).header.SerializeAsString()};
  wire::ToServer push;
  push.add_requests()->set_kind(wire::Request::PUSH_PULL);
  const std::vector<std::string> to_server{push.SerializeAsString(), ""};
  const std::uint64_t id = job_id(local(job.port), secret);
  for (const std::string& guess : {secret, std::string("guess"), std::string()}) {
    CHECK(is_refused(local(job.port), Protection::of_scheduler(guess), to_scheduler) ==
          (guess != secret));
    CHECK(is_refused(local(job.server_ports[0]), Protection::of_server(guess, id, 0, encrypted),
                     to_server) == (guess != secret));
  }
  pass.gate.open();
  const Run run = job.finish();
  CHECK(run.status == 0);
  CHECK((run.weights() == std::vector<float>(40'000, 2)));
  CHECK_THAT(run.output, Says("turned away a connection"));
  CHECK_THAT(job.servers[0].finish().output, Says("turned away a connection"));
}

TEST_CASE("daemons without a secret drop and log garbage while the job goes on") {
  const Pass pass("");
  HandJob job("-n 2", 1, pass.variables);
  start_workers(job);
  Random random(4);
  for (const ReservedPort* port : {&job.port, &job.server_ports[0]}) {
    std::vector<std::string> headers;
    for (int count = 0; count < 300; ++count) {
      std::string& header = headers.emplace_back(1 + random.below(40), '\0');
      for (char& byte : header) byte = static_cast<char>(random.bits());
    }
    headers.push_back(
        port == &job.server_ports[0] ? "" : join(wire::WORKER, 0).header.SerializeAsString());
    CHECK_FALSE(is_refused(local(*port), {}, headers));
  }
  pass.gate.open();
  const Run run = job.finish();
  CHECK(run.status == 0);
  CHECK((run.weights() == std::vector<float>(40'000, 2)));
  for (const Finished& daemon : {Finished(run), job.servers[0].finish()}) {
    CHECK(daemon.count("dropped a message") >= 10);
    CHECK(daemon.count("dropped a message") < 20);
  }
}

TEST_CASE("a server that joins but accepts no connection ends the job and is named", "[slow]") {
  const TempDir folder;
  const ReservedPort port;
  Process scheduler(words(program("paceline-scheduler") +
                              " -n 1 --timeout 2 --start-timeout 60 --port " + port.number(),
                          {"--out", folder.path()}));
  const FileDescriptor deaf = listen_on({"127.0.0.1", 0});
  wire::Join introduction = join(wire::SERVER, 0).header.join();
  introduction.mutable_address()->set_host("127.0.0.1");
  introduction.mutable_address()->set_port(bound_endpoint(deaf).port);
  const SchedulerLink server({"127.0.0.1", local(port).port}, introduction,
                             [](const wire::ToMember&) {});
  Process worker(probe("dist_sync short"),
                 {{"DMLC_PS_ROOT_URI", "127.0.0.1"}, {"DMLC_PS_ROOT_PORT", port.number()}});
  CHECK(worker.finish().status != 0);
  CHECK_THAT(scheduler.finish().output,
             Says(fmt::format("cannot reach server 0 ({}) at {} within 2 s", host_name(),
                              bound_endpoint(deaf).text())));
}

TEST_CASE(
    "the launcher's secret is in no worker's variables and on no command line and never in clear "
    "on its way") {
  const std::string secret = make_secret();
  MockCluster cluster("127.0.0.2\n", R"(tee sent | sh -c "$*"; exit)");
  const fs::path file = write_secret(cluster.folder() / "secret", secret + "\r\n");
  Process job(
      cluster.launch_command(cluster.options("-n 2 --encrypt --secret-file " + file.string()),
                             {"sh", "-c", R"(env > "$0"; exec "$1" dist_sync long tcp)",
                              cluster.folder() / "got", program("store-probe")}));
  job.await_output("counting");
  std::string seen = read_text(cluster.folder() / "got");
  REQUIRE_THAT(seen, Says("DMLC_ROLE=worker"));
  for (const pid_t pid : job.descendants()) seen += read_text(fmt::format("/proc/{}/cmdline", pid));
  for (const auto& line : AgentLineReader().add(read_text(cluster.folder() / "sent")))
    seen += line.bytes;
  CHECK(seen.size() > 1000);
  CHECK(seen.find(secret) == std::string::npos);
}

TEST_CASE("what a member prints reaches the launcher and is never in clear on its way") {
  // Unlike ssh, srun and mpirun would not hide it.
  MockCluster cluster("127.0.0.2\n", R"(sh -c "$*" | tee answered; exit)");
  const Run run = cluster.launch(
      cluster.options("-n 1"),
      {"sh", "-c", R"(echo confidential; exec "$0" dist_sync short)", program("store-probe")});
  CHECK_THAT(run.output, Says("confidential"));
  std::string seen;
  for (const auto& line : AgentLineReader().add(read_text(cluster.folder() / "answered")))
    seen += line.bytes;
  CHECK(seen.size() > 100);
  CHECK(seen.find("confidential") == std::string::npos);
}

TEST_CASE("status shows members while they gather and step and speed while they train") {
  const Pass pass(make_secret());
  const HandJob gathering("-n 2", 1, pass.variables);
  const Words ask{program("paceline"), "status", "--timeout", "60"};
  CHECK_THAT(Process(ask, gathering.variables).finish().output,
             Says("for worker 0") && Says("2 workers and 1 server"));

  Runs runs;
  Process job(runs.launch_command(
      "-n 2 -s 1", words("paceline-worker --network mlp --benchmark 1 --max-steps 9999999")));
  job.await_output("Speed:");
  const Words read{program("paceline"), "status", runs.collect({}).directory};
  std::string page;
  for (const Time end = Clock::now() + Seconds(30);
       Clock::now() < end && (page.find("of 9999999") == std::string::npos ||
                              page.find("step 0") != std::string::npos);) {
    page = Process(read).finish().output;
  }
  CHECK_THAT(page, Says("Is running in sync mode") && Says("worker 1") &&
                       Says("listens on 127.0.0.1:") && !Says("step 0") && !Says(" 0.0 samples"));
  ::kill(job.pid(), SIGINT);
  job.finish();
  CHECK_THAT(Process(read).finish().output, Says("has failed: interrupted by SIGINT"));
}

}  // namespace
}  // namespace paceline::test
