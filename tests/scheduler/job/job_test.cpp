#include "scheduler/job/job.h"

#include "tests/scheduler/job/job_rig.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("messages out of turn are dropped and noted") {
  JobRig rig;
  rig.send("stranger", init_barrier({4}));
  rig.start();
  rig.send("s", init_barrier({4}));
  rig.send("a", test::join(wire::WORKER, 0));
  rig.send("a", init_barrier({4}));
  rig.send("a", init_barrier({4}));
  CHECK(rig.effects.notices.size() == 4);
  rig.send("b", init_barrier({4}));
  CHECK(rig.job.phase() == JobPhase::kRunning);
  CHECK(rig.take_orders().back().message.has_release());
}

TEST_CASE("a member whose heartbeats are queued behind other messages still gets answers") {
  JobRig rig;
  rig.start();
  Packet<wire::ToScheduler> report;
  report.header.mutable_step();
  for (int i = 0; i < 20; ++i) {
    rig.now += Seconds(0.5);
    rig.send("a", report);
  }
  CHECK(rig.take_orders().size() == 4);
}

TEST_CASE("a silent member ends the job but a slow one does not") {
  JobRig rig;
  rig.start();
  rig.pass(100, {"a", "b", "s"});
  REQUIRE_FALSE(rig.job.ended());
  rig.take_orders();
  rig.pass(7, {"a", "s"});
  REQUIRE_FALSE(rig.job.ended());
  rig.pass(1, {"a", "s"});
  CHECK_THAT(rig.job.error(), Says("worker 1 (host) has been silent for 5 s"));
  const auto orders = rig.take_orders();
  CHECK(std::ranges::count_if(orders, [](const Order& o) { return o.message.has_stop(); }) == 3);
}

TEST_CASE("time for which the whole job was suspended is held against nobody") {
  JobRig rig;
  rig.start();
  rig.job.tick(rig.now += Seconds(3600));
  rig.pass(1, {"a", "b", "s"});
  CHECK_FALSE(rig.job.ended());
}

TEST_CASE("workers that initialise different keys are told the difference") {
  JobRig rig;
  rig.start();
  rig.send("b", init_barrier({4, 6}));
  rig.send("a", init_barrier({4, 5}));
  CHECK_THAT(rig.job.error(), Says("Worker 1 (host) initialises key 'key1', float32 (6)") &&
                                  Says("worker 0 (host) initialises key 'key1', float32 (5)"));
}

TEST_CASE("an event can still fail the job before workers are released or let go") {
  Packet<wire::ToScheduler> leave;
  leave.header.mutable_leave();
  JobRig rig;
  rig.start();
  const bool leaves = GENERATE(false, true);
  if (!leaves) rig.send("b", init_barrier({4}));
  rig.job.receive("a", leaves ? leave : init_barrier({4}), rig.now);
  const Effects first = rig.job.next_effects().value();
  CHECK(first.events.size() == 1);
  CHECK(first.orders.empty());
  rig.job.abort("refused");
  rig.collect();
  CHECK(rig.effects.orders.size() == 3);
  for (const Order& order : rig.effects.orders) CHECK(order.message.stop().error() == "refused");
}

TEST_CASE("a barrier that a departed worker can never reach ends the job") {
  Packet<wire::ToScheduler> leave;
  leave.header.mutable_leave();
  const bool leaves_first = GENERATE(false, true);
  JobRig rig;
  rig.start();
  if (leaves_first) rig.send("b", leave);
  rig.send("a", init_barrier({4}));
  if (!leaves_first) rig.send("b", leave);
  CHECK_THAT(rig.job.error(), Says("worker 1 (host) has finished, but others still wait"));
}

TEST_CASE("a barrier goes on without a lost worker unless it needs its first values") {
  const std::string lost = GENERATE("a", "b");
  const std::string other = lost == "a" ? "b" : "a";
  JobRig rig{.min_workers = 1};
  rig.start();
  rig.send(other, init_barrier({4}));
  rig.disconnect(lost);
  if (lost == "b") {
    CHECK(rig.last_order("a").has_release());
  } else {
    CHECK_THAT(rig.job.error(), Says("worker 0 (host) exited") && Says("its first values"));
  }
}

