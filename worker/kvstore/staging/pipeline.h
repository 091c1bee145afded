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
#include "worker/kvstore/exchange/step_squares.h"
#include "worker/kvstore/staging/key_table.h"
#include "worker/kvstore/staging/open_steps.h"
#include "worker/kvstore/staging/resident_keys.h"
#include "worker/kvstore/staging/resident_sums.h"
#include "worker/kvstore/staging/residuals.h"
#include "worker/kvstore/staging/staging.h"
#include "worker/kvstore/ticket.h"

namespace paceline {

// Takes each call of a store through its stages, which are the functions of these names:
//
//   submit         on the caller's thread: queues the call behind earlier ones on its keys
//   begin          once those are over. Keys that live on a device are updated there, and skip to
//                  end_resident
//   gather         queues the sums over the devices, and the copies to the host
//   send           once the devices have done that: gives the transfers to the TransferSender
//   on_finished    on the sender's thread: the replies have come
//   scatter        queues the copies to the outputs
//   end_branch     once the devices have done that. The call's last branch completes the Ticket
//
// A push in a whole step first goes from `begin` to `on_finished` only to have its sum held. Then:
//
//   decide         once the step is committed and all its sums are held: finds its fate
//   release        sends that for one call, which goes on from `on_finished` as above
//
// From `send` on, groups of slices do not wait for each other. The other stages run on the
// pipeline's own thread, which serves other calls while one waits. Any thread may call.
class Pipeline final : public TransferListener {
 public:
  class Owner {
   public:
    virtual ~Owner() = default;
    // A stage threw. The calls stay unfinished until `cancel`.
    virtual void on_failure(const std::exception_ptr& failure) = 0;
  };

  // All references must outlive `stop`.
  Pipeline(bool reduces_on_device, const Arena& arena, const KeyTable& keys, TransferSender& sender,
           Owner& owner, std::shared_ptr<Accounts> accounts = std::make_shared<Accounts>());
  Pipeline(const Pipeline&) = delete;
  Pipeline& operator=(const Pipeline&) = delete;
  ~Pipeline() override { stop(); }

  // Each is for another key.
  Ticket submit(std::vector<KeyCall> key_calls,
                const std::optional<WholeStep>& step = std::nullopt);

  // As in KVStore.
  Ticket commit(const WholeStep& step, const CommitOptions& options);
  // The step of the pushes that skip overflow and name none.
  void commit_own_step() { commit_own(nullptr); }
  // Those that the program has named, and left open.
  void discard_open_steps();

  void on_finished(std::vector<SliceId> slices) override;

  // Ends all calls with `failure`, once the devices have let go of the callers' memory.
  void cancel(std::exception_ptr failure);

  // For the calls made so far, and not for those that other threads go on making. It commits
  // the store's own step, and throws Error while any other is open.
  void wait_all();

  // Runs `action` on the pipeline's thread when no call is left, unless another takes its place.
  // Returns false, and drops it, if that is so now.
  bool when_idle(std::function<void()> action);

  // Sends the weights that live on devices to the exchange. No call is under way.
  Ticket hand_over_resident_keys() { return submit(resident_.hand_over()); }

  // Copies of this worker's share of a checkpoint: the residuals, and the keys that live on
  // devices. No call is under way. Blocks, and throws the job's failure.
  std::vector<States> copy_state();
  // Calls `visit` on the pipeline's thread, and waits for that.
  void visit_resident(const std::function<void(ResidentKeys&)>& visit);

  // Takes back a part of such a share, or of a server's, which it ignores unless the key lives on a
  // device. The key has been initialised, and has no call under way. `done` runs on the pipeline's
  // thread, unless the job fails.
  void restore_state(States states, std::function<void()> done);

  // Adds the calls that are under way, with a push as a round if `in_rounds`. Returns a digest of
  // the pushes that have been answered, which does not depend on their order or their buckets.
  std::uint64_t describe(bool in_rounds, wire::Activity& report);
  bool has_pushed() const { return has_pushed_; }

  // No stage runs after this returns.
  void stop();

