#include "common/base/thread_team.h"

#include <atomic>
#include <latch>

#include "common/base/error.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("a team takes each turn once and its threads work at the same time") {
  ThreadTeam team(3);
  for (std::size_t turns = 0; turns < 100; ++turns) {
    std::vector<int> taken(turns);
    team.run(turns, team.usual_bytes(), [&](std::size_t turn, int) { ++taken[turn]; });
    REQUIRE(taken == std::vector<int>(turns, 1));
  }
  std::latch together(3);
  std::atomic<int> threads = 0;
  team.run(3, team.usual_bytes(), [&](std::size_t, int thread) {
    together.arrive_and_wait();
    threads |= 1 << thread;
  });
  CHECK(threads == 7);
}

TEST_CASE("a team throws the error of the earliest turn and can then be used again") {
  ThreadTeam team(3);
  std::latch together(3);
  const auto body = [&](std::size_t turn, int) {
    together.arrive_and_wait();
    if (turn > 0) fail("turn {}", turn);
  };
  CHECK_THROWS_WITH(team.run(3, team.usual_bytes(), body), "turn 1");
  CHECK_NOTHROW(team.run(3, team.usual_bytes(), [](std::size_t, int) {}));
}

}  // namespace
}  // namespace paceline
