// How a job answers signals.

#include <csignal>

#include "tests/scheduler/job/job_rig.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("a stop that a worker asks for is at once unless a checkpoint can be taken") {
  const bool checkpoints = GENERATE(false, true);
  const bool steps = GENERATE(false, true);
  JobRig rig{.checkpoints = checkpoints};
  rig.start();
  if (steps) rig.arrive("a", 0);
  if (GENERATE(false, true)) rig.signal("s", SIGTERM);
  rig.signal("b", SIGTERM);
  CHECK(rig.job.outcome().stop_signal == SIGTERM);
  CHECK(rig.job.error() == (checkpoints && steps ? "" : "interrupted by SIGTERM"));
}

TEST_CASE(
    "a program that does not regroup gets the signal and its store until its last worker ends") {
  JobRig rig{.min_workers = GENERATE(0, 1), .checkpoints = GENERATE(false, true)};
  rig.start();
  rig.take_news();
  rig.signal("s", SIGUSR1);
  CHECK(rig.take_news() == std::vector{JobNews{JobNews::Kind::kPassSignal, {}, SIGUSR1}});
  Packet<wire::ToScheduler> leave;
  leave.header.mutable_leave();
  const std::string end = GENERATE("leaves", "fails", "vanishes");
  for (const char* worker : {"b", "a"}) {
    CHECK_FALSE(rig.job.ended());
    CHECK_FALSE(rig.last_order("s").has_stop());
    if (end == "leaves") rig.send(worker, leave);
    if (end == "fails") rig.fail(worker);
    if (end == "vanishes") rig.disconnect(worker);
  }
  CHECK(rig.job.error() == "interrupted by SIGUSR1");
}

TEST_CASE("a table that does not fit stops the job with a checkpoint if there can be one") {
  JobRig rig{.checkpoints = GENERATE(false, true)};
  const bool regroups = GENERATE(false, true);
  regroups ? rig.start_stepping() : rig.start();
  rig.take_news();
  Packet<wire::ToScheduler> packet;
  wire::MemoryShortage& shortage = *packet.header.mutable_memory_shortage();
  shortage.set_table("users");
  shortage.set_bytes(9'000'000'000);
  rig.send("s", packet);
  const bool resumable = regroups && rig.checkpoints;
  if (resumable) {
    rig.pass(100, {"a", "b", "s"});
    REQUIRE_FALSE(rig.job.ended());
    if (GENERATE(false, true)) {
      shortage.set_exhausted(true);
      rig.send("s", packet);
    } else {
      for (const char* peer : {"a", "b"}) rig.arrive(peer, 5);
      CHECK(rig.last_order("a").terms().stop());
      packet.header.mutable_leave();
      for (const char* peer : {"a", "b"}) rig.send(peer, packet);
    }
  }
  CHECK_THAT(rig.job.error(), Says("table 'users' does not fit in the memory of server 0") &&
                                  Says("9.0 GB") && Says("Add servers") && Says("memory_limit"));
  CHECK((rig.job.error().find("--resume") != std::string::npos) == resumable);
  // Nobody is blamed, so the launcher does not try again.
  CHECK(rig.take_news().empty());
}

TEST_CASE("a program that begins to regroup after the signal still gets its last checkpoint") {
  JobRig rig;
  rig.start();
  rig.signal("s", SIGTERM);
  for (const char* peer : {"a", "b"}) rig.arrive(peer, 0);
  CHECK(rig.last_order("a").terms().stop());
}

TEST_CASE("SIGTERM or a hangup drops workers that the job can do without and otherwise stops it") {
  JobRig rig{.min_workers = 1};
  rig.start_stepping();
  const int signal = GENERATE(SIGTERM, SIGHUP);
  rig.signal("b", signal);
  const std::string also = GENERATE("", "a", "s");
  if (!also.empty()) rig.signal(also, signal);
  rig.pass(1, {"a", "b", "s"});
  CHECK_FALSE(rig.job.ended());
  CHECK(rig.job.outcome().stop_signal == (also.empty() ? 0 : signal));
  for (const char* peer : {"a", "b"}) rig.arrive(peer, 0);
  CHECK(rig.last_order("b").stop().given_up() == also.empty());
}

}  // namespace
}  // namespace paceline
