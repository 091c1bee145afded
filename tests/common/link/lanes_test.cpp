#include "common/link/lanes.h"

#include <cstdlib>

#include "common/link/core_delay.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("members take their share of a host's cores as lanes") {
  ::unsetenv("PACELINE_LANES");
  CHECK(server_lanes({1, 0, 1}).count == 1);
  CHECK(server_lanes({2, 2, 2}).count == 1);
  CHECK(server_lanes({2, 0, 1}).count == 2);
  CHECK(server_lanes({12, 0, 3}).count == 4);
  CHECK(server_lanes({16, 1, 1}).count == 4);
  CHECK(server_lanes({128, 0, 1}).count == 8);
  CHECK(worker_lanes({7, 1, 1}).count == 1);
  CHECK(worker_lanes({16, 1, 1}).count == 4);
  CHECK(worker_lanes({16, 8, 1}).count == 1);
  CHECK(worker_lanes({96, 8, 1}).count == 3);
  CHECK(worker_lanes({256, 1, 0}).count == 8);
  CHECK_FALSE(worker_lanes({16, 1, 1}).forced);
}

TEST_CASE("a variable forces the number of lanes") {
  ::setenv("PACELINE_LANES", "5", 1);
  CHECK(worker_lanes({2, 2, 2}).count == 5);
  CHECK(server_lanes({128, 0, 1}).count == 5);
  CHECK(server_lanes({128, 0, 1}).forced);
  for (const char* bad : {"0", "17", "many"}) {
    ::setenv("PACELINE_LANES", bad, 1);
    CHECK_THROWS_WITH(worker_lanes({}), Says("PACELINE_LANES"));
  }
  ::unsetenv("PACELINE_LANES");
}

TEST_CASE("every lane gets a connection however few the peers") {
  for (int count = 1; count <= 16; ++count) {
    const Lanes lanes{count};
    CHECK(lanes.connections_to_each(0) == count);
    for (int peers = 1; peers <= 20; ++peers) {
      const int each = lanes.connections_to_each(peers);
      CHECK((each * peers >= count && (each - 1) * peers < count));
    }
  }
}

TEST_CASE("the wait for a core follows many turns and not one") {
  CoreDelay delay;
  delay.note(Seconds(0.02), 1);
  CHECK(delay.mean() < Seconds(0.0002));
  delay.note(Seconds(2.02), 1001);
  CHECK(delay.mean().count() == Approx(0.002).epsilon(0.01));
  delay.note(Seconds(2.02), 1001);
  CHECK(delay.mean().count() == Approx(0.002).epsilon(0.01));
  delay.note(Seconds(2.02), 2001);
  CHECK(delay.mean() < Seconds(0.00001));
}

}  // namespace
}  // namespace paceline
