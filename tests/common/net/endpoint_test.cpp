#include "common/net/endpoint.h"

#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <string>

#include "common/base/file_descriptor.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

// Empty if a socket may not have `given` here.
std::string congestion_control_in_place_of(const std::string& given) {
  const FileDescriptor socket(::socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (::setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, given.data(), given.size()) != 0) {
    return "";
  }
  replace_bbr(socket.get());
  std::array<char, 16> name{};
  socklen_t size = name.size() - 1;
  REQUIRE(::getsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), &size) == 0);
  return name.data();
}

TEST_CASE("BBR is replaced and another congestion control is kept") {
  const std::string replaced = congestion_control_in_place_of("bbr");
  if (replaced.empty()) SKIP_TEST("this system does not offer BBR");
  CHECK((replaced == "cubic" || replaced == "reno"));
  CHECK(congestion_control_in_place_of("reno") == "reno");
}

}  // namespace
}  // namespace paceline
