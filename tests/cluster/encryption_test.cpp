#include <linux/if_packet.h>
#include <net/ethernet.h>
#include <net/if.h>

#include <deque>

#include "common/program/secret.h"
#include "tests/cluster/test_hosts.h"
#include "tests/jobs/hand_job.h"
#include "tests/support/catch.h"
#include "tests/support/meddler.h"

namespace paceline::test {
namespace {

// All that passes a test host's link, either way. The kernel keeps it until it is read.
class Capture {
 public:
  Capture(const TestHosts& hosts, int host) {
    hosts.enter(host, [this] {
      socket_ = FileDescriptor(::socket(AF_PACKET, SOCK_RAW | SOCK_CLOEXEC, 0));
      const int room = 256 << 20;
      ::setsockopt(socket_.get(), SOL_SOCKET, SO_RCVBUFFORCE, &room, sizeof(room));
      const sockaddr_ll link{AF_PACKET, htons(ETH_P_ALL),
                             static_cast<int>(::if_nametoindex("eth0"))};
      if (::bind(socket_.get(), reinterpret_cast<const sockaddr*>(&link), sizeof(link)) != 0)
        socket_ = {};
    });
  }

  bool works() const { return static_cast<bool>(socket_); }

  std::string take() const {
    std::string all;
    std::vector<char> packet(1 << 18);
    for (ssize_t size = 0;
         (size = ::recv(socket_.get(), packet.data(), packet.size(), MSG_DONTWAIT)) > 0;) {
      all.append(packet.data(), size);
    }
    tpacket_stats counts{};
    socklen_t size = sizeof(counts);
    REQUIRE(::getsockopt(socket_.get(), SOL_PACKET, PACKET_STATISTICS, &counts, &size) == 0);
    REQUIRE(counts.tp_drops == 0);
    return all;
  }

 private:
  FileDescriptor socket_;
};

// Whether some float32 comes 32 times in a row, as any does in a tensor that is all alike.
bool shows_a_tensor(const std::string& bytes) {
  std::size_t run = 0;
  for (std::size_t i = sizeof(float); i < bytes.size() && run < 32 * sizeof(float); ++i)
    run = bytes[i] == bytes[i - sizeof(float)] ? run + 1 : 0;
  return run == 32 * sizeof(float);
}

bool shows_value(const std::string& bytes, float value) {
  const std::vector<float> run(4, value);
  return bytes.find(reinterpret_cast<const char*>(run.data()), 0, 16) != std::string::npos;
}

TEST_CASE("a capture on a host's link shows the values of a job only with --no-encrypt") {
  const auto hosts = TestHosts::make(2);
  REQUIRE_HOSTS(hosts);
  const Capture capture(*hosts, 1);
  if (!capture.works()) SKIP_TEST("this kernel cannot capture packets");
  // Each worker pushes ones. Weights, backups and the final model are all alike too.
  for (const std::string options :
       {"-n 2 --no-encrypt", "-n 2", "-n 4 --replicas 1 --env PROBE_HOST_SUM=1"}) {
    const Run run =
        hosts->collect(Process(hosts->on(0, hosts->launch_command(hosts->options(options),
                                                                  probe("dist_sync short"))))
                           .finish());
    CAPTURE(options, run.output);
    REQUIRE(run.status == 0);
    const std::string seen = capture.take();
    CHECK(seen.size() > 40'000 * sizeof(float));
    const bool clear = options.ends_with("--no-encrypt");
    CHECK(shows_value(seen, 1) == clear);
    CHECK(shows_a_tensor(seen) == clear);
  }
}

// Without a launcher: the scheduler on host 0, a server on host 1, and two workers on host 2. That
// has no link, and the others' addresses lead to proxies there.
Run run_through_proxies(TestHosts& hosts, const std::string& options, const Meddle& to_scheduler,
                        const Meddle& to_server) {
  const auto proxy = [&](const Endpoint& target, const Meddle& meddle) {
    FileDescriptor listener;
    hosts.enter(2, [&] { listener = listen_on(target); });
    const auto dial = [&hosts, target] {
      FileDescriptor socket;
      hosts.enter(0, [&] { socket = connect_to(target); });
      return socket;
    };
    return Meddler(std::move(listener), dial, meddle);
  };
  const Meddler scheduler_proxy = proxy({"10.88.0.1", 7000}, to_scheduler);
  const Meddler server_proxy = proxy({"10.88.0.2", 7001}, to_server);
  const HandJob::Variables variables{{"DMLC_PS_ROOT_URI", "10.88.0.1"},
                                     {"DMLC_PS_ROOT_PORT", "7000"},
                                     {kSecretVariable, make_secret()}};
  Process scheduler(hosts.on(0, command_of("paceline-scheduler", "-n 2 -s 1 " + options,
                                           {"--out", hosts.fresh_directory()})),
                    variables);
  const Process server(hosts.on(1, command_of("paceline-server", "--port 7001")), variables);
  // A proxy with nobody behind it would pass for a scheduler that refuses.
  hosts.enter(0, [&] {
    while (!connect_to({"10.88.0.1", 7000}) && !scheduler.poll()) continue;
  });
  std::deque<Process> workers;
  for (const char* rank : {"0", "1"}) {
    HandJob::Variables own = variables;
    own["PACELINE_RANK"] = rank;
    workers.emplace_back(hosts.on(2, probe("dist_sync drift")), own);
  }
  Run run = hosts.collect(scheduler.finish());
  for (Process& worker : workers) run.output += worker.finish().output;
  return run;
}

TEST_CASE("neither encryption nor a meddler on the way changes a byte of a job", "[slow]") {
  const auto hosts = TestHosts::make(2);
  REQUIRE_HOSTS(hosts);
  hosts->unplug(2);
  for (const std::string address : {"10.88.0.1", "10.88.0.2"})
    REQUIRE(Process(hosts->on(2, words("ip addr add dev lo " + address))).finish().status == 0);
  const Run clear = run_through_proxies(*hosts, "--no-encrypt", {}, {});
  CAPTURE(clear.output);
  REQUIRE(clear.status == 0);

  std::atomic<int> scheduler_harms = 0;
  std::atomic<int> server_harms = 0;
  const Run run = run_through_proxies(
      *hosts, "", harm_at_random({Harm::kFlip, Harm::kReplay}, 4, 4, scheduler_harms),
      harm_at_random({Harm::kFlip, Harm::kCut, Harm::kDrop, Harm::kReplay, Harm::kSwap}, 20, 10,
                     server_harms));
  CAPTURE(run.output);
  REQUIRE(run.status == 0);
  CHECK(scheduler_harms > 0);
  CHECK(server_harms == 10);
  CHECK((run.model_bytes() == clear.model_bytes()));
  CHECK_THAT(run.output, Says("was changed on its way"));
}

}  // namespace
}  // namespace paceline::test
