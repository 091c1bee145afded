#include "worker/data/loader/pool_sizer.h"

#include "tests/support/catch.h"

namespace paceline::test {
namespace {

int settled(const PoolLimits& limits, const BatchCost& cost) {
  PoolSizer sizer(limits);
  for (int batch = 0; batch < 30; ++batch) sizer.observe(cost);
  return sizer.threads();
}

TEST_CASE("the pool takes its cores and more only to cover the waits for reads") {
  CHECK(PoolSizer({64, 2}).threads() == 2);
  CHECK(settled({64, 2}, {Seconds(1), Seconds(0.02), Seconds(0), true}) == 2);
  CHECK(settled({64, 2}, {Seconds(1), Seconds(3), Seconds(0), true}) == 8);
  CHECK(settled({5, 2}, {Seconds(1), Seconds(3), Seconds(0), true}) == 5);
  CHECK(settled({1, 16}, {Seconds(1), Seconds(0), Seconds(0), true}) == 1);
}

TEST_CASE("the pool shrinks to the demand and returns as soon as a batch is late") {
  const BatchCost easy{Seconds(0.14), Seconds(0), Seconds(0.1), false};
  CHECK(settled({64, 16, false}, easy) == 16);
  PoolSizer sizer({64, 16, true});
  for (int batch = 0; batch < 30; ++batch) sizer.observe(easy);
  CHECK(sizer.threads() == 3);
  sizer.observe({easy.working, easy.blocked, easy.interval, true});
  CHECK(sizer.threads() == 16);
}

}  // namespace
}  // namespace paceline::test