 private:
  // Slices that are gathered and scattered together: as many as one full slice has elements.
  struct Group {
    std::vector<KeySlice> slices;
    std::size_t in_flight = 0;
    bool sent = false;
    std::vector<Transfer> held;  // in a whole step: the pushes, until their second round
  };
  struct Place {
    std::size_t group = 0;
    bool pushes = false;
  };
  struct Step;
  struct Call {
    std::vector<KeyCall> key_calls;  // those for the exchange first
    std::size_t exchanged = 0;
    std::vector<Group> groups;
    std::map<SliceId, Place> awaited;  // slices without a reply
    int priority = 0;
    std::size_t blocked = 0;     // keys with an earlier call
    std::size_t unsent = 0;      // groups
    std::size_t unanswered = 0;  // groups
    std::size_t branches = 0;    // unfinished: the groups, and the resident keys as one
    std::shared_ptr<Step> step;  // until that is decided
    bool skipped = false;
    bool finished = false;
    std::shared_ptr<CallTimes> times;
    std::promise<bool> promise;
    // Only if nothing is exchanged, and until it is fulfilled.
    std::optional<std::promise<std::weak_ptr<const DeviceEvents>>> queued;
    std::shared_ptr<const DeviceEvents> events;

    std::span<KeyCall> exchanged_keys() { return std::span(key_calls).first(exchanged); }
    std::span<KeyCall> resident_keys() { return std::span(key_calls).subspan(exchanged); }
    void form_groups();
    void await_group(std::size_t number);
  };
  using CallPtr = std::shared_ptr<Call>;
  struct Step {
    WholeStep handle;
    std::vector<CallPtr> calls;
    std::size_t unheld = 0;  // branches
    std::optional<CommitOptions> commit;
    StepSquares squares;  // only for the pipeline's thread
    std::promise<bool> skipped;

    bool is_ready() const { return commit && unheld == 0; }
  };
  using StepPtr = std::shared_ptr<Step>;
  // How a ticket reaches the pipeline, which it may outlive.
  struct Reach {
    std::mutex mutex;
    Pipeline* pipeline = nullptr;
  };

  void schedule(const CallPtr& call);
  void begin(const CallPtr& call);
  void update_resident(const CallPtr& call);
  void end_resident(const CallPtr& call);
  void gather(const CallPtr& call);
  void send(const CallPtr& call, Group& group);
  void scatter(const CallPtr& call, const Group& group);
  void end_branch(const CallPtr& call);

  void hold_resident(const CallPtr& call);
  void decide(const StepPtr& step);
  void release(const CallPtr& call, const StepFate& fate);
  // Unless the store's own step is by now another than `expected`.
  void commit_own(const WholeStep::State* expected);
  // These three are called under the lock.
  const StepPtr& step_of(const WholeStep& handle);
  Step& close_step(const WholeStep& handle, const CommitOptions& options);
  void note_held(const StepPtr& step);

  // Runs `stage` on the pipeline's thread, unless the calls have been cancelled.
  void post(int priority, std::function<void()> stage);
  // The same once `streams` have caught up, and at once if there are none.
  void after(const BusyStreams& streams, int priority, std::function<void()> stage);
  // Until `ready` holds or the job has failed, which it then throws.
  void await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& ready);

  const KeyTable* keys_;
  TransferSender* sender_;
  Owner* owner_;
  std::shared_ptr<Accounts> accounts_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::unordered_map<std::uint32_t, std::deque<CallPtr>> queues_;  // by key; none is empty
  std::shared_ptr<Reach> reach_ = std::make_shared<Reach>();
  OpenSteps open_steps_;
  std::map<const WholeStep::State*, StepPtr> steps_;  // until they are decided
  std::function<void()> on_idle_;
  bool cancelled_ = false;
  std::exception_ptr failure_;         // set once the devices are idle
  std::uint64_t answered_pushes_ = 0;  // the digest
  std::atomic<bool> has_pushed_ = false;
  DeviceLanes lanes_;
  Residuals residuals_;
  Staging staging_;
  ResidentKeys resident_;
  ResidentSums resident_sums_;
  TaskThread thread_;
};

}  // namespace paceline
