#include "common/net/tcp_state.h"

#include <linux/sockios.h>
#include <linux/tcp.h>
#include <netinet/in.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <chrono>

namespace paceline {

TcpState read_tcp_state(int socket) {
  using std::chrono::microseconds;
  tcp_info info{};
  socklen_t size = sizeof(info);
  if (::getsockopt(socket, IPPROTO_TCP, TCP_INFO, &info, &size) != 0) return {};
  return {
      .open = true,
      .round_trip = microseconds(info.tcpi_rtt),
      .least_round_trip = microseconds(info.tcpi_min_rtt),
      .flowing = microseconds(info.tcpi_busy_time - info.tcpi_rwnd_limited),
      .bytes_acknowledged = info.tcpi_bytes_acked,
      .bytes_received = info.tcpi_bytes_received,
      .packets_lost = info.tcpi_total_retrans - info.tcpi_dsack_dups,
      // Probes take the place of retransmissions when nothing can be sent, or nothing is to send.
      .stuck = info.tcpi_retransmits >= 2 || info.tcpi_probes >= 2,
  };
}

std::optional<std::uint64_t> count_unacknowledged_bytes(int socket) {
  int held = 0;
  if (::ioctl(socket, SIOCOUTQ, &held) != 0) return std::nullopt;
  return held;
}

}  // namespace paceline
