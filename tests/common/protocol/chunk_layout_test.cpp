#include "common/protocol/chunk_layout.h"

#include <algorithm>

#include "common/base/random.h"
#include "tests/support/catch.h"
#include "worker/nn/networks.h"

namespace paceline {
namespace {

double busiest_over_mean(const std::vector<std::uint64_t>& sizes, int servers) {
  ChunkLayout layout(servers);
  for (const std::uint64_t size : sizes) layout.add_key(size);
  double most = 0;
  double total = 0;
  for (int server = 0; server < servers; ++server) {
    most = std::max(most, static_cast<double>(layout.load(server)));
    total += static_cast<double>(layout.load(server));
  }
  return most / (total / servers);
}

// Whether the servers' chunks tile the key exactly.
bool tiles(const ChunkLayout& layout, std::uint32_t key) {
  std::vector<Extent> extents;
  for (int server = 0; server < layout.servers(); ++server) {
    std::uint64_t held = 0;
    for (const std::uint32_t chunk : layout.chunks_on(key, server)) {
      held += extents.emplace_back(layout.extent(key, chunk)).count;
    }
    if (held != layout.elements_on(key, server)) return false;
  }
  std::ranges::sort(extents, {}, &Extent::offset);
  std::uint64_t next = 0;
  for (const Extent& extent : extents) {
    if (extent.offset != next || extent.count == 0 || extent.count * 4 > 65536) return false;
    next += extent.count;
  }
  return next == layout.elements(key);
}

TEST_CASE("the busiest server holds at most 5 percent more than the mean") {
  std::vector<std::vector<std::uint64_t>> models{std::vector<std::uint64_t>(13, 999'999),
                                                 std::vector<std::uint64_t>(200, 16'383)};
  for (const char* name : {"alexnet", "vgg16", "resnet50"}) {
    const Graph graph = build_network({name, 0, {3, 224, 224}, 1000});
    auto& sizes = models.emplace_back();
    for (const Parameter& parameter : graph.parameters()) sizes.push_back(parameter.count);
  }
  for (const auto& sizes : models) {
    for (int servers = 2; servers <= 8; ++servers) CHECK(busiest_over_mean(sizes, servers) <= 1.05);
  }
}

TEST_CASE("keys beyond 32 bits are cut without a gap or an overlap") {
  ChunkLayout layout(3);
  for (const std::uint64_t size :
       {(1ULL << 29) + 1, (1ULL << 31) - 1, 1ULL << 31, (1ULL << 31) + 1, (1ULL << 32) + 1}) {
    CHECK(tiles(layout, layout.add_key(size)));
  }
  CHECK(layout.extent(4, layout.chunks(4) - 1) == Extent{1ULL << 32, 1});
  CHECK_THROWS_WITH(layout.add_key(kMaxKeyElements + 1), Says("at most 68719476736 elements"));
}

TEST_CASE("a layout only grows and its fingerprint follows every key") {
  Random random(GENERATE(range(0, 20)));
  ChunkLayout layout(1 + static_cast<int>(random.below(7)));
  layout.add_key(5 * kChunkElements + 1);
  const std::vector first(layout.chunks_on(0, 0).begin(), layout.chunks_on(0, 0).end());
  for (int i = 0; i < 30; ++i) {
    const std::uint64_t before = layout.fingerprint();
    CHECK(tiles(layout, layout.add_key(random.below(4) * kChunkElements + random.below(3))));
    CHECK(layout.fingerprint() != before);
  }
  CHECK(std::ranges::equal(first, layout.chunks_on(0, 0)));
}

}  // namespace
}  // namespace paceline
