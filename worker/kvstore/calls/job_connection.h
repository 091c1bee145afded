#pragma once

#include <atomic>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>

#include "worker/kvstore/cluster/cluster.h"
#include "worker/kvstore/cluster/collective_calls.h"
#include "worker/kvstore/cluster/table_calls.h"
#include "worker/kvstore/control/job_status.h"
#include "worker/kvstore/staging/pipeline.h"
#include "worker/kvstore/store_type.h"

namespace paceline {

// A store's connection to its job: it joins, talks to the scheduler, and ends the calls under way
// when the job fails. Any thread may call.
class JobConnection final : public OrderListener, public Pipeline::Owner {
 public:
  // Blocks until the whole job has joined.
  explicit JobConnection(const StoreConfig& config);

  // Reaches the servers for `pipeline`, before any call that talks to the job. The pipeline and its
  // arena must live until `disconnect`, which is the last call. A failure to connect makes it too.
  void connect(Pipeline& pipeline);
  void disconnect();

  const StoreType& type() const { return type_; }
  bool alone() const { return alone_; }  // there is no scheduler but the one in this process
  const wire::Welcome& welcome() const { return welcome_.welcome(); }
  const std::shared_ptr<Accounts>& accounts() const { return accounts_; }
  JobStatus& status() { return status_; }
  CollectiveCalls& collectives() { return collectives_; }
  TableCalls& tables() { return tables_; }
  Cluster& cluster() const { return *cluster_; }

  // Runs `action`, unless the job is over. If the job has failed, an exception leaves only once the
  // devices have let go of the caller's tensors, since it may free them.
  template <typename Action>
  auto guarded(Action action) {
    try {
      status_.require_running();
      return action();
    } catch (const std::exception&) {
      if (cancel_if_failed()) pipeline_.load()->wait_all();
      throw;
    }
  }

  // These three are guarded. The time until an answer counts as a wait for `cause`.
  void tell(wire::ToScheduler message);
  wire::ToMember ask(wire::ToScheduler message, Wait cause = Wait::kPeers);
  wire::Release barrier(wire::Barrier contents = {});

  // Barriers and regroups take turns. A call that makes several holds this from first to last, so
  // that no other thread's comes between them.
  [[nodiscard]] std::unique_lock<std::recursive_mutex> take_turn() {
    return std::unique_lock(meeting_);
  }

  std::optional<wire::ToScheduler> on_order(Packet<wire::ToMember> order) override;
  // Fails the job, unless it has ended.
  void on_failure(const std::exception_ptr& failure) override;

 private:
  std::unique_ptr<Cluster> join(StoreConfig config);
  bool cancel_if_failed();

  const StoreType type_;
  const bool alone_;
  const std::shared_ptr<Accounts> accounts_ = std::make_shared<Accounts>();
  JobStatus status_;
  CollectiveCalls collectives_{accounts_};
  TableCalls tables_{accounts_};
  std::recursive_mutex meeting_;
  std::mutex leasing_;  // from a request to its answer
  std::atomic<Pipeline*> pipeline_ = nullptr;
  std::unique_ptr<Cluster> cluster_;
  const wire::ToMember welcome_;
};

// As for the exception that `failure` holds.
std::string explain(const std::exception_ptr& failure);

}  // namespace paceline
