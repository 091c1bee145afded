#include <atomic>
#include <functional>
#include <future>
#include <thread>

#include "tests/support/catch.h"
#include "tests/worker/kvstore/pulled.h"
#include "worker/kvstore/kvstore.h"

namespace paceline {
namespace {

constexpr int kThreads = 4;

// Returns on how many threads `holds` was true.
int count_threads_where(const std::function<bool(int thread)>& holds) {
  std::vector<std::future<bool>> threads;
  threads.reserve(kThreads);
  for (int thread = 0; thread < kThreads; ++thread)
    threads.push_back(std::async(std::launch::async, holds, thread));
  int count = 0;
  for (std::future<bool>& thread : threads) count += thread.get() ? 1 : 0;
  return count;
}

TEST_CASE("threads that make and push keys of their own at once each get their own values") {
  KVStore store({.type = GENERATE("local", "device")});
  store.set_optimizer({.learning_rate = -1});
  CHECK(count_threads_where([&](int thread) {
          for (int key = thread; key < 400; key += kThreads) {
            const std::vector<float> values(100 + key, static_cast<float>(key));
            store.init(key, values);
            store.push(key, values);
            store.barrier();
            store.wait_all();
            if (pulled(store, key, values.size()) != std::vector(values.size(), 2 * values[0]))
              return false;
          }
          return true;
        }) == kThreads);
}

TEST_CASE("a key that another thread is making is refused until it has its first values") {
  KVStore store({.type = "local"});
  const std::vector<float> ones(1000, 1);
  CHECK(count_threads_where([&](int thread) {
          for (int key = 0; key < 200;) {
            try {
              if (thread == 0) store.init(key, ones);
              if (pulled(store, key, ones.size()) != ones) return false;
              ++key;
            } catch (const Error&) {
              std::this_thread::yield();
            }
          }
          return true;
        }) == kThreads);
}

TEST_CASE("closing a store finishes other threads' pushes or refuses them") {
  const std::vector<float> ones(1000, 1);
  KVStore store({.type = "local"});
  store.init("w", ones);
  std::atomic<int> pushes = 0;
  CHECK(count_threads_where([&](int thread) {
          Ticket last;
          try {
            for (;;) {
              last = store.push("w", ones);
              if (++pushes > 200 && thread < 2) store.close();
            }
          } catch (const Error& error) {
            return last.done(Seconds(60)) && error.what() == std::string("the store is closed");
          }
        }) == kThreads);
}

}  // namespace
}  // namespace paceline
