#include "launcher/hosts/name_lookup.h"

#include <atomic>
#include <future>
#include <memory>
#include <thread>

#include "common/base/error.h"
#include "common/net/endpoint.h"

namespace paceline {

std::vector<std::string> look_up_names(const std::vector<std::string>& names, Seconds timeout) {
  constexpr std::size_t kMostThreads = 64;
  // A look-up cannot be cancelled, so its thread shares this and may outlive the call.
  struct Queue {
    std::vector<std::packaged_task<Endpoint()>> tasks;
    std::atomic<std::size_t> begun = 0;
  };
  const auto queue = std::make_shared<Queue>();
  std::vector<std::future<Endpoint>> answers;
  for (const std::string& name : names)
    answers.push_back(queue->tasks.emplace_back([name] { return resolve({name}); }).get_future());
  for (std::size_t count = std::min(names.size(), kMostThreads); count > 0; --count) {
    std::thread([queue] {
      for (std::size_t next = 0; (next = queue->begun++) < queue->tasks.size();)
        queue->tasks[next]();
    }).detach();
  }
  const Time end = Clock::now() + timeout;
  std::vector<std::string> addresses;
  for (std::future<Endpoint>& answer : answers) {
    try {
      const bool ready = answer.wait_until(end) == std::future_status::ready;
      addresses.push_back(ready ? answer.get().host : "");
    } catch (const Error&) {
      addresses.emplace_back();
    }
  }
  queue->begun = names.size();
  return addresses;
}

}  // namespace paceline
