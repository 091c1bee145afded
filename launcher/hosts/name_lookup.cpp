#include "launcher/hosts/name_lookup.h"

#include <algorithm>
#include <condition_variable>
#include <memory>
#include <mutex>
#include <thread>

#include "common/base/error.h"
#include "common/net/endpoint.h"

namespace paceline {
namespace {

// A look-up cannot be cancelled, so its thread shares this and may outlive the call.
struct Lookups {
  std::vector<std::string> names;
  std::vector<std::string> addresses;
  std::size_t begun = 0;
  std::size_t done = 0;
  std::mutex mutex;
  std::condition_variable changed;

  void work() {
    for (std::unique_lock lock(mutex); begun < names.size(); changed.notify_one()) {
      const std::size_t index = begun++;
      lock.unlock();
      std::string address;
      try {
        address = resolve({names[index], 0}).host;
      } catch (const Error&) {
        address.clear();
      }
      lock.lock();
      addresses[index] = address;
      ++done;
    }
  }
};

}  // namespace

std::vector<std::string> look_up_names(const std::vector<std::string>& names, Seconds timeout) {
  constexpr std::size_t kMostThreads = 64;
  const auto lookups = std::make_shared<Lookups>();
  lookups->names = names;
  lookups->addresses.resize(names.size());
  for (std::size_t count = std::min(names.size(), kMostThreads); count > 0; --count) {
    std::thread([lookups] { lookups->work(); }).detach();
  }
  std::unique_lock lock(lookups->mutex);
  lookups->changed.wait_for(lock, timeout, [&] { return lookups->done == names.size(); });
  lookups->begun = names.size();
  return lookups->addresses;
}

}  // namespace paceline
