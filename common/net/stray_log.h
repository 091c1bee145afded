#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <string_view>

#include "common/base/error.h"
#include "common/program/console.h"

namespace paceline {

// Words for what others cause, so few that a stranger or a bad link cannot fill a log: the first
// ten, and then one whenever the count has doubled.
class StrayLog {
 public:
  // The line to print, or "".
  std::string note(std::string_view what) {
    constexpr std::uint64_t kAlwaysShown = 10;
    constexpr std::size_t kLongest = 400;
    std::string line(what.substr(0, kLongest));
    for (char& letter : line) {
      if (static_cast<unsigned char>(letter) < ' ') letter = ' ';
    }
    if (++count_ <= kAlwaysShown) return line;
    return std::has_single_bit(count_) ? fmt::format("{} ({} such events so far)", line, count_)
                                       : "";
  }

  void warn(std::string_view what) {
    if (const std::string line = note(what); !line.empty()) paceline::warn(line);
  }

 private:
  std::uint64_t count_ = 0;
};

inline std::string describe_stranger(const std::string& address) {
  return fmt::format("turned away a connection{} whose handshake failed or was cut short",
                     address.empty() ? "" : " from " + address);
}

inline std::string describe_damage(const std::string& address) {
  return fmt::format(
      "a message{} was changed on its way, so it was not used, and will be sent again on a new "
      "connection. If this goes on, suspect the network, or somebody on it.",
      address.empty() ? "" : " from " + address);
}

// `peer` is such as "worker 3 (gpu-07)".
inline std::string describe_reconnection(const std::string& peer) {
  return fmt::format("the connection to {} broke, and was made again. Nothing was lost.", peer);
}

}  // namespace paceline
