#include <cmath>
#include <limits>

#include "common/base/random.h"
#include "scheduler/verdict/explanation.h"
#include "tests/scheduler/verdict/imagined_job.h"
#include "tests/scheduler/verdict/verdict_queries.h"
#include "tests/support/catch.h"

namespace paceline::test {
namespace {

using verdict::Bottleneck;
using verdict::Finding;
using verdict::Verdict;

double between(Random& random, double low, double high) {
  return low + (high - low) * static_cast<double>(random.below(1000)) / 1000;
}

TEST_CASE("any one fault is named with its host and its first remedy is forecast") {
  for (std::uint64_t seed = 0; seed < 150; ++seed) {
    Random random(seed);
    const int count = 3 + static_cast<int>(random.below(4));
    const bool async = random.below(2) == 0;
    ImaginedJob job(count, count, async);
    ImaginedJob mended(count, count, async);
    const std::size_t victim = random.below(count);
    // Enough to cost an async job of six a tenth of its speed.
    const double slow = between(random, 0.3, 1);
    const Bottleneck cause =
        std::array{Bottleneck::kRead, Bottleneck::kDecode, Bottleneck::kNetwork,
                   Bottleneck::kServer, Bottleneck::kStraggler}[seed % 5];
    if (cause == Bottleneck::kRead) job.workers[victim].read = slow;
    if (cause == Bottleneck::kStraggler) job.workers[victim].compute = slow;
    if (cause == Bottleneck::kServer) job.servers[victim].busy = slow;
    if (cause == Bottleneck::kDecode) {
      job.workers[victim].decode = slow;
      mended.workers[victim].decode = slow * ImaginedJob::kPackedShare;
    }
    if (cause == Bottleneck::kNetwork) {
      job.workers[victim].link_rate *= job.link_time(victim) / slow;
      mended.workers[victim].link_rate = 2 * job.workers[victim].link_rate;
    }
    const Verdict verdict = job.judge();
    CAPTURE(seed, text_of(verdict));
    REQUIRE(verdict.findings.size() == 1);
    const Finding& finding = verdict.findings.front();
    REQUIRE(finding.cause == cause);
    REQUIRE(finding.hosts == std::vector{"gpu-" + std::to_string(victim)});
    REQUIRE_THAT(text_of(verdict), Says(finding.hosts.front()));
    REQUIRE(verdict.rate == Approx(job.rate()));
    const double expected = cause == Bottleneck::kStraggler
                                ? expected_of(finding, "replace")
                                : finding.remedies.front().expected_rate;
    REQUIRE(expected == Approx(mended.rate()).epsilon(0.02));
  }
}

TEST_CASE("a healthy job is compute-bound and its copies are shown apart") {
  ImaginedJob job(2, 2, GENERATE(false, true));
  job.outline.paced = true;
  for (auto& worker : job.workers) worker.copies = 0.025;
  const Verdict verdict = job.judge();
  CHECK(verdict.bottleneck() == Bottleneck::kCompute);
  CHECK_THAT(text_of(verdict), Says("Verdict (paced): The job is compute-bound") &&
                                   Says("compute for 80%") && Says("reduction, take 20%"));
}

// Two workers whose steps take a second, and whose gradients pass no server.
Verdict judge_observed(std::array<double, 2> input, std::array<double, 2> exchange, bool unseen) {
  verdict::JobOutline outline{.observed = true};
  if (unseen) outline.phrases["unseen"] = "FSDP's collectives";
  verdict::Period period;
  for (const int rank : {0, 1}) {
    outline.workers[rank] = outline.servers[rank] = {"gpu-0", "gpu-0", "gpu-0"};
    verdict::WorkerSums& sums = period.workers[rank];
    sums.steps = sums.seconds = sums.samples = 10;
    sums.input = 10 * input.at(rank);
    sums.exchange = 10 * exchange.at(rank);
  }
  return verdict::judge(break_down(period, outline), outline).value();
}

TEST_CASE("a wait for the script's own all-reduce is not blamed on the servers") {
  const Verdict verdict = judge_observed({}, {0.6, 0.6}, false);
  CHECK(verdict.bottleneck() == Bottleneck::kNetwork);
  CHECK_THAT(text_of(verdict), Says("idle 60%") && Says("own all-reduce") && !Says("server"));
  CHECK(std::string(judge_observed({}, {}, false).bottleneck_name()) == "compute");
}

TEST_CASE("waits that cannot be timed are called neither computing nor a straggler") {
  const Verdict verdict = judge_observed({}, {}, true);
  CHECK(std::string(verdict.bottleneck_name()) == "unknown");
  CHECK_THAT(text_of(verdict), Says("FSDP's collectives") && !Says("compute-bound"));

  // Worker 0 spends worker 1's wait for input in a collective.
  const Verdict starved = judge_observed({0, 0.7}, {}, true);
  CHECK(std::string(starved.bottleneck_name()) == "decode");
  CHECK(starved.findings.size() == 1);
  CHECK(starved.notes.empty());
}

TEST_CASE("time held up by checkpoints is neither computing nor a straggler") {
  ImaginedJob job(3, 3, GENERATE(false, true));
  const int held_up = job.outline.async ? 3 : GENERATE(1, 3);
  for (int rank = 0; rank < held_up; ++rank) job.workers[rank].checkpoint = 0.1;
  const Verdict verdict = job.judge();
  CAPTURE(text_of(verdict));
  REQUIRE(verdict.findings.size() == 1);
  const Finding& finding = verdict.findings.front();
  CHECK(finding.cause == Bottleneck::kCheckpoint);
  CHECK(finding.share == Approx(0.5));
  for (auto& worker : job.workers) worker.checkpoint /= finding.remedies.at(0).amount;
  CHECK(expected_of(finding, "checkpoint-steps") == Approx(job.rate()).epsilon(0.01));
}

TEST_CASE("a large cause that hides behind another is named too") {
  ImaginedJob job(2, 2);
  for (auto& worker : job.workers) {
    worker.decode = 0.3;
    worker.link_rate = 2e8;
  }
  const Verdict verdict = job.judge();
  REQUIRE(verdict.findings.size() == 2);
  CHECK(verdict.findings[0].cause == Bottleneck::kDecode);
  CHECK(verdict.findings[1].cause == Bottleneck::kNetwork);
  CHECK(expected_of(verdict.findings[0], "cache") == Approx(200 / 0.2).epsilon(0.01));
  CHECK(expected_of(verdict.findings[1], "wire-dtype") == Approx(200 / 0.12).epsilon(0.01));
}

TEST_CASE("no cache is advised that the data would not fit") {
  ImaginedJob job(2, 2);
  for (auto& worker : job.workers) worker.decode = 0.3;
  SECTION("it fits") { CHECK_THAT(text_of(job.judge()), Says("--cache-gb 2.8")); }
  SECTION("it is too large") {
    job.data_samples = 1'281'167;
    CHECK_THAT(text_of(job.judge()), !Says("--cache-gb") && Says("64.0 GB free"));
  }
  SECTION("it fits once but two workers share the memory") {
    job.data_samples = 150'000;
    job.outline.workers[1].machine = job.outline.workers[0].machine;
    CHECK_THAT(text_of(job.judge()), !Says("--cache-gb"));
  }
}

TEST_CASE("the first verdict comes within a minute and 50 steps and then only with a change") {
  const double step = GENERATE(0.05, 1.0, 12.0);
  ImaginedJob job(2, 2);
  for (auto& worker : job.workers) worker.compute = step;
  CHECK(job.run(std::min(50, static_cast<int>(59 / step))).size() == 1);
  CHECK(job.run(400).empty());
  job.workers[1].compute *= 2;
  const std::vector<Verdict> news = job.run(400);
  REQUIRE(news.size() == 1);
  CHECK(news[0].findings[0].workers == std::vector{1});
}

TEST_CASE("a job on the edge of a cause or swinging between two does not fill the log") {
  ImaginedJob job(1, 1);
  Random random(1);
  const bool swings = GENERATE(false, true);
  std::size_t verdicts = 0;
  for (int round = 0; round < 60; ++round) {
    job.workers[0].decode = swings ? round % 2 * 0.13 : between(random, 0.109, 0.114);
    verdicts += job.run(150).size();
  }
  CHECK(verdicts <= 3);
}

TEST_CASE("the verdict is about the workers that are left") {
  ImaginedJob job(3, 1);
  job.workers[2].compute = 0.3;
  job.run(30);
  job.accounts.worker_gone(2);
  job.workers.pop_back();
  job.run(2);
  CHECK(job.accounts.stretch().workers.size() == 3);
  CHECK(job.judge().bottleneck() == Bottleneck::kCompute);
  CHECK(job.accounts.run().workers.size() == 3);
  CHECK(job.accounts.open_steps() == 0);
}

TEST_CASE("the wait for a silent worker to be given up is no cause") {
  ImaginedJob job(3, 1, GENERATE(false, true));
  job.run(30);
  job.accounts.worker_gone(2);
  job.workers.pop_back();
  job.run(GENERATE(0, 1));
  for (int rank = 0; rank < 2; ++rank) {
    wire::Account account = job.worker_account(rank);
    account.mutable_steps(0)->set_seconds(30.1F);
    account.mutable_steps(0)->set_exchange(30);
    job.accounts.add_worker(rank, account);
  }
  ++job.step;
  job.run(50);
  CHECK(job.judge().bottleneck() == Bottleneck::kCompute);
}

TEST_CASE("packing shortens decoding but not other work on the same cores") {
  ImaginedJob job(1, 1);
  job.workers[0].decode = 0.3;
  job.run(20);
  verdict::Breakdown breakdown = break_down(job.accounts.run(), job.outline);
  // Of 0.3 s, 0.1 go to others. The trial's 0.12 s then stand against 0.2.
  breakdown.workers[0].input->working = 0.2;
  CHECK(expected_of(judge(breakdown, job.outline)->findings[0], "pack") ==
        Approx(100 / 0.22).epsilon(0.01));
}

TEST_CASE("packing frees the cores that a loader in another container of the kernel takes") {
  const auto [other_machine, seconds] = GENERATE(table<std::string, double>(
      {{"a one", 0.32}, {"b one", 0.32}, {"b two", 0.36}, {"a two", 0.36}}));
  CAPTURE(other_machine);
  ImaginedJob job(2, 2);
  job.outline.workers[0].machine = "a one";
  job.outline.workers[1].machine = other_machine;
  for (auto& worker : job.workers) worker.decode = 0.4;
  job.run(20);
  verdict::Breakdown breakdown = break_down(job.accounts.run(), job.outline);
  // Each has a core for 0.2 s of the 0.4, and would need it for the trial's 0.16 s.
  for (auto& worker : breakdown.workers) worker.input->working = 0.2;
  CHECK(expected_of(judge(breakdown, job.outline)->findings[0], "pack") ==
        Approx(200 / seconds).epsilon(0.01));
}

TEST_CASE("more cores are advised with the threads to use them") {
  ImaginedJob job(1, 1);
  job.workers[0].decode = 0.3;
  job.run(20);
  verdict::Breakdown breakdown = break_down(job.accounts.run(), job.outline);
  CHECK_THAT(text_of(*judge(breakdown, job.outline)), Says("With 4 cores free"));
  breakdown.workers[0].input->loader.set_threads(1);
  CHECK_THAT(text_of(*judge(breakdown, job.outline)), Says("`--data-nthreads 4` and 4 cores"));
}

TEST_CASE("a run of the loader alone is told nothing of devices or stragglers") {
  ImaginedJob job(2, 1);
  job.outline.loader_only = true;
  job.workers[1].compute *= GENERATE(1, 3);
  CHECK_THAT(text_of(job.judge()), Says("The loader keeps up") && !Says("devices"));
}

TEST_CASE("a verdict on a moment says that it is one") {
  ImaginedJob job(2, 2);
  job.workers[1].compute = 0.05;
  CHECK_THAT(text_of(job.judge()), Says("Only 900 ms were timed"));
  CHECK_THAT(text_of(job.judge()), !Says("were timed"));
}

TEST_CASE("a worker that never reports does not make the accounts grow") {
  ImaginedJob job(2, 1);
  wire::Account account = job.worker_account(0);
  account.clear_input();
  account.clear_links();
  for (int step = 0; step < 20'000; ++step) {
    account.mutable_steps(0)->set_step(step);
    job.accounts.add_worker(0, account);
  }
  CHECK(job.accounts.open_steps() <= 16'384);
  CHECK(job.accounts.run().steps() > 0);
}

TEST_CASE("whatever the accounts hold the parts add up and every figure is finite") {
  constexpr double kInfinity = std::numeric_limits<double>::infinity();
  for (std::uint64_t seed = 0; seed < 400; ++seed) {
    Random random(seed);
    const auto wild = [&] {
      constexpr std::array kOdd{0.0, 0.0, -1.0, 1e-30, 1e14, 1e300, kInfinity, -kInfinity};
      if (random.below(30) == 0) return std::nan("");
      return random.below(3) == 0 ? kOdd[random.below(kOdd.size())] : between(random, 0, 1);
    };
    const auto narrow = [&] { return static_cast<float>(std::clamp(wild(), -1e38, 1e38)); };
    ImaginedJob job(3, 2, seed % 2 == 0);
    job.outline.loader_only = seed % 7 == 0;
    for (; job.step < 6; ++job.step) {
      for (int rank = 0; rank < 3; ++rank) {
        wire::Account account = job.worker_account(rank);
        wire::StepTimes& times = *account.mutable_steps(0);
        times.set_samples(random.below(2) * random.below(100));
        times.set_seconds(narrow());
        times.set_input(narrow());
        times.set_exchange(narrow());
        times.set_peers(narrow());
        times.set_checkpoint(narrow());
        wire::InputAccount& input = *account.mutable_input();
        input.set_active(wild());
        input.set_occupied(wild());
        input.set_blocked(wild());
        input.set_working(wild());
        input.set_cores(random.below(3));
        input.mutable_trial()->set_packed_cost(wild());
        input.mutable_trial()->set_cached_cost(wild());
        account.mutable_links(0)->set_limited(wild());
        job.accounts.add_worker(rank, account);
        account.mutable_server()->set_busy(wild());
        account.mutable_server()->set_working(wild());
        account.mutable_server()->set_pushes(wild());
        job.accounts.add_server(rank, account);
      }
    }
    const verdict::Breakdown breakdown = break_down(job.accounts.run(), job.outline);
    CAPTURE(seed);
    for (const verdict::WorkerLoad& worker : breakdown.workers) {
      double sum = 0;
      for (const Bottleneck cause : verdict::kBottlenecks) {
        REQUIRE(worker.parts[cause] >= 0);
        sum += worker.parts[cause];
      }
      REQUIRE(sum == Approx(worker.step).epsilon(1e-4));
    }
    const std::optional<Verdict> verdict = judge(breakdown, job.outline);
    if (!verdict) continue;
    REQUIRE_THAT(text_of(*verdict), !Says("nan") && !Says("inf"));
    for (const Finding& finding : verdict->findings) {
      for (const auto& remedy : finding.remedies) REQUIRE(std::isfinite(remedy.expected_rate));
    }
  }
}

TEST_CASE("a host's name cannot forge a line of the verdict") {
  ImaginedJob job(2, 2);
  job.outline.workers[1].host = "{}\nDone";
  job.workers[1].compute = 1;
  CHECK_THAT(text_of(job.judge()), Says("worker 1 ({}") && !Says("\nDone"));
}

TEST_CASE("figures have three digits") {
  CHECK(verdict::format_figure(1034.2) == "1,030");
  CHECK(verdict::format_figure(1'234'567) == "1,230,000");
  CHECK(verdict::format_figure(999.7) == "1,000");
  CHECK(verdict::format_figure(4.254) == "4.25");
}

}  // namespace
}  // namespace paceline::test
