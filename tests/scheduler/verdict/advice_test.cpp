// Advice for programs other than paceline-worker, and for workers that reduce within their hosts.

#include "tests/scheduler/verdict/imagined_job.h"
#include "tests/support/catch.h"

namespace paceline::test {
namespace {

TEST_CASE("advice is in the program's own words or else in general ones") {
  ImaginedJob job(3, 3);
  const bool has_words = GENERATE(false, true);
  if (!has_words) job.outline.phrases.clear();
  if (GENERATE(false, true)) {
    job.workers[1].compute = 0.3;
  } else {
    job.workers[1].link_rate = 1e8;
  }
  const std::string advice = job.judge().findings.at(0).advice();
  CHECK_THAT(advice, Says("dist_async") || Says("bfloat16"));
  CHECK((advice.find("--") != std::string::npos) == has_words);
}

// Hosts of two workers, and one server on the first, whose workers therefore do not reduce. The
// first of each other pair relays `share` of the model.
struct PairedJob {
  static constexpr double kModel = 4e7;

  PairedJob(int hosts, double share) {
    outline.servers[0] = {"0", "0", "0"};
    period.servers[0] = {.busy = 0.1, .working = 0.1, .pushes = 20.0 * hosts};
    for (int rank = 0; rank < 2 * hosts; ++rank) {
      const std::string host = std::to_string(rank / 2);
      outline.workers[rank] = {host, host, host, rank < 2 ? 1 : 2};
      period.workers[rank] = {.steps = 10, .samples = 100, .seconds = 10, .exchange = 9};
      const double bytes = 10 * kModel * (rank % 2 == 0 ? share : 1 - share);
      if (rank >= 2 && bytes > 0) period.servers[0].links[rank] = {bytes, bytes, 9};
    }
  }

  std::string advice() const {
    return judge(break_down(period, outline), outline).value().findings.at(0).advice();
  }

  verdict::JobOutline outline{.elements = 10'000'000};
  verdict::Period period;
};

TEST_CASE("workers that reduce together count as one on their link") {
  const PairedJob job(2, GENERATE(0.5, 1.0));
  const verdict::Breakdown breakdown = break_down(job.period, job.outline);
  CHECK(breakdown.reply_bytes == Approx(PairedJob::kModel));
  CHECK(breakdown.links.at(0).bytes() == Approx(PairedJob::kModel));
  // With a second server, each link would still carry one model each way.
  CHECK_THAT(job.advice(), Says("bfloat16") && !Says("servers"));
}

TEST_CASE("a job with a server on each host is not told to add some for its backups' bytes") {
  PairedJob job(2, 0.5);
  job.outline.servers[1] = {"1", "1", "1"};
  job.period.servers[1] = {.busy = 0.1, .working = 0.1, .pushes = 40};
  job.period.servers[0].backups[1] = {30 * PairedJob::kModel, 0, 9};
  CHECK_THAT(job.advice(), Says("bfloat16") && !Says("servers"));
}

TEST_CASE("workers beside the only server would reduce once there are more") {
  CHECK_THAT(PairedJob(3, 0.5).advice(), Says("one on each worker's host (no `-s`)"));
}

}  // namespace
}  // namespace paceline::test
