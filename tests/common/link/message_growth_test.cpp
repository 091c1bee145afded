#include "common/link/message_growth.h"

#include <algorithm>

#include "common/base/random.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

// Sends full messages, and returns the mean size of the second half of them, in elements.
template <typename KeepsUp>
std::uint64_t settled_size(MessageGrowth& growth, KeepsUp keeps_up) {
  constexpr int kMessages = 1000;
  std::uint64_t sum = 0;
  for (int message = 0; message < 2 * kMessages; ++message) {
    growth.note(growth.elements() * sizeof(float), keeps_up(growth.elements()));
    REQUIRE(std::clamp(growth.elements(), kMessageElements, LinkRate::kLargestMessageElements) ==
            growth.elements());
    if (message >= kMessages) sum += growth.elements();
  }
  return sum / kMessages;
}

TEST_CASE("messages grow only on a link that keeps up more often than not") {
  Random random(GENERATE(1, 2, 3));
  MessageGrowth growth;
  const auto size_at = [&](unsigned percent) {
    return settled_size(growth, [&](std::uint64_t) { return random.below(100) < percent; });
  };
  CHECK(size_at(35) < kMessageElements * 3 / 2);
  CHECK(size_at(65) > LinkRate::kLargestMessageElements * 2 / 3);
  CHECK(size_at(0) == kMessageElements);
}

TEST_CASE("messages settle at the size that a link takes in one burst") {
  const std::uint64_t burst = GENERATE(2, 4, 9) * kMessageElements;
  MessageGrowth growth;
  const auto size = settled_size(growth, [&](std::uint64_t elements) { return elements <= burst; });
  CHECK(size > burst * 9 / 10);
  CHECK(size < burst * 11 / 10);
}

TEST_CASE("a trickle of small messages does not make later ones large") {
  MessageGrowth growth;
  for (int message = 0; message < 1000; ++message) growth.note(4096, true);
  CHECK(growth.elements() == kMessageElements);
}

}  // namespace
}  // namespace paceline
