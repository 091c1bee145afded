#pragma once

// Waits that let other Python threads run, and signal handlers too. All start with the GIL held,
// and throw what a handler raises, such as KeyboardInterrupt.

#include <functional>
#include <future>
#include <limits>
#include <memory>
#include <type_traits>
#include <utility>

#include "common/base/clock.h"

namespace paceline::python {

inline constexpr Seconds kForEver{std::numeric_limits<double>::infinity()};

// For work that is short, or that cannot be given up. It runs no signal handlers.
void without_gil(const std::function<void()>& work);

// For a part of such work that needs Python again, on the same thread.
void with_gil(const std::function<void()>& work);

// Whether `ready` came to hold within `limit`. It is asked without the GIL, and may block for the
// time that it is given.
bool await(const std::function<bool(Seconds)>& ready, Seconds limit = kForEver);

// A detached thread that takes no signals, nor do the threads that it starts. They all go to
// Python's threads, whose sleeps they must end.
void start_thread(std::function<void()> body);

// Runs `work` on such a thread. It goes on if the wait for it is given up, so it must own all that
// it uses, and nothing of Python's.
template <typename Work>
auto start(Work work) {
  auto task = std::make_shared<std::packaged_task<std::invoke_result_t<Work>()>>(std::move(work));
  auto result = task->get_future();
  start_thread([task] { (*task)(); });
  return result;
}

template <typename Result>
bool await(const std::future<Result>& result, Seconds limit = kForEver) {
  return await(
      [&](Seconds timeout) { return result.wait_for(timeout) == std::future_status::ready; },
      limit);
}

}  // namespace paceline::python
