#include "common/link/congestion_control.h"

#include <fcntl.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/socket.h>

#include <array>
#include <limits>
#include <string_view>

#include "common/base/file_descriptor.h"
#include "common/net/tcp_state.h"

namespace paceline {
namespace {

// TCP_RTO_MIN_US of Linux 6.15, which older headers lack.
constexpr int kLeastTimeoutOption = 45;
// The loss of a burst's last packets, or of a repeated one, may only be found by a timeout. The
// usual 200 ms are longer than many a step.
constexpr int kLossyTimeoutUs = 20'000;
constexpr Seconds kLongPath{0.001};

// Zero if the kernel does not tell.
template <typename Value>
Value socket_option(int socket, int level, int name) {
  Value value{};
  socklen_t size = sizeof(value);
  ::getsockopt(socket, level, name, &value, &size);
  return value;
}

std::uint64_t cookie_of(int socket) {
  return socket_option<std::uint64_t>(socket, SOL_SOCKET, SO_COOKIE);
}

bool choose_algorithm(const FileDescriptor& socket, std::string_view name) {
  return ::setsockopt(socket.get(), IPPROTO_TCP, TCP_CONGESTION, name.data(), name.size()) == 0;
}

// Any limit turns pacing on.
void pace(const FileDescriptor& socket) {
  const std::uint64_t most = std::numeric_limits<std::int64_t>::max();
  ::setsockopt(socket.get(), SOL_SOCKET, SO_MAX_PACING_RATE, &most, sizeof(most));
}

}  // namespace

CongestionControl::CongestionControl(int socket)
    : socket_(socket),
      cookie_(cookie_of(socket)),
      usual_(socket_option<std::array<char, 32>>(socket, IPPROTO_TCP, TCP_CONGESTION).data()),
      usual_timeout_us_(socket_option<int>(socket, IPPROTO_TCP, kLeastTimeoutOption)) {
  suit(false);
}

void CongestionControl::sending(std::uint64_t bytes) {
  unsampled_bytes_ += bytes;
  if (unsampled_bytes_ < LossHistory::kSampleBytes) return;
  unsampled_bytes_ %= LossHistory::kSampleBytes;
  const bool was_lossy = lossy();
  history_.note(read_tcp_state(socket_).packets_lost);
  if (lossy() != was_lossy) suit(lossy());
}

void CongestionControl::suit(bool lossy) const {
  const FileDescriptor socket(::fcntl(socket_, F_DUPFD_CLOEXEC, 0));
  if (cookie_of(socket.get()) != cookie_) return;
  const int timeout = lossy ? kLossyTimeoutUs : usual_timeout_us_;
  ::setsockopt(socket.get(), IPPROTO_TCP, kLeastTimeoutOption, &timeout, sizeof(timeout));
  // A paced worker beside a server that is not would get less of their link.
  if (read_tcp_state(socket.get()).least_round_trip >= kLongPath) pace(socket);
  if (!usual_.starts_with("bbr")) {
    choose_algorithm(socket, lossy ? "bbr" : usual_);
  } else if (lossy) {
    choose_algorithm(socket, usual_);
  } else if (!choose_algorithm(socket, "cubic")) {
    choose_algorithm(socket, "reno");  // which needs no privileges
  }
}

}  // namespace paceline
