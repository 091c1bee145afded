#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "common/base/task_thread.h"
#include "worker/kvstore/accounts.h"
#include "worker/kvstore/staging/key_table.h"
#include "worker/kvstore/staging/resident_keys.h"
#include "worker/kvstore/staging/residuals.h"
#include "worker/kvstore/staging/staging.h"
#include "worker/kvstore/ticket.h"

namespace paceline {

// Takes each call through its stages on a thread of its own: wait for earlier calls on its keys,
// and then gather, exchange and scatter, in groups of slices that do not wait for each other. Any
// thread may call.
class Pipeline {
 public:
  struct Hooks {
    std::function<void(std::vector<Transfer>)> exchange;
    std::function<void(std::exception_ptr)> failed;  // a stage threw
    std::shared_ptr<Accounts> accounts = std::make_shared<Accounts>();
  };

  Pipeline(bool reduces_on_device, Arena& arena, Hooks hooks);
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline() { stop(); }

  // Each is for another key.
  Ticket submit(std::vector<KeyCall> key_calls);

  // The exchange has finished these slices' transfers.
  void finished(const std::vector<SliceId>& slices);

  // Ends all calls with `failure`, once the devices have let go of the callers' memory.
  void cancel(std::exception_ptr failure);

  void wait_all();

  // Sends the weights that live on devices to the exchange. No call is under way.
  Ticket hand_over_resident_keys() { return submit(resident_.hand_over()); }

  // Copies of this worker's share of a checkpoint: the residuals, and the keys that live on
  // devices. No call is under way. Blocks, and throws the job's failure.
  std::vector<States> copy_state();

  // Takes back a part of such a share, or of a server's, which it ignores unless the key lives on a
  // device. The key has been initialised, and has no call under way. `done` runs on the pipeline's
  // thread, unless the job fails.
  void restore_state(const KeyTable& keys, States states, std::function<void()> done);

  std::size_t pending() const;

  // No hook runs after this returns.
  void stop();

 private:
  // Slices that are gathered and scattered together: as many as one full slice has elements.
  struct Group {
    std::vector<KeySlice> slices;
    std::size_t in_flight = 0;
  };
  struct Call {
    std::vector<KeyCall> key_calls;  // those for the exchange first
    std::size_t exchanged = 0;
    std::vector<Group> groups;
    std::map<SliceId, std::size_t> group_of;
    int priority = 0;
    std::size_t blocked = 0;     // keys with an earlier call
    std::size_t unsent = 0;      // groups
    std::size_t unanswered = 0;  // groups
    std::size_t branches = 0;    // unfinished: the groups, and the resident keys as one
    std::shared_ptr<std::atomic<bool>> overflowed = std::make_shared<std::atomic<bool>>();
    std::shared_ptr<CallTimes> times;
    std::promise<bool> promise;
    // Only if nothing is exchanged, and until it is fulfilled.
    std::optional<std::promise<std::weak_ptr<const DeviceEvents>>> queued;
    std::shared_ptr<const DeviceEvents> events;

    void form_groups();
  };
  using CallPtr = std::shared_ptr<Call>;

  void post(int priority, std::function<void()> stage);
  void after(const BusyStreams& streams, int priority, std::function<void()> stage);
  // Until `ready` holds or the job has failed, which it then throws.
  void await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& ready);
  void begin(const CallPtr& call);
  void gather(const CallPtr& call);
  void send(const CallPtr& call, const Group& group);
  void end_branch(const CallPtr& call);

  Hooks hooks_;
  mutable std::mutex mutex_;
  std::condition_variable changed_;
  std::unordered_map<std::uint32_t, std::deque<CallPtr>> queues_;  // by key; none is empty
  bool cancelled_ = false;
  std::exception_ptr failure_;  // set once the devices are idle
  DeviceLanes lanes_;
  Staging staging_;
  ResidentKeys resident_;
  Residuals residuals_;
  TaskThread thread_;
};

}  // namespace paceline
