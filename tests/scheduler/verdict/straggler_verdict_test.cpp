// Verdicts on workers of different speeds.

#include "tests/scheduler/verdict/imagined_job.h"
#include "tests/scheduler/verdict/verdict_queries.h"
#include "tests/support/catch.h"

namespace paceline::test {
namespace {

using verdict::Bottleneck;
using verdict::Finding;
using verdict::Verdict;

TEST_CASE("a slow worker among local steps is answered with --min-workers and not async mode") {
  ImaginedJob job(3, 3);
  job.take_local_steps(30, Coding::kInt4);
  job.workers[1].compute *= 2;
  const Verdict verdict = job.judge();
  CHECK_THAT(text_of(verdict), !Says("dist_async"));
  CHECK(expected_of(verdict.findings.at(0), "min-workers") == Approx(2500).epsilon(0.01));
}

TEST_CASE("short waits of the slowest worker do not hold back the forecast without it") {
  const auto [input, exchange] = GENERATE(table<double, double>({{0, 0.002}, {1e-6, 0}}));
  const ImaginedJob job(2, 1);
  verdict::Breakdown breakdown{.servers = {{.busy = 0.002}}, .step = 0.1 + input + exchange};
  breakdown.rate = 2 / breakdown.step;
  for (const int rank : {0, 1}) {
    verdict::WorkerLoad worker{.rank = rank, .batch = 1, .step = breakdown.step};
    worker.parts[Bottleneck::kCompute] = rank == 0 ? 0.05 : 0.1;
    worker.parts[Bottleneck::kStraggler] = rank == 0 ? 0.05 : 0;
    worker.parts[Bottleneck::kDecode] = input;
    worker.parts[Bottleneck::kServer] = exchange;
    breakdown.workers.push_back(worker);
  }
  CHECK(expected_of(judge(breakdown, job.outline).value().findings[0], "replace") ==
        Approx(2 / (0.05 + exchange)).epsilon(0.02));
}

// Of workers that take so many seconds for 100 samples.
ImaginedJob with_shares(const std::vector<double>& paces,
                        const std::vector<std::uint64_t>& shares) {
  ImaginedJob job(static_cast<int>(paces.size()), 1);
  for (std::size_t rank = 0; rank < paces.size(); ++rank) {
    job.workers[rank].batch = shares[rank];
    job.workers[rank].compute = paces[rank] * static_cast<double>(shares[rank]) / 100;
  }
  return job;
}

TEST_CASE("a straggler's job is told what balanced shares would give, if it can have them") {
  const std::vector paces{0.1, 0.1, 0.3, 0.1};
  ImaginedJob job = with_shares(paces, {100, 100, 100, 100});
  ImaginedJob balanced = with_shares(paces, {120, 120, 40, 120});
  SECTION("with equal shares") {
    const Verdict verdict = job.judge();
    CHECK_THAT(verdict.findings.at(0).remedies.at(0).text, Says("With `--balance 1`"));
    CHECK(expected_of(verdict.findings[0], "balance") == Approx(balanced.rate()).epsilon(0.02));
  }
  SECTION("a program that cannot balance") {
    job.outline.phrases.erase("balance");
    CHECK(expected_of(job.judge().findings.at(0), "balance") == 0);
  }
  SECTION("once balanced") {
    balanced.outline.balanced = true;
    const Verdict verdict = balanced.judge();
    CHECK(verdict.bottleneck() == Bottleneck::kCompute);
    CHECK(verdict.notes.empty());
  }
  SECTION("with too little memory") {
    ImaginedJob capped = with_shares(paces, {105, 105, 85, 105});
    capped.outline.balanced = true;
    capped.outline.capped = {0, 1, 3};
    const Verdict verdict = capped.judge();
    CHECK_THAT(text_of(verdict), Says("can take no more") && !Says("--balance") &&
                                     Says("With room for 120 samples on workers 0 (gpu-0), 1"));
    const Finding& finding = verdict.findings.at(0);
    CHECK(finding.workers == std::vector{2});
    CHECK(expected_of(finding, "room") == Approx(balanced.rate()).epsilon(0.02));
    CHECK(expected_of(finding, "replace") == Approx(4000).epsilon(0.02));
  }
}

TEST_CASE("one fast worker among slow ones is noticed") {
  const std::vector paces{0.3, 0.1, 0.3, 0.3};
  CHECK_THAT(text_of(with_shares(paces, {100, 100, 100, 100}).judge()),
             Says("Worker 1 (gpu-1) waits 67%") && Says("2,000 samples/s with `--balance 1`"));
  ImaginedJob capped = with_shares(paces, {90, 130, 90, 90});
  capped.outline.balanced = true;
  capped.outline.capped = {1};
  CHECK_THAT(text_of(capped.judge()), Says("with room for 200 samples on worker 1"));
}

TEST_CASE("a collective makes a straggler only of a worker that the others wait for in it") {
  const bool late = GENERATE(false, true);
  ImaginedJob job(2, 2);
  for (; job.step < 50; ++job.step) {
    for (int rank = 0; rank < 2; ++rank) {
      wire::Account account = job.worker_account(rank);
      account.mutable_steps(0)->set_seconds(0.5F);
      account.mutable_steps(0)->set_peers(late && rank == 1 ? 0.01F : 0.4F);
      job.accounts.add_worker(rank, account);
    }
  }
  CHECK(job.judge().bottleneck() == (late ? Bottleneck::kStraggler : Bottleneck::kCompute));
}

}  // namespace
}  // namespace paceline::test
