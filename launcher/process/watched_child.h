#pragma once

#include <functional>
#include <optional>
#include <string_view>
#include <utility>

#include "launcher/process/child.h"
#include "launcher/process/event_loop.h"

namespace paceline {

// A Child whose output goes to a handler as it comes.
class WatchedChild {
 public:
  using Handler = std::function<void(bool errors, std::string_view bytes)>;

  WatchedChild(EventLoop& loop, const Command& command, const Handler& handler)
      : child_(command),
        output_(loop, std::move(child_.output),
                [handler](std::string_view bytes) { handler(false, bytes); }),
        errors_(loop, std::move(child_.errors),
                [handler](std::string_view bytes) { handler(true, bytes); }) {}

  FileDescriptor take_input() { return std::move(child_.input); }

  void signal(int number) const { child_.signal(number); }
  pid_t pid() const { return child_.pid(); }
  bool stopped() const { return child_.stopped(); }
  bool running() const { return child_.running(); }

  void set_paused(bool paused) {
    output_.set_paused(paused);
    errors_.set_paused(paused);
  }

  // As Child::reap. The handler has had all of the output by then.
  std::optional<Exit> reap() {
    const std::optional<Exit> exit = child_.reap();
    if (exit) {
      output_.drain();
      errors_.drain();
    }
    return exit;
  }

 private:
  Child child_;
  PipeReader output_;
  PipeReader errors_;
};

}  // namespace paceline
