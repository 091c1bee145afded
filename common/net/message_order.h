#pragma once

#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <string>
#include <utility>

#include "common/protocol/packet.h"

namespace paceline {

// One end of a stream whose messages take several paths, each of which loses none. It numbers what
// is sent, and puts what arrives back in order. Touches no socket and no clock.
class MessageOrder {
 public:
  using Message = Packet<std::string>;

  // Appends the next message's number to its header.
  void number(std::string& header) {
    header.append(reinterpret_cast<const char*>(&sent_), sizeof(sent_));
    ++sent_;
  }

  // Returns false for a message that has no number, or one that has come before.
  bool receive(Message message) {
    std::uint64_t number = 0;
    if (message.header.size() < sizeof(number)) return false;
    const std::size_t end = message.header.size() - sizeof(number);
    std::memcpy(&number, &message.header[end], sizeof(number));
    message.header.resize(end);
    return number >= taken_ && early_.try_emplace(number, std::move(message)).second;
  }

  std::optional<Message> next() {
    if (early_.empty() || early_.begin()->first != taken_) return std::nullopt;
    ++taken_;
    return std::move(early_.extract(early_.begin()).mapped());
  }

 private:
  std::uint64_t sent_ = 0;
  std::uint64_t taken_ = 0;
  // The exchange bounds these: a chunk has at most one request or reply under way.
  std::map<std::uint64_t, Message> early_;
};

}  // namespace paceline
