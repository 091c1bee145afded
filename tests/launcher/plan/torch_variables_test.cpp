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

}  // namespace
}  // namespace paceline
