#pragma once

#include <sys/types.h>

#include <cstdint>
#include <deque>
#include <memory>
#include <string>
#include <unordered_map>
#include <vector>

#include "python/native/arguments.h"
#include "python/native/waiting.h"
#include "worker/kvstore/kvstore.h"

namespace paceline::python {

class Session;

// A ticket as Python holds it, which keeps its store.
struct SessionTicket {
  std::shared_ptr<Session> session;
  Ticket ticket;

  bool wait() const;  // returns Ticket::overflowed
};

// A store as Python uses it: it keeps the tensors of unfinished calls alive, and none of its waits
// holds the GIL or delays a signal. Calls come with the GIL, which guards its members.
class Session : public std::enable_shared_from_this<Session> {
 public:
  // The session of a job is never destroyed, because only the exit tells whether it went well.
  static std::shared_ptr<Session> open(StoreConfig config);

  explicit Session(std::shared_ptr<KVStore> store);
  Session(const Session&) = delete;
  Session& operator=(const Session&) = delete;
  ~Session();

  // For what never changes or blocks. A forked child may read those too.
  const KVStore& info() const { return *store_; }

  // Whether this process was forked from the one that opened the store.
  bool in_child() const;

  // For calls that do not block. Throws in a forked child, as do all that follow.
  KVStore& store() const;

  // Runs `call(store)`, which may block, and which owns what it uses. It goes on if a signal ends
  // the wait. Given a `name`, it is one that the script could not take up again, and the job fails.
  template <typename Call>
  auto run(Call call, const char* name = nullptr) {
    store();
    const auto caller = std::make_shared<const pthread_t>(::pthread_self());
    auto result = start([shared = store_, call = std::move(call), waiter = std::weak_ptr(caller)] {
      Activity::act_for(waiter);
      return call(*shared);
    });
    try {
      await(result);
    } catch (const py::error_already_set& error) {
      if (name != nullptr) abort("interrupted by " + type_name(error.value()) + " in " + name);
      throw;
    }
    return result.get();
  }

  void init(const py::iterable& keys);
  void broadcast(const py::iterable& keys, const py::iterable& pulls, int priority);
  SessionTicket exchange(const py::iterable& pushes) { return push(pushes, false); }
  SessionTicket commit(const WholeStep& step, const CommitOptions& options);
  void set_optimizer(py::handle optimizer);
  void push_copies(const py::iterable& pushes);
  SessionTicket pull(const py::iterable& pulls, int priority);
  SessionTicket inspect(py::handle name, const std::string& array, py::handle out);
  SessionTicket overwrite(py::handle name, const std::string& array, py::handle value,
                          const std::string& rule);
  SessionTicket all_reduce(const py::str& name, py::handle values, const std::string& op,
                           bool partial);
  SessionTicket broadcast_bytes(const py::str& name, py::handle buffer, int root);
  // On the caller's thread, which gives the tensors. Signal handlers run between those.
  void save_model(const py::iterable& tensors, const py::dict& tables);

  bool begin_step(std::uint64_t step);
  void set_max_staleness(std::uint64_t updates);
  // Signal handlers run between pieces of these two.
  void write_state(const std::string& name, py::handle bytes);
  void read_state(const std::string& name, std::uint64_t offset, py::handle bytes);

  // Whether the ticket was done within `limit`.
  bool wait(const Ticket& ticket, Seconds limit = kForEver);
  void wait_all();
  void close();
  void abort(const std::string& cause);

 private:
  struct Held {
    Ticket ticket;
    std::unique_ptr<Arguments> arguments;
  };

  void declare(std::vector<KeyInit> keys, std::unique_ptr<Arguments> arguments);
  template <typename Bucket, typename Submit>
  SessionTicket submit(Bucket bucket, std::unique_ptr<Arguments> arguments, Submit call);
  SessionTicket hold(Ticket ticket, std::unique_ptr<Arguments> arguments);
  SessionTicket push(const py::iterable& pushes, bool copies);
  void await_room(const std::string& key);
  void release_finished();
  std::unique_ptr<Arguments> new_arguments() const;

  std::shared_ptr<KVStore> store_;
  pid_t process_;
  bool bounds_staleness_ = false;
  bool skips_overflow_ = false;  // an optimizer of the store or of a key has
  std::vector<WholeStep> open_steps_;
  std::vector<Held> held_;
  std::size_t held_after_release_ = 0;
  std::unordered_map<std::string, std::deque<Ticket>> unfinished_;  // by key, the oldest first
};

}  // namespace paceline::python
