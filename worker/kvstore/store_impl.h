#pragma once

// The inside of KVStore, for the files that define its calls.

#include <atomic>
#include <cstdint>
#include <exception>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "worker/kvstore/cluster/cluster.h"
#include "worker/kvstore/control/job_status.h"
#include "worker/kvstore/kvstore.h"
#include "worker/kvstore/staging/key_table.h"
#include "worker/kvstore/staging/pipeline.h"

namespace paceline {

class KVStore::Impl {
 public:
  explicit Impl(const StoreConfig& config);
  Impl(const Impl&) = delete;
  Impl& operator=(const Impl&) = delete;
  ~Impl();

  // A caller that gets an exception may free its tensors, so the devices must have let go of them.
  template <typename Action>
  auto guarded(Action action) {
    try {
      status.require_running();
      return action();
    } catch (const std::exception&) {
      if (const std::exception_ptr failure = status.failure()) {
        pipeline.cancel(failure);
        pipeline.wait_all();
      }
      throw;
    }
  }

  void tell(wire::ToScheduler message);
  // The time until the answer counts as a wait for `cause`.
  wire::ToMember ask(wire::ToScheduler message, Wait cause = Wait::kPeers);

  void barrier();
  void init(std::span<const KeyInit> inits);
  void send_account();
  void close();
  void abort(const std::string& cause);

  const StoreType type;
  const bool alone;
  const bool save_model;
  const std::shared_ptr<Accounts> accounts = std::make_shared<Accounts>();
  JobStatus status;
  Arena arena;
  Pipeline pipeline;
  std::unique_ptr<Cluster> cluster;
  const wire::ToMember welcome;
  KeyTable keys;

  std::atomic<int> members;
  std::atomic<int> place;
  std::atomic<bool> joining;  // a joiner that has not entered
  // These belong to the thread that steps.
  bool stepping = false;
  std::optional<std::uint64_t> max_staleness;
  wire::Arrival next_arrival;
  std::uint64_t checkpoints_taken = 0;

 private:
  std::unique_ptr<Cluster> open(StoreConfig config);
  std::optional<wire::ToScheduler> on_order(Packet<wire::ToMember> order);
  void fail_job(const std::exception_ptr& failure);

  std::mutex asking_;
  const int exceptions_at_start_ = std::uncaught_exceptions();
};

}  // namespace paceline
