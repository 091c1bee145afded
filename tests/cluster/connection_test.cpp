#include <sys/socket.h>

#include <csignal>
#include <thread>

#include "common/base/version.h"
#include "common/net/channel.h"
#include "common/net/interfaces.h"
#include "common/program/secret.h"
#include "tests/cluster/resets.h"
#include "tests/jobs/hand_job.h"
#include "tests/support/catch.h"
#include "tests/support/messages.h"
#include "tests/support/toy_data.h"

namespace paceline::test {
namespace {

constexpr const char* kMadeAgain = "broke, and was made again";

// Resets connections on hosts 0 to `last_host`, from when the job prints `cue` until it ends.
Run run_under_resets(TestHosts& hosts, int last_host, const Words& command,
                     const std::string& cue) {
  Process job(hosts.on(0, command));
  job.await_output(cue);
  Random random(11);
  for (;;) {
    if (const std::optional<Finished> finished = job.poll()) return hosts.collect(*finished);
    reset_random_connection(hosts, static_cast<int>(random.below(last_host + 1)), random);
  }
}

void check_undisturbed(const Run& run, const Run& calm) {
  CAPTURE(run.output);
  REQUIRE(run.status == 0);
  CHECK((run.model_bytes() == calm.model_bytes()));
  CHECK(run.count(kMadeAgain) > 0);
}

TEST_CASE("random resets change no byte of what is exchanged", "[slow]") {
  const auto hosts = TestHosts::make(2);
  REQUIRE_HOSTS(hosts);
  if (!can_reset_connections()) SKIP_TEST("this kernel cannot destroy sockets");
  const std::string options =
      hosts->options(GENERATE("-n 2 --no-encrypt --env PROBE_2BIT=1", "-n 4 --env PROBE_HOST_SUM=1",
                              "-n 2 --env PACELINE_LANES=4"));
  CAPTURE(options);
  const auto command = [&] { return hosts->launch_command(options, probe("dist_sync drift")); };
  const Run calm = hosts->collect(Process(hosts->on(0, command())).finish());
  check_undisturbed(run_under_resets(*hosts, 2, command(), "drifting"), calm);
}

TEST_CASE("random resets change no byte of a training or of its checkpoints", "[slow]") {
  const auto hosts = TestHosts::make(0);
  REQUIRE_HOSTS(hosts);
  if (!can_reset_connections()) SKIP_TEST("this kernel cannot destroy sockets");
  const auto data = write_toy_idx(hosts->folder(), 800);
  const std::string options = "-n 2 -s 2 --checkpoint-steps 5 --keep-checkpoints 100";
  const Words flags =
      words("--network convnet --batch-size 8 --num-epochs 1 --disp-batches 1 --transport tcp");
  const Run calm = hosts->train(options, data, flags);
  const Run run = run_under_resets(*hosts, 0, hosts->train_command(options, data, flags), "Speed:");
  check_undisturbed(run, calm);
  int compared = 0;
  for (const auto& entry : std::filesystem::directory_iterator(run.directory / "checkpoints")) {
    const Run theirs{{}, calm.directory / "checkpoints" / entry.path().filename()};
    if (!entry.is_directory() || !std::filesystem::exists(theirs.directory)) continue;
    CHECK((Run{{}, entry.path()}.model_bytes() == theirs.model_bytes()));
    ++compared;
  }
  CHECK(compared > 1);
}

// Without a launcher: the scheduler on host 0, a server on host 1, and a worker on host 2.
struct SpreadJob {
  SpreadJob(TestHosts& hosts, const std::string& options, const Words& command)
      : directory(hosts.fresh_directory()),
        scheduler(hosts.on(0, command_of("paceline-scheduler", "-n 1 -s 1 " + options,
                                         {"--start-timeout", "60", "--out", directory})),
                  variables),
        server(hosts.on(1, {program("paceline-server")}), variables),
        worker(hosts.on(2, command), variables) {}

  std::map<std::string, std::string> variables{{"DMLC_PS_ROOT_URI", "10.88.0.1"},
                                               {"DMLC_PS_ROOT_PORT", "9091"},
                                               {kSecretVariable, make_secret()}};
  std::filesystem::path directory;
  Process scheduler;
  Process server;
  Process worker;
};

TEST_CASE("a job outlasts a cut just short of its timeout but leaves a frozen member's connections",
          "[slow]") {
  const auto hosts = TestHosts::make(2);
  REQUIRE_HOSTS(hosts);
  SpreadJob job(*hosts, "--timeout 5",
                command_of("paceline-worker",
                           "--network mlp --benchmark 1 --image-shape 1,28,28 --batch-size 8 "
                           "--paced-rate 160 --max-steps 9999999"));
  job.scheduler.await_output("Speed:");
  ::kill(job.server.pid(), SIGSTOP);
  std::this_thread::sleep_for(Seconds(2));
  ::kill(job.server.pid(), SIGCONT);
  await_growth(job.directory, "step", 3);
  REQUIRE_FALSE(job.worker.poll());
  CHECK_THAT(job.worker.output(), !Says(kMadeAgain));

  hosts->unplug(1);
  // So the scheduler finds the connection closed, and cannot ask whether the server lives.
  const auto end = std::chrono::steady_clock::now() + Seconds(4.5);
  if (GENERATE(false, true)) Process(hosts->on(0, words("ss -tK dst 10.88.0.2"))).finish();
  std::this_thread::sleep_until(end);
  hosts->plug_in(1);
  job.worker.await_output(kMadeAgain);
  job.scheduler.await_output("the connection to server 0");
  await_growth(job.directory, "step", 3);
  CHECK_FALSE(job.scheduler.poll());
}

TEST_CASE("a member that is cut off as the job ends still hears that all is well", "[slow]") {
  HandJob job("-n 1");
  Channel worker;
  const auto await_order = [&](bool (wire::ToMember::*wanted)() const) {
    wire::ToMember order;
    while (!(order.*wanted)()) {
      worker.wait(Seconds(0.1), {});
      for (const LinkEvent& event : worker.take_events())
        REQUIRE((event.kind == LinkEvent::Kind::kUp));
      if (const auto delivery = worker.receive()) order.ParseFromString(delivery->header);
      REQUIRE(order.stop().error() == "");
    }
    return order;
  };
  worker.dial({"127.0.0.1", static_cast<std::uint16_t>(std::stoi(job.port.number()))}, "scheduler",
              Protection::of_scheduler(""));
  wire::ToScheduler joining = join(wire::WORKER, 0).header;
  joining.mutable_join()->set_build(build_name());
  joining.mutable_join()->set_loopback(loopback_identity());
  worker.send("scheduler", joining.SerializeAsString());
  wire::ToScheduler leave;
  *leave.mutable_stamp() = await_order(&wire::ToMember::has_welcome).stamp();
  leave.mutable_leave();

  // The scheduler gets the last message, and its answer is lost.
  ::kill(job.scheduler.pid(), SIGSTOP);
  worker.send("scheduler", leave.SerializeAsString());
  std::this_thread::sleep_for(Seconds(0.2));
  ::shutdown(worker.descriptor("scheduler"), SHUT_RDWR);
  std::this_thread::sleep_for(Seconds(0.2));
  ::kill(job.scheduler.pid(), SIGCONT);
  // Longer than it waits for members that have heard.
  std::this_thread::sleep_for(Seconds(2));
  await_order(&wire::ToMember::has_stop);
  worker.acknowledge("scheduler");
  CHECK(job.finish().status == 0);
}

}  // namespace
}  // namespace paceline::test
