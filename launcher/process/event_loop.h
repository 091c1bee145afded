#pragma once

// Signals, pipes and a steady tick on one thread, through Boost.Asio.

#include <functional>
#include <map>
#include <memory>
#include <string_view>
#include <vector>

#include "common/base/clock.h"
#include "common/base/file_descriptor.h"

namespace paceline {

class EventLoop {
 public:
  // From here on these signals wait for `run`. Under nohup, SIGHUP stays ignored.
  explicit EventLoop(const std::vector<int>& signals);
  EventLoop(const EventLoop&) = delete;
  EventLoop& operator=(const EventLoop&) = delete;
  ~EventLoop();

  // Calls `turn` after every event and at least ten times a second, until it returns false.
  // It may be run again, and no signal is lost in between.
  void run(const std::function<void(int signal)>& on_signal, const std::function<bool()>& turn);

  // How long the loop has run, without time for which the process was suspended.
  Seconds now() const;

 private:
  friend class PipeReader;
  friend class PipeWriter;
  struct State;
  std::unique_ptr<State> state_;
};

// Actions that are due some time from now, by the loop's clock.
class Timers {
 public:
  explicit Timers(const EventLoop& loop) : loop_(&loop) {}

  void after(Seconds delay, std::function<void()> action) {
    actions_.emplace(loop_->now() + delay, std::move(action));
  }

  // Runs those that are due, which may set more.
  void run_due() {
    while (!actions_.empty() && actions_.begin()->first <= loop_->now())
      actions_.extract(actions_.begin()).mapped()();
  }

 private:
  const EventLoop* loop_;
  std::multimap<Seconds, std::function<void()>> actions_;
};

// The loop outlives its readers and writers.
class PipeReader {
 public:
  using Handler = std::function<void(std::string_view bytes)>;

  PipeReader(EventLoop& loop, FileDescriptor pipe, Handler handler);
  PipeReader(const PipeReader&) = delete;
  PipeReader& operator=(const PipeReader&) = delete;
  ~PipeReader();

  // While it is paused, the writer soon has to wait.
  void set_paused(bool paused);

  // Takes what is left, without waiting for a stray process that holds the pipe open.
  void drain();

  bool ended() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

// Never blocks. Once the reader has gone, it drops everything.
class PipeWriter {
 public:
  PipeWriter(EventLoop& loop, FileDescriptor pipe);
  PipeWriter(const PipeWriter&) = delete;
  PipeWriter& operator=(const PipeWriter&) = delete;
  ~PipeWriter();

  void write(std::string_view bytes);

  std::size_t unwritten() const;
  int fd() const;

 private:
  struct State;
  std::shared_ptr<State> state_;
};

}  // namespace paceline
