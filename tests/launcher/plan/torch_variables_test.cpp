#include "launcher/plan/torch_variables.h"

#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("a host that has no listed address is reached on the scheduler's network") {
  wire::Hello host;
  for (const char* address : {"127.0.0.1", "172.17.0.1", "192.0.2.7"}) {
    host.add_interfaces()->set_address(address);
  }
  CHECK(reachable_address("", host, "192.0.2.1") == "192.0.2.7");
  CHECK(reachable_address("172.17.0.1", host, "192.0.2.1") == "172.17.0.1");
}

TEST_CASE("a group is the workers of one machine whatever its names and wherever the servers are") {
  LaunchConfig config{.workers = 5, .servers = 1, .launcher = "ssh"};
  const JobPlan plan = plan_job(config, parse_hosts("127.0.0.1\n127.0.0.2\n127.0.0.3", "hosts"));
  const Deployment deployment{.hellos = Hellos(3),
                              .machines = {"one", "two", "one"},
                              .addresses = {.hosts = {"", "", ""}},
                              .gpus = std::vector<std::vector<int>>(plan.members.size())};
  std::map<int, std::string> places;
  for (const MemberPlan& member : plan.members) {
    if (!member.worker) continue;
    const Variables ranks = torch_variables(plan, deployment, member).ranks;
    places[member.rank] = ranks.at("GROUP_RANK") + "/" + ranks.at("GROUP_WORLD_SIZE") + " " +
                          ranks.at("LOCAL_RANK") + "/" + ranks.at("LOCAL_WORLD_SIZE");
  }
  CHECK(places ==
        std::map<int, std::string>{
            {0, "0/2 0/2"}, {1, "0/2 1/2"}, {2, "1/2 0/3"}, {3, "1/2 1/3"}, {4, "1/2 2/3"}});
}

}  // namespace
}  // namespace paceline
