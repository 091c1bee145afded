#pragma once

#include <cstddef>
#include <cstdint>
#include <exception>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <span>
#include <string>

#include "common/base/wakeup.h"
#include "worker/kvstore/exchange/collective_client.h"
#include "worker/kvstore/ticket.h"

namespace paceline {

// A store's all-reduces and broadcasts under way: a CollectiveClient that the callers share with
// the links' thread, and a ticket for each call. Any thread may call.
class CollectiveCalls {
 public:
  explicit CollectiveCalls(std::shared_ptr<Accounts> accounts)
      : times_(std::make_shared<CallTimes>(std::move(accounts), 0)) {}

  // Comes before `start`. `wakeup` is signalled whenever a call has begun.
  void connect(int servers, bool with_backups, std::shared_ptr<Wakeup> wakeup);

  // As in CollectiveClient. These three throw the job's failure.
  Ticket start(wire::Collective call, std::span<std::byte> buffer);
  Ticket start(wire::Collective call, RowsToSum rows);
  void wait_all();

  // Ends all calls with `failure`, and touches their memory no more.
  void cancel(const std::exception_ptr& failure);

  // Adds the calls that are under way. Returns a digest of those that have ended, in any order.
  std::uint64_t describe(wire::Activity& report) const;

  // For the links.
  void begin_epoch(int server);
  std::optional<Packet<wire::ToServer>> next_request(int server);
  void receive(int server, const Packet<wire::ToWorker>& packet);
  bool idle() const;

 private:
  struct Pending {
    wire::Collective call;
    std::promise<bool> promise;
    std::shared_future<bool> future;
  };

  template <typename Values>
  Ticket begin(wire::Collective call, Values values);
  void end(const CollectiveClient::Finished& finished);

  // It never reaches a stage, so all of a wait is for the exchange. The verdict tells whether that
  // was for the network or for a slow worker.
  const std::shared_ptr<const CallTimes> times_;
  mutable std::mutex mutex_;
  std::shared_ptr<Wakeup> wakeup_;
  std::optional<CollectiveClient> client_;
  std::map<std::uint64_t, Pending> pending_;  // by number
  std::uint64_t ended_ = 0;                   // the digest
  std::exception_ptr failure_;
};

}  // namespace paceline
