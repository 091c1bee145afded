#include "launcher/supervise/traceback.h"

#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("a traceback is held only for a while and up to a size") {
  Traceback traceback;
  const Time start;
  CHECK_FALSE(traceback.add("epoch 1", start));
  CHECK(traceback.add("[rank1]: Traceback (most recent call last):", start));
  CHECK(traceback.add("[rank1]: KeyError: 3", start));
  CHECK_FALSE(traceback.is_stale(start + Seconds(1)));
  CHECK(traceback.is_stale(start + Seconds(10)));
  CHECK(traceback.release().size() == 2);
  CHECK(traceback.text() == "Traceback (most recent call last):\nKeyError: 3");
  CHECK_FALSE(traceback.add("epoch 2", start));
  CHECK(traceback.text().empty());

  traceback.add("Traceback (most recent call last):", start);
  CHECK_FALSE(traceback.is_full());
  traceback.add(std::string(1 << 20, 'x'), start);
  CHECK(traceback.is_full());
}

}  // namespace
}  // namespace paceline
