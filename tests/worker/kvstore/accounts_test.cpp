#include "worker/kvstore/accounts.h"

#include <fstream>

#include "common/base/json.h"
#include "common/protocol/accounting.h"
#include "scheduler/record/trace.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {
namespace {

// A worker's accounts, with times in seconds from a start that the real clock has not reached.
struct TimedAccounts {
  Time at(double seconds) const { return start + Seconds(seconds); }

  wire::StepTimes end_step(double from, double to) const {
    accounts->end_step(0, 1, Seconds(to - from), at(to));
    return accounts->take().steps(0);
  }

  std::shared_ptr<Accounts> accounts = std::make_shared<Accounts>();
  Time start = Clock::now() + Seconds(1000);
};

TEST_CASE_METHOD(TimedAccounts, "a wait for a call is split by the stages that it went through") {
  const auto call = accounts->begin_call(0, true);
  call->begun(at(0));
  SECTION("through the servers") {
    call->sent(at(2));
    call->answered(at(6));
    accounts->enter(Wait::kExchange, at(1), call.get(), at(8));
    const wire::StepTimes step = end_step(0, 10);
    CHECK(step.copies() == Approx(3));
    CHECK(step.exchange() == Approx(4));
  }
  SECTION("but not one that came after it") {
    call->done(at(0.5));
    accounts->enter(Wait::kExchange, at(1), nullptr, at(8));
    CHECK(end_step(0, 10).exchange() == Approx(7));
  }
  SECTION("on a device") {
    call->done(at(8));
    accounts->enter(Wait::kExchange, at(1), nullptr, at(8));
    const wire::StepTimes step = end_step(0, 10);
    CHECK(step.copies() == Approx(7));
    CHECK(step.exchange() == 0);
  }
}

TEST_CASE_METHOD(TimedAccounts, "a wait costs nothing while the devices are at work") {
  const auto finish = accounts->device_work();
  accounts->enter(Wait::kInput, at(0), nullptr, at(3));
  finish("");
  accounts->enter(Wait::kInput, at(3), nullptr, at(4));
  CHECK(end_step(0, 5).input() == Approx(1));
}

TEST_CASE_METHOD(TimedAccounts, "threads that wait at once are counted once") {
  accounts->enter(Wait::kPeers, at(1), nullptr, at(3));
  accounts->enter(Wait::kPeers, at(0), nullptr, at(4));
  CHECK(end_step(0, 5).peers() == Approx(3));
}

TEST_CASE_METHOD(TimedAccounts, "a step has only its own waits however late it is reported") {
  accounts->enter(Wait::kPeers, at(0), nullptr, at(10));
  accounts->enter(Wait::kInput, at(11), nullptr, at(12));
  accounts->step_ended(at(13));
  accounts->enter(Wait::kInput, at(13), nullptr, at(15));
  accounts->end_step(0, 1, Seconds(3), at(15));
  const wire::StepTimes first = accounts->take().steps(0);
  CHECK(first.peers() == Approx(0).margin(1e-6));
  CHECK(first.input() == Approx(1));
  CHECK(end_step(13, 16).input() == Approx(2));
}

TEST_CASE_METHOD(TimedAccounts,
                 "a step with very many waits loses none and a trace of it is bounded") {
  accounts->begin(1000, 1000, true);
  for (int i = 0; i < 10'000; ++i) accounts->enter(Wait::kInput, at(i), nullptr, at(i + 0.5));
  accounts->end_step(0, 1, Seconds(10'000), at(10'000));
  const wire::Account account = accounts->take();
  CHECK(account.steps(0).input() == Approx(5000));
  CHECK(static_cast<std::uint64_t>(account.spans_size()) == span_budget(2000));
}

TEST_CASE("a trace lines up clocks that disagree and ends where a member's budget does") {
  constexpr int kMembers = 40'000;
  const std::array clocks{5.0, 9e6};
  verdict::Trace trace(kMembers, Time());
  trace.enter(true, 0, "worker 0 (\"a\")");
  trace.enter(true, 1, "worker 1");
  for (int second = 1; second <= 12; ++second) {
    CHECK(trace.complete() == (second == 12));
    for (int rank = 0; rank < 2; ++rank) {
      wire::Account account;
      account.set_clock(clocks[rank] + second);
      if (rank == 0 || second % 2 == 0) {
        wire::Span& span = *account.add_spans();
        span.set_begin(account.clock() - 0.5);
        span.set_seconds(0.5);
      }
      trace.add(true, rank, account, Time(Seconds(second + (second == 3 ? 0 : 0.3 * rank))));
    }
  }
  const TempDir dir;
  trace.write(dir / "trace.json");
  std::array<std::vector<int>, 2> starts;
  const Json written = Json::parse(std::ifstream(dir / "trace.json"));
  for (const Json& event : written["traceEvents"]) {
    if (event["ph"] == "X") starts.at(event["pid"].get<int>() - 1).push_back(event["ts"]);
  }
  CHECK(starts[0].size() == span_budget(kMembers));
  CHECK(starts[1] == std::vector{1'500'000, 3'500'000, 5'500'000, 7'500'000, 9'500'000});
}

}  // namespace
}  // namespace paceline::test
