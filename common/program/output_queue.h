#pragma once

#include <condition_variable>
#include <cstddef>
#include <deque>
#include <mutex>
#include <string>
#include <string_view>
#include <thread>

#include "common/base/clock.h"

namespace paceline {

// Writes on a thread of its own, so that a stalled terminal or pipe cannot hold up heartbeats or
// signals. Any thread may call.
class OutputQueue {
 public:
  OutputQueue() : thread_([this] { run(); }) {}
  OutputQueue(const OutputQueue&) = delete;
  OutputQueue& operator=(const OutputQueue&) = delete;
  // Waits until all is written.
  ~OutputQueue();

  void write(int fd, std::string text);

  // Bytes that are not yet written.
  std::size_t backlog() const;

  // Waits until all is written, or for `timeout`.
  void flush(Seconds timeout);

 private:
  struct Piece {
    int fd = -1;
    std::string text;
  };

  void run();

  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::deque<Piece> pieces_;
  std::size_t backlog_ = 0;
  bool closing_ = false;
  std::thread thread_;
};

// Writes all of `text`, giving up quietly if nobody reads.
void write_fully(int fd, std::string_view text);

}  // namespace paceline
