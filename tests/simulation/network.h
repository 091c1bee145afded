#pragma once

#include <deque>
#include <functional>
#include <map>
#include <string>
#include <utility>
#include <vector>

#include "common/base/error.h"
#include "common/base/random.h"
#include "common/protocol/packet.h"

namespace paceline::test {

// Call it only on arrival, the latest that a zero-copy socket might read the values, so that a
// buffer which is reused too early shows.
template <typename Header>
Packet<Header> off_the_wire(const Packet<Header>& sent) {
  Packet<Header> received;
  invariant(received.header.ParseFromString(sent.header.SerializeAsString()), "a header parses");
  for (const Payload& payload : sent.payloads) {
    received.payloads.push_back(copy_payload(payload.values));
  }
  return received;
}

// Links that keep their own order, as TCP does, and nothing more. Each has a speed drawn once, so
// that some lag far behind others.
class Network {
 public:
  explicit Network(std::uint64_t seed) : random_(seed) {}

  void send(const std::string& from, const std::string& to, std::function<void()> arrive) {
    const auto [entry, fresh] = links_.try_emplace({from, to});
    if (fresh) entry->second.odds = 1 + random_.below(random_.below(4) == 0 ? 12 : 2);
    entry->second.queue.push_back(std::move(arrive));
  }

  // As a send window has it: at most two messages on the way.
  bool has_room(const std::string& from, const std::string& to) const {
    const auto link = links_.find({from, to});
    return link == links_.end() || link->second.queue.size() < 2;
  }

  // Gives every link a chance to deliver one message, or a few of a long queue, in a random order.
  void advance() {
    std::vector<Link*> arrivals;
    for (auto& [ends, link] : links_) {
      if (link.queue.empty() || random_.below(link.odds) != 0) continue;
      arrivals.push_back(&link);
      std::swap(arrivals.back(), arrivals[random_.below(arrivals.size())]);
    }
    for (Link* link : arrivals) {
      for (std::size_t count = 1 + link->queue.size() / 8; count > 0; --count) {
        const std::function<void()> arrive = std::move(link->queue.front());
        link->queue.pop_front();
        arrive();
      }
    }
  }

  Random& random() { return random_; }

 private:
  struct Link {
    std::uint64_t odds = 1;
    std::deque<std::function<void()>> queue;
  };

  Random random_;
  std::map<std::pair<std::string, std::string>, Link> links_;
};

}  // namespace paceline::test
