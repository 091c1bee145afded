// Verdicts on links and servers.

#include "tests/scheduler/verdict/imagined_job.h"
#include "tests/scheduler/verdict/verdict_queries.h"
#include "tests/support/catch.h"

namespace paceline::test {
namespace {

using verdict::Bottleneck;
using verdict::Verdict;

TEST_CASE("one server behind a full link is the network and more servers are advised") {
  ImaginedJob job(4, 1, GENERATE(false, true));
  for (auto& worker : job.workers) worker.link_rate = 3e8;
  const Verdict verdict = job.judge();
  CHECK(verdict.bottleneck() == Bottleneck::kNetwork);
  CHECK(verdict.findings[0].hosts == std::vector<std::string>{"gpu-0"});
  CHECK_THAT(text_of(verdict), Says("Add servers") && Says("-s 4") && Says("one costs 50%"));
  CHECK(expected_of(verdict.findings[0], "servers") == Approx(2 * job.rate()).epsilon(0.01));
}

TEST_CASE("a link that is full of rows gets only advice that helps rows") {
  ImaginedJob job(4, 1);
  job.outline.elements = GENERATE(0, 1000);
  job.outline.has_tables = GENERATE(false, true);
  job.outline.fetches_ahead = GENERATE(false, true);
  job.row_bytes = 4e6;
  for (auto& worker : job.workers) worker.link_rate = 6e6;
  const Verdict verdict = job.judge();
  const verdict::Finding& finding = verdict.findings.at(0);
  CHECK(finding.cause == Bottleneck::kNetwork);
  CHECK_THAT(text_of(verdict), Says("Rows of embeddings are 100%") && Says("at 48.0 Mbit/s") &&
                                   !Says("bfloat16") && !Says("local-steps"));
  CHECK(expected_of(finding, "servers") == Approx(2 * job.rate()).epsilon(0.01));
  CHECK(expected_of(finding, "row-width") == Approx(1.8 * job.rate()).epsilon(0.02));
  CHECK(expected_of(finding, "batch") > job.rate());
  CHECK((expected_of(finding, "prefetch") > job.rate()) ==
        (job.outline.has_tables && !job.outline.fetches_ahead));
}

TEST_CASE("a narrower wire type is expected to halve only the bytes of keys") {
  ImaginedJob job(4, 4);
  job.outline.has_tables = true;
  job.row_bytes = 4 * ImaginedJob::kElements;
  for (auto& worker : job.workers) worker.link_rate = 6e6;
  const Verdict verdict = job.judge();
  CHECK(break_down(job.accounts.stretch(), job.outline).reply_bytes ==
        Approx(4 * ImaginedJob::kElements));
  job.element_bytes = 2;
  CHECK(expected_of(verdict.findings.at(0), "wire-dtype") == Approx(job.rate()).epsilon(0.01));
  CHECK_THAT(text_of(verdict), !Says("local-steps"));
}

ImaginedJob on_slow_links(bool async = false) {
  ImaginedJob job(4, 4, async);
  for (auto& worker : job.workers) worker.link_rate = 6e6;
  return job;
}

TEST_CASE("on a link far too slow for sync the first advice is local steps that fit") {
  ImaginedJob job = on_slow_links(GENERATE(false, true));
  const Verdict verdict = job.judge();
  const verdict::Remedy& remedy = verdict.findings.at(0).remedies.at(0);
  CHECK_THAT(remedy.text, Says("`--local-steps 30 --wire-dtype int4`"));
  ImaginedJob advised = on_slow_links();
  advised.take_local_steps(remedy.amount, Coding::kInt4);
  CHECK(remedy.expected_rate == Approx(advised.rate()).epsilon(0.01));
  CHECK(advised.judge().bottleneck() == Bottleneck::kCompute);

  ImaginedJob near(4, 4);
  for (auto& worker : near.workers) worker.link_rate = 2e8;
  CHECK_THAT(text_of(near.judge()), Says("bfloat16") && !Says("local-steps"));
}

TEST_CASE("a job with too few or too wide local steps is told of better ones") {
  const auto [period, wire_type] =
      GENERATE(table<double, Coding>({{4, Coding::kInt4}, {30, Coding::kFloat32}}));
  ImaginedJob job = on_slow_links(GENERATE(false, true));
  job.take_local_steps(period, wire_type);
  const Verdict verdict = job.judge();
  CAPTURE(text_of(verdict));
  CHECK(verdict.bottleneck() == Bottleneck::kNetwork);
  CHECK_THAT(text_of(verdict), Says("at 48.0 Mbit/s") && !Says("bfloat16"));
  const verdict::Remedy& remedy = verdict.findings.at(0).remedies.at(0);
  CHECK(remedy.amount == 30);
  CHECK(remedy.expected_rate == Approx(4000).epsilon(0.01));
}

TEST_CASE("a wait that no meter explains is not laid on a server that has little to do") {
  ImaginedJob job(2, 2);
  for (auto& worker : job.workers) worker.link_rate = 1e8;
  job.link_metered = 0.2;
  job.run(12);
  const verdict::Breakdown breakdown = break_down(job.accounts.run(), job.outline);
  CHECK(breakdown.workers[0].parts[Bottleneck::kServer] == Approx(job.servers[0].busy));
  CHECK(job.judge().findings.size() == 1);
  CHECK_THAT(text_of(job.judge()), Says("may be latency"));
}

TEST_CASE("on one host more servers are advised only if they are busy") {
  ImaginedJob job(2, 2);
  job.outline.workers[1] = job.outline.servers[1] = job.outline.workers[0];
  for (auto& worker : job.workers) worker.link_rate = 1e8;
  job.link_metered = 0;
  CHECK_THAT(text_of(job.judge()), Says("twice the size") && !Says("`-s "));
  job.servers[0] = {2, 2};
  job.run(100);
  CHECK_THAT(text_of(job.judge()), Says("a busy server") && Says("`-s "));
}

TEST_CASE("encryption is named where it takes much of a host") {
  ImaginedJob job(3, 3);
  job.workers[0].encryption = 0.001;
  const double cost = job.workers[1].encryption = GENERATE(0.002, 0.06);
  std::string text;
  for (const std::string& note : job.judge().notes) text += note;
  if (cost < 0.01) {
    CHECK_THAT(text, !Says("Encryption"));
  } else {
    CHECK_THAT(text, Says("on gpu-1, which is 30% of its 2 cores") && Says("--no-encrypt"));
  }
}

}  // namespace
}  // namespace paceline::test
