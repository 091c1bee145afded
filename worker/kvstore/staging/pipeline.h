#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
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
#include "worker/kvstore/staging/step_committer.h"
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
// A push in a whole step makes that trip twice, and the StepCommitter has it in between.
//
// From `send` on, groups of slices do not wait for each other. The other stages run on the
// pipeline's own thread, which serves other calls while one waits. Any thread may call.
class Pipeline final : public TransferListener, private StepCommitter::Stages {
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
  void commit_own_step();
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
  using Call = PipelineCall;
  using CallPtr = PipelineCallPtr;
  using Group = Call::Group;

  void schedule(const CallPtr& call);
  void begin(const CallPtr& call);
  void update_resident(const CallPtr& call) override;
  void end_resident(const CallPtr& call);
  void gather(const CallPtr& call);
  void send(const CallPtr& call, Group& group);
  void scatter(const CallPtr& call, const Group& group);
  void end_branch(const CallPtr& call);

  void post(int priority, std::function<void()> stage) override;
  void after(const BusyStreams& streams, int priority, std::function<void()> stage) override;
  // Until `ready` holds or the job has failed, which it then throws.
  void await(std::unique_lock<std::mutex>& lock, const std::function<bool()>& ready);

  const KeyTable* keys_;
  TransferSender* sender_;
  Owner* owner_;
  std::shared_ptr<Accounts> accounts_;
  std::mutex mutex_;
  std::condition_variable changed_;
  std::unordered_map<std::uint32_t, std::deque<CallPtr>> queues_;  // by key; none is empty
  std::function<void()> on_idle_;
  bool cancelled_ = false;
  std::exception_ptr failure_;         // set once the devices are idle
  std::uint64_t answered_pushes_ = 0;  // the digest
  std::atomic<bool> has_pushed_ = false;
  DeviceLanes lanes_;
  Residuals residuals_;
  Staging staging_;
  ResidentKeys resident_;
  StepCommitter committer_;
  TaskThread thread_;
};

}  // namespace paceline