TEST_CASE("a job that loses a worker ends well only if a regroup has followed its last push") {
  const bool regroups = GENERATE(false, true);
  const bool pushes = GENERATE(false, true);
  const bool leaves_first = GENERATE(false, true);
  JobRig rig{.min_workers = 1};
  regroups ? rig.start_stepping() : rig.start();
  Packet<wire::ToScheduler> exchanging;
  exchanging.header.mutable_exchanging();
  Packet<wire::ToScheduler> leave;
  leave.header.mutable_leave();
  if (pushes) rig.send("a", exchanging);
  if (leaves_first) rig.send("a", leave);
  rig.disconnect("b");
  if (!leaves_first) rig.send("a", leave);
  if (regroups && !pushes) {
    CHECK(rig.job.phase() == JobPhase::kFinishing);
  } else {
    CHECK_THAT(rig.job.error(), Says("worker 1 (host) exited") && Says("does not regroup"));
  }
}

TEST_CASE("an error before the first step and a lost server end a job that could lose a worker") {
  JobRig rig{.min_workers = 1};
  rig.start_stepping();
  JobNews expected{JobNews::Kind::kReported, {{true, 1}}};
  SECTION("a worker's own") { rig.fail("b"); }
  SECTION("a server's own") {
    rig.fail("s");
    expected = {JobNews::Kind::kReported, {{false, 0}}};
  }
  SECTION("a link that a server closed") {
    rig.report_step("b");
    rig.fail("b", 0);
    expected = {JobNews::Kind::kVanished, {{false, 0}}};
  }
  SECTION("a server that the scheduler misses too") {
    rig.report_step("b");
    rig.pass(4, {"a", "b"});
    rig.fail("b", 0, true);
    expected = {JobNews::Kind::kSilent, {{false, 0}}};
  }
  SECTION("a host with a worker and a server") {
    rig.pass(8, {"a"});
    expected = {JobNews::Kind::kSilent, {{false, 0}}};
  }
  CHECK(rig.job.phase() == JobPhase::kFailed);
  CHECK(rig.take_news() == std::vector{expected});
  CHECK(rig.last_order("a").stop().error() == rig.job.error());
}

TEST_CASE("an error in training costs only its worker while the job can spare one") {
  JobRig rig{.min_workers = 1};
  rig.start_stepping();
  for (const char* peer : {"a", "b"}) rig.report_step(peer);
  GENERATE(false, true) ? rig.fail("b", 0, true) : rig.fail("b");
  CHECK(rig.last_order("b").stop().error() ==
        "the job went on without this worker, which failed: it broke.");
  CHECK(rig.take_news() == std::vector{JobNews{JobNews::Kind::kGaveUp, {{true, 1}}}});
  REQUIRE_FALSE(rig.job.ended());
  rig.fail("a");
  CHECK(rig.job.error() == "worker 0 (host): it broke.\n  Mend it.");
  CHECK(rig.take_news() == std::vector{JobNews{JobNews::Kind::kReported, {{true, 0}}}});
}

TEST_CASE("workers that meet for different things end the job and do not wait for ever") {
  JobRig rig;
  rig.start();
  rig.arrive("a", 3);
  GENERATE(false, true) ? rig.arrive("b", 4) : rig.send("b", init_barrier({4}));
  CHECK_THAT(rig.job.error(), Says("workers disagree") && Says("worker 0 (host) regroups"));
}

TEST_CASE("a lost worker's batches are leased again and a slow one gets none to hold up the end") {
  Leases leases;
  leases.start(10, {7});
  CHECK(leases.take(0, 100, {}) == 7);
  CHECK(leases.take(1, 100, {}) == 10);
  CHECK(leases.take(0, 100, {}) == 11);
  leases.finish(1, 10);
  leases.take_back(0);
  CHECK(leases.take(1, 100, {}) == 7);
  wire::Terms terms;
  leases.settle(terms);
  CHECK(terms.step() == 10);
  CHECK(terms.next_lease() == 11);
  CHECK(terms.open_leases().size() == 1);

  const Leases::Speeds slow{.own = 1, .fastest = 3, .total = 10};
  CHECK(leases.take(2, 20, slow) == 7);
  CHECK_FALSE(leases.take(2, 20, slow));
  CHECK(leases.take(2, 100, slow) == 11);
}

}  // namespace
}  // namespace paceline
