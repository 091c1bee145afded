// With as many blocks as real cards have, which the simulated one does not.

#include <numeric>

#include "common/base/random.h"
#include "tests/support/catch.h"
#include "tests/worker/device/cuda/simulation/run_on_host.h"

namespace paceline::cuda {
namespace {

// Adds up values and their squares. It reads floats, in packs of any width.
struct SumsAndSquares {
  static constexpr int kSums = 2;

  ReductionGrid grid;
  const float* values;
  float* results;

  template <typename T, int N>
  Sums<kSums, N> add_up(const Column& column) const {
    Sums<kSums, N> sums{};
    column.visit<4>([&](Index i) { return load<float, N>(values, i); },
                    [&](Index /*i*/, const Pack<float, N>& pack) {
                      for (int lane = 0; lane < N; ++lane) {
                        sums.of[0].lane[lane] += pack[lane];
                        sums.of[1].lane[lane] += pack[lane] * pack[lane];
                      }
                    });
    return sums;
  }

  template <typename T>
  void finish(Index channel, const Totals<kSums>& totals) const {
    for (int sum = 0; sum < kSums; ++sum) results[channel * kSums + sum] += totals.of[sum];
  }
};

// Runs the blocks in an order that `seed` picks.
std::vector<float> reduce(ReductionGrid grid, const std::vector<float>& values,
                          std::uint64_t seed) {
  std::vector<float> partials(grid.partial_count(SumsAndSquares::kSums), NAN);
  std::vector<Index> tickets(grid.tiles);
  std::vector<float> results(std::size_t{grid.columns} * grid.lanes * SumsAndSquares::kSums);
  grid.partials = partials.data();
  grid.tickets = tickets.data();
  const SumsAndSquares kernel{grid, values.data(), results.data()};
  std::vector<Index> blocks(grid.blocks());
  std::iota(blocks.begin(), blocks.end(), 0);
  std::ranges::sort(blocks, {}, [&](Index block) { return derive_seed(seed, block); });
  const simulation::RunOnHost host;
  for (const Index block : blocks) {
    if (grid.lanes == 1) host.run_block(Reduction<SumsAndSquares, float, 1>{kernel}, block);
    if (grid.lanes == 4) host.run_block(Reduction<SumsAndSquares, float, 4>{kernel}, block);
    if (grid.lanes == 8) host.run_block(Reduction<SumsAndSquares, float, 8>{kernel}, block);
  }
  CHECK(tickets == std::vector<Index>(grid.tiles));
  return results;
}

TEST_CASE("a reduction takes every element once for any shape") {
  const DType type = GENERATE(DType::kFloat32, DType::kBFloat16);
  const auto [rows, channels] = GENERATE(table<std::size_t, std::size_t>({{1, 1},
                                                                          {1, 8},
                                                                          {3, 1000},
                                                                          {300'001, 1},
                                                                          {100'003, 3},
                                                                          {40'001, 8},
                                                                          {9001, 24},
                                                                          {5003, 50},
                                                                          {35'001, 64},
                                                                          {4099, 72},
                                                                          {1031, 2048},
                                                                          {5, 20'000}}));
  CAPTURE(name_of(type), rows, channels);
  // Small whole numbers, whose sums are exact in any order.
  Random random(1);
  std::vector<float> values(rows * channels);
  std::vector<float> expected(2 * channels);
  for (std::size_t i = 0; i < values.size(); ++i) {
    values[i] = static_cast<float>(1 + random.below(5));
    expected[i % channels * 2] += values[i];
    expected[i % channels * 2 + 1] += values[i] * values[i];
  }
  CHECK((reduce(plan_reduction(type, rows, channels, 132), values, 2) == expected));
}

TEST_CASE("a reduction gives equal bits whichever block comes last") {
  Random random(1);
  std::vector<float> values(std::size_t{20'000} * 128);
  for (float& value : values) value = static_cast<float>(random.uniform(-1, 1));
  const ReductionGrid grid = plan_reduction(DType::kBFloat16, 20'000, 128, 132);
  CHECK(grid.blocks() == 132);
  const std::vector<float> first = reduce(grid, values, 1);
  CHECK((reduce(grid, values, 2) == first));
  // The order of these sums does matter.
  CHECK((reduce(plan_reduction(DType::kBFloat16, 20'000, 128, 108), values, 1) != first));
}

}  // namespace
}  // namespace paceline::cuda
