#pragma once

#include <algorithm>
#include <bit>
#include <utility>
#include <vector>

#include "common/base/random.h"
#include "tests/simulation/elastic_job.h"
#include "tests/support/catch.h"

namespace paceline::test {

// No sample is skipped, only a lost worker's unfinished ones are used again, and all agree.
inline void check_complete(const ElasticScenario& scenario, const ElasticOutcome& outcome) {
  REQUIRE(outcome.ended);
  REQUIRE(outcome.error == "");
  std::vector<int> wrong;
  for (const std::vector<int>& uses : outcome.uses) {
    for (int sample = 0; sample < scenario.samples; ++sample) {
      const int most = 1 + (outcome.unfinished.contains(sample) ? outcome.lost : 0);
      if (uses[sample] < 1 || uses[sample] > most) wrong.push_back(sample);
    }
  }
  REQUIRE(wrong == std::vector<int>());
  REQUIRE(std::cmp_equal(outcome.samples, scenario.samples));
  REQUIRE(outcome.validated == kValidationSamples);
  REQUIRE(outcome.told == outcome.woken);
  for (const std::vector<float>& weights : outcome.last_weights) {
    REQUIRE(weights == outcome.last_weights.front());
  }
}

// All that finish get the same, and it is over all workers that were not lost. Returns on how many
// occasions the root was.
inline int check_collectives(const ElasticOutcome& outcome) {
  int roots_lost = 0;
  REQUIRE_FALSE(outcome.collectives.empty());
  for (const auto& [name, occasion] : outcome.collectives) {
    INFO(name);
    std::int64_t began = 0;
    std::int64_t stayed = 0;
    const CollectivePart* root = nullptr;
    for (const CollectivePart& part : occasion.parts) {
      began |= std::int64_t{1} << part.rank;
      if (!part.lost) stayed |= std::int64_t{1} << part.rank;
      if (part.is_root) root = &part;
    }
    REQUIRE(std::ssize(occasion.results) >= std::popcount<std::uint64_t>(stayed));
    if (occasion.results.empty()) continue;
    const CollectiveResult& result = occasion.results.front();
    REQUIRE(std::ranges::count(occasion.results, result) == std::ssize(occasion.results));
    // Each call is over workers of its own, since one may be lost between two of them.
    bool ranks_fit = false;
    bool highest_fits = false;
    bool sum_fits = false;
    for (std::int64_t ranks = stayed; ranks <= began; ++ranks) {
      if ((ranks & stayed) != stayed || (ranks & began) != ranks) continue;
      double sum = 0;
      for (int rank = 0; ranks >> rank != 0; ++rank)
        sum += (ranks >> rank & 1) != 0 ? addend_of(rank) : 0;
      ranks_fit = ranks_fit || result.ranks == ranks;
      highest_fits = highest_fits || ranks >> result.highest == 1;
      sum_fits = sum_fits || result.sum == sum;
    }
    REQUIRE((ranks_fit && highest_fits && sum_fits));
    // So is each round of rows.
    for (std::uint64_t id = 0; id < kManyRowIds; ++id) {
      std::int64_t givers = 0;
      for (const CollectivePart& part : occasion.parts) {
        if (id < part.row_ids && gives_row(part.rank, id)) givers |= std::int64_t{1} << part.rank;
      }
      const std::int64_t ranks = result.rows.contains(id) ? result.rows.at(id) : 0;
      REQUIRE(((ranks & givers) == ranks && (ranks & stayed) == (givers & stayed)));
    }
    if (result.root == kRootLost) {
      REQUIRE((root == nullptr || root->lost));
      ++roots_lost;
    } else {
      REQUIRE((root != nullptr && result.root == root->rank));
    }
  }
  return roots_lost;
}

inline ElasticScenario stormy_scenario(std::uint64_t seed) {
  Random random(seed);
  const auto below = [&](int limit) { return static_cast<int>(random.below(limit)); };
  ElasticScenario scenario{.seed = seed,
                           .mode = below(2) == 0 ? wire::SYNC : wire::ASYNC,
                           .workers = 2 + below(4),
                           .servers = 1 + below(3),
                           .samples = 30 + below(60),
                           .batch = 3 + below(8),
                           .slowness = 1 + below(3)};
  // In bursts, so that some strike in the regroup for another.
  for (int count = 1 + below(6), tick = 0; count > 0; --count) {
    tick += below(below(2) == 0 ? 12 : 120);
    scenario.events.push_back(
        {static_cast<Event::Kind>(below(3)), tick, below(scenario.workers + 2)});
  }
  return scenario;
}

}  // namespace paceline::test
