#pragma once

#include <cstdint>
#include <string>

#include "common/link/loss_history.h"

namespace paceline {

// Chooses TCP's congestion control for one connection whose sender keeps queues short by itself.
//
// On a clean path that is anything but BBR, which all but stops a full link for 200 ms in every
// 10 s to measure its delay. On a lossy one it is BBR, since CUBIC and Reno take each lost packet
// for congestion. What the kernel lacks or forbids stays as it is.
class CongestionControl {
 public:
  // The socket may close at any time, and its number may then be another's.
  explicit CongestionControl(int socket);

  // For a listener of such connections. One that has begun under BBR stays paced by timers, which
  // can take a fifth of a fast link's processor time.
  static void prepare_listener(int socket) { const CongestionControl inherited(socket); }

  void sending(std::uint64_t bytes);
  bool lossy() const { return history_.lossy(); }

  // Sets the socket up for such a path. `sending` calls it whenever `lossy` changes.
  void suit(bool lossy) const;

 private:
  int socket_;
  std::uint64_t cookie_;  // which no other socket ever has
  std::string usual_;
  int usual_timeout_us_;
  std::uint64_t unsampled_bytes_ = 0;
  LossHistory history_;
};

}  // namespace paceline
