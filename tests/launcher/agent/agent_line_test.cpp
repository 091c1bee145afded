#include "launcher/agent/agent_line.h"

#include "tests/launcher/random_text.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

TEST_CASE("an agent's messages survive noise and any cutting of the stream") {
  Random random(GENERATE(range(0, 50)));
  std::string stream;
  std::vector<std::string> sent;
  for (int count = 0; count < 8; ++count) {
    stream += random_text(random, "ab@ \n\r") +
              to_agent_line(sent.emplace_back(random_text(random, {"a\n\0\xff@", 5})));
    if (random.below(2) == 0) stream.insert(stream.size() - 1, "\r");
  }
  AgentLineReader reader;
  std::vector<std::string> got;
  for (std::size_t at = 0, size = 0; at < stream.size(); at += size) {
    size = random.below(30);
    for (const auto& line : reader.add(std::string_view(stream).substr(at, size))) {
      if (line.message) got.push_back(line.bytes);
    }
  }
  CHECK(got == sent);
}

}  // namespace
}  // namespace paceline
