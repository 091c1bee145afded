// Who may join a job, at its start and later.

#include <csignal>

#include "tests/scheduler/job/job_rig.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("members get the ranks they ask for and the rest fill the gaps") {
  JobRig rig;
  rig.send("any", test::join(wire::WORKER, -1));
  rig.send("s", test::join(wire::SERVER, -1));
  rig.send("zero", test::join(wire::WORKER, 0));
  std::map<std::string, std::uint32_t> ranks;
  for (const Order& order : rig.take_orders()) {
    if (order.message.has_welcome()) ranks[order.peer] = order.message.welcome().rank();
  }
  CHECK(ranks == std::map<std::string, std::uint32_t>{{"any", 1}, {"zero", 0}, {"s", 0}});
}

TEST_CASE("a member that does not fit is told why and the job goes on") {
  JobRig rig;
  rig.send("a", test::join(wire::WORKER, 0));
  CHECK_THAT(rig.refusal(test::join(wire::WORKER, 0)), Says("its rank is taken by worker 0"));
  CHECK_THAT(rig.refusal(test::join(wire::WORKER, 2)), Says("RANK or --rank below 2"));
  CHECK_THAT(rig.refusal(test::join(wire::WORKER, 1, wire::ASYNC)),
             Says("its store is async, and the job is sync"));
  auto join = test::join(wire::WORKER, 1);
  join.header.mutable_join()->set_workers(3);
  CHECK_THAT(rig.refusal(join), Says("it expects 3 workers, and the job has 2"));
  join.header.mutable_join()->set_workers(2);
  join.header.mutable_join()->set_reduces_on_device(true);
  CHECK_THAT(rig.refusal(join),
             Says("its store is dist_device_sync, and that of worker 0 (host) is dist_sync"));
  join.header.mutable_join()->set_build("0.0.1");
  CHECK_THAT(rig.refusal(join), Says("it is build 0.0.1"));
  join.header.mutable_join()->set_protocol(99);
  CHECK_THAT(rig.refusal(join), Says("protocol version 99"));
  rig.send("s", test::join(wire::SERVER, 0));
  CHECK_THAT(rig.refusal(test::join(wire::SERVER, -1)), Says("already has its 1 server"));
  rig.disconnect("stranger");
  CHECK(rig.job.phase() == JobPhase::kGathering);
}

TEST_CASE("a server on loopback is refused to workers on other hosts") {
  JobRig rig;
  auto server = test::join(wire::SERVER, 0);
  server.header.mutable_join()->mutable_address()->set_host("127.0.1.1");
  auto distant = test::join(wire::WORKER, 1);
  distant.header.mutable_join()->set_loopback("elsewhere");
  rig.send("s", server);
  rig.send("a", test::join(wire::WORKER, 0));
  rig.send("b", distant);
  CHECK_THAT(rig.job.error(),
             Says("127.0.1.1, a loopback address, which worker 1 (host) cannot reach"));
}

TEST_CASE("a member started by hand may be replaced until the job starts") {
  JobRig rig{.keeps_ranks_open = true};
  rig.send("first", test::join(wire::WORKER, 0, wire::ASYNC));
  rig.disconnect("first");
  rig.start();
  CHECK(rig.job.phase() == JobPhase::kRunning);
  rig.disconnect("a");
  CHECK(rig.job.phase() == JobPhase::kFailed);
}

TEST_CASE("members that never join are named") {
  JobRig rig;
  rig.send("a", test::join(wire::WORKER, 0));
  rig.pass(11, {"a"});
  CHECK(rig.job.error() == "worker 1 and server 0 did not join within 10 s.");
}

TEST_CASE("a launcher's scripts may take any time to join but its servers may not") {
  const bool has_server = GENERATE(false, true);
  JobRig rig{.awaits_workers = true};
  if (has_server) rig.send("s", test::join(wire::SERVER, 0));
  rig.pass(1000, {"s"});
  CHECK(rig.job.error() == (has_server ? "" : "server 0 did not join within 10 s."));
}

TEST_CASE("a worker that exits without joining fails the job as soon as another has joined") {
  const bool exits_first = GENERATE(false, true);
  JobRig rig{.awaits_workers = true};
  rig.send("s", test::join(wire::SERVER, 0));
  if (exits_first) rig.job.worker_exited(1);
  CHECK_FALSE(rig.job.ended());
  rig.send("a", test::join(wire::WORKER, 0));
  if (!exits_first) rig.job.worker_exited(1);
  rig.collect();
  CHECK_THAT(rig.job.error(), Says("worker 1 did not join, and worker 0 (host) cannot start"));
  CHECK(rig.take_news() == std::vector{JobNews{JobNews::Kind::kAbsent, {{true, 1}}}});
}

