#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <future>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <unordered_map>
#include <utility>
#include <vector>

#include "worker/kvstore/exchange/table_batch.h"
#include "worker/kvstore/ticket.h"

namespace paceline {

// A store's batches for tables that are under way, with a ticket for each. It must outlive the
// cluster. Any thread may call.
class TableCalls {
 public:
  // What a batch does with one table.
  struct Part {
    enum class Kind : std::uint8_t { kRead, kWrite, kPush };

    std::uint32_t table = 0;
    std::string_view name;  // it outlives all calls of `describe`
    Kind kind = Kind::kRead;
    bool changed = false;  // on all shards
  };
  enum class Which : std::uint8_t { kAll, kChanges, kWrites };

  explicit TableCalls(std::shared_ptr<Accounts> accounts) : accounts_(std::move(accounts)) {}

  // Sets the callbacks of `batch`, which the caller then starts. There is a part for each table,
  // and at least one. These two throw the job's failure.
  Ticket enter(std::vector<Part> parts, TableBatch& batch);
  // For the calls made so far, and not for those that other threads go on making.
  void wait(Which which = Which::kAll);

  // The table's oldest call, if it has kMostCallsPerKey.
  std::optional<Ticket> obstacle(std::uint32_t table) const;

  // Runs `action` once no push or write is left: now, or on the cluster's thread. After the job's
  // failure it never does.
  void after_changes(std::function<void()> action);

  void cancel(const std::exception_ptr& failure);

  // As in Pipeline.
  std::uint64_t describe(bool in_rounds, wire::Activity& report) const;
  bool has_pushed() const { return has_pushed_; }

 private:
  struct Call {
    std::vector<Part> parts;
    std::shared_ptr<CallTimes> times;
    std::promise<bool> promise;
    Ticket ticket;

    bool is(Which which) const;
  };

  void note_changed(std::uint64_t number, std::uint32_t table);
  void end(std::uint64_t number);

  const std::shared_ptr<Accounts> accounts_;
  mutable std::mutex mutex_;
  std::uint64_t entered_ = 0;
  std::map<std::uint64_t, Call> calls_;                        // by number
  std::unordered_map<std::uint32_t, std::size_t> unfinished_;  // by table
  std::size_t changing_ = 0;                                   // calls
  std::vector<std::function<void()>> after_changes_;
  std::uint64_t answered_pushes_ = 0;  // the digest
  std::atomic<bool> has_pushed_ = false;
  std::exception_ptr failure_;
};

}  // namespace paceline
