#include "common/link/congestion_control.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <string>

#include "common/base/file_descriptor.h"
#include "common/base/random.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

// None if a socket may not have `algorithm` here.
FileDescriptor socket_with(const std::string& algorithm) {
  FileDescriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  const int result =
      ::setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, algorithm.data(), algorithm.size());
  return result == 0 ? std::move(socket) : FileDescriptor();
}

std::string algorithm_of(const FileDescriptor& socket) {
  std::array<char, 16> name{};
  socklen_t size = name.size() - 1;
  REQUIRE(::getsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), &size) == 0);
  return name.data();
}

TEST_CASE("a connection has BBR only while its path is lossy") {
  if (!socket_with("bbr")) SKIP_TEST("this system does not offer BBR");
  const std::string usual = GENERATE("bbr", "reno");
  const FileDescriptor socket = socket_with(usual);
  const CongestionControl control(socket.get());
  const std::string when_clean = algorithm_of(socket);
  CHECK((when_clean == "reno" || (usual == "bbr" && when_clean == "cubic")));
  control.suit(true);
  CHECK(algorithm_of(socket) == "bbr");
  control.suit(false);
  CHECK(algorithm_of(socket) == when_clean);
}

TEST_CASE("a socket that has taken a closed connection's number is left alone") {
  if (!socket_with("bbr")) SKIP_TEST("this system does not offer BBR");
  const FileDescriptor socket = socket_with("reno");
  const CongestionControl control(socket.get());
  REQUIRE(::dup2(socket_with("reno").get(), socket.get()) == socket.get());
  control.suit(true);
  CHECK(algorithm_of(socket) == "reno");
}

TEST_CASE("a path is lossy while it keeps losing packets") {
  Random random(GENERATE(range(0, 20)));
  LossHistory history;
  std::uint32_t lost = 0;
  // One burst of 64 KiB in a hundred.
  const double chance = 0.01 * LossHistory::kSampleBytes / (64 << 10);
  int lossy_samples = 0;
  for (int sample = 0; sample < 2000; ++sample) {
    if (random.uniform(0, 1) < chance) lost += 45;
    history.note(lost);
    lossy_samples += history.lossy() ? 1 : 0;
  }
  CHECK(lossy_samples > 1700);
  for (int sample = 0; sample < 64; ++sample) history.note(lost);
  CHECK_FALSE(history.lossy());
}

TEST_CASE("neither one overflow nor packets that were repeated in vain make a path lossy") {
  LossHistory history;
  for (std::uint32_t sample = 0; sample < 200; ++sample) {
    history.note(5000 + sample % 2);
    REQUIRE_FALSE(history.lossy());
  }
}

}  // namespace
}  // namespace paceline