TEST_CASE("a joiner that fails or is interrupted as it enters or just after goes alone") {
  JobRig rig{.min_workers = 1};
  rig.start_stepping();
  rig.bring_in_joiner();
  const bool entered = GENERATE(false, true);
  if (entered) rig.acknowledge();
  REQUIRE(rig.last_order("c").has_terms() == entered);
  SECTION("its own error") { rig.fail("c"); }
  SECTION("a server that it cannot reach") { rig.fail("c", 0, true); }
  SECTION("Ctrl-C") { rig.signal("c", SIGINT); }
  rig.pass(1, {"a", "b", "c", "s"});
  if (entered) {
    for (const char* peer : {"c", "a", "b"}) rig.arrive(peer, 0);
  }
  CHECK(rig.last_order("c").stop().given_up());
  rig.acknowledge();
  const wire::Terms terms = rig.last_order("a").terms();
  CHECK(terms.members() == 2);
  CHECK_FALSE(terms.stop());
}

TEST_CASE("a joiner is welcomed after the servers know of it and fails alone") {
  JobRig rig{.min_workers = 1};
  rig.start();
  for (const char* peer : {"a", "b"}) rig.send(peer, init_barrier({4}));
  rig.take_orders();
  rig.send("c", test::join(wire::WORKER, -1));
  CHECK_FALSE(rig.last_order("c").has_welcome());
  rig.acknowledge();
  const wire::Welcome welcome = rig.last_order("c").welcome();
  CHECK(welcome.joining());
  CHECK(welcome.rank() == 2);

  const bool arrives = GENERATE(false, true);
  arrives ? rig.arrive("c", 0) : rig.send("c", init_barrier({5}));
  CHECK_THAT(rig.last_order("c").stop().error(),
             Says(arrives ? "has not described and initialised"
                          : "it initialises key 'key0', float32 (5)"));
  CHECK(rig.job.phase() == JobPhase::kRunning);
  CHECK(rig.job.roster().joined(wire::WORKER) == 2);
}

Packet<wire::ToScheduler> lazy_description() {
  Packet<wire::ToScheduler> packet;
  packet.header.mutable_barrier()->mutable_description()->set_lazy_keys(true);
  return packet;
}

TEST_CASE("with lazy keys a joiner enters first, and then makes the job's inits alone") {
  JobRig rig{.min_workers = 1};
  rig.start();
  for (const auto& barrier : {lazy_description(), init_barrier({4})}) {
    for (const char* peer : {"a", "b"}) rig.send(peer, barrier);
  }
  rig.send("c", test::join(wire::WORKER, -1));
  rig.acknowledge();
  rig.send("c", lazy_description());
  for (const char* peer : {"c", "a", "b"}) rig.arrive(peer, 0);
  rig.acknowledge();
  REQUIRE(rig.last_order("c").terms().joined());

  rig.send("a", init_barrier({7}));
  if (GENERATE(false, true)) {
    rig.send("c", init_barrier({5}));
    CHECK_THAT(rig.job.error(), Says("it initialises key 'key0', float32 (5)"));
    return;
  }
  rig.send("c", init_barrier({4}));
  const wire::ToMember alone = rig.last_order("c");
  CHECK(alone.has_release());
  CHECK_FALSE(alone.release().initialises());
  for (const char* peer : {"c", "b"}) rig.send(peer, init_barrier({7}));
  CHECK(rig.last_order("a").release().initialises());
}

TEST_CASE("lazy keys and zeros can be made without worker 0") {
  JobRig rig{.min_workers = 1};
  rig.start_stepping();
  const bool lazy = GENERATE(false, true);
  const bool zeros = GENERATE(false, true);
  if (lazy) {
    for (const char* peer : {"a", "b"}) rig.send(peer, lazy_description());
  }
  rig.disconnect("a");
  Packet<wire::ToScheduler> declared = init_barrier({4});
  declared.header.mutable_barrier()->set_zeros(zeros);
  rig.send("b", declared);
  CHECK(rig.last_order("b").release().initialises() == (lazy || zeros));
  CHECK(rig.job.ended() == !(lazy || zeros));
}

TEST_CASE("a regroup defers joiners to the next, unless the job is short of workers") {
  const bool is_short = GENERATE(false, true);
  JobRig rig{.min_workers = 2};
  rig.start_stepping();
  if (is_short) rig.disconnect("b");
  rig.send("c", test::join(wire::WORKER, -1));
  rig.acknowledge();
  rig.arrive("c", 0);
  Packet<wire::ToScheduler> deferring;
  deferring.header.mutable_arrival()->set_defers_joiners(true);
  rig.send("a", deferring);
  if (!is_short) rig.send("b", deferring);
  rig.acknowledge();
  CHECK(rig.job.workers_entered() == (is_short ? 1 : 0));
  if (is_short) return;
  CHECK(rig.last_order("a").has_hold());
  for (const char* peer : {"a", "b"}) rig.arrive(peer, 0);
  rig.acknowledge();
  CHECK(rig.last_order("c").terms().joined());
}

TEST_CASE("only a job with a minimum takes joiners") {
  JobRig rig;
  rig.start();
  CHECK_THAT(rig.refusal(test::join(wire::WORKER, -1)), Says("--min-workers"));
}

}  // namespace
}  // namespace paceline
