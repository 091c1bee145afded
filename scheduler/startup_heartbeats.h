#pragma once

#include <thread>
#include <variant>
#include <vector>

#include "common/net/channel.h"

namespace paceline {

// Messages and changes of links, in order.
using Backlog = std::vector<std::variant<Delivery, LinkEvent>>;

// Keeps members waiting while the scheduler reads a checkpoint, however long that takes. The thread
// answers them, and puts all but their heartbeats into `backlog`. It has that and the channel to
// itself until it is destroyed. `timeout` is the job's.
std::jthread send_startup_heartbeats(Channel& channel, Seconds timeout, Backlog& backlog);

}  // namespace paceline
