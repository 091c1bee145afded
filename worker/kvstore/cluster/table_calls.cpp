#include "worker/kvstore/cluster/table_calls.h"

#include <fmt/core.h>

#include <algorithm>
#include <set>
#include <string>

#include "common/base/random.h"
#include "proto/control.pb.h"
#include "worker/kvstore/requests.h"

namespace paceline {

bool TableCalls::Call::is(Which which) const {
  const auto counts = [which](const Part& part) {
    return which == Which::kWrites ? part.kind == Part::Kind::kWrite
                                   : part.kind != Part::Kind::kRead;
  };
  return which == Which::kAll || std::ranges::any_of(parts, counts);
}

Ticket TableCalls::enter(std::vector<Part> parts, TableBatch& batch) {
  const Part& first = parts.front();
  const auto times = accounts_->begin_call(first.table, first.kind == Part::Kind::kPush);
  const Time now = Clock::now();
  times->begun(now);
  times->sent(now);

  const std::lock_guard lock(mutex_);
  if (failure_) std::rethrow_exception(failure_);
  const std::uint64_t number = ++entered_;
  Call& call = calls_[number];
  call.parts = std::move(parts);
  call.times = times;
  call.ticket = Ticket(call.promise.get_future().share(), times);
  for (const Part& part : call.parts) ++unfinished_[part.table];
  if (call.is(Which::kChanges)) ++changing_;
  batch.on_changed = [this, number](std::uint32_t table) { note_changed(number, table); };
  batch.on_done = [this, number] { end(number); };
  accounts_->activity().note_move();
  return call.ticket;
}

void TableCalls::note_changed(std::uint64_t number, std::uint32_t table) {
  const std::lock_guard lock(mutex_);
  if (failure_) return;
  Part& part = *std::ranges::find(calls_.at(number).parts, table, &Part::table);
  part.changed = true;
  if (part.kind == Part::Kind::kPush) {
    answered_pushes_ += derive_seed(table, 0);
    has_pushed_ = true;
  }
  accounts_->activity().note_move();
}

void TableCalls::end(std::uint64_t number) {
  std::unique_lock lock(mutex_);
  if (failure_) return;
  Call call = std::move(calls_.extract(number).mapped());
  for (const Part& part : call.parts) --unfinished_[part.table];
  std::vector<std::function<void()>> actions;
  if (call.is(Which::kChanges) && --changing_ == 0) actions.swap(after_changes_);
  const Time now = Clock::now();
  call.times->answered(now);
  call.times->done(now);
  call.promise.set_value(false);
  accounts_->activity().note_move();
  lock.unlock();
  for (const auto& action : actions) action();
}

void TableCalls::wait(Which which) {
  std::vector<Ticket> tickets;
  {
    const std::lock_guard lock(mutex_);
    if (failure_) std::rethrow_exception(failure_);
    for (const auto& [number, call] : calls_) {
      if (call.is(which)) tickets.push_back(call.ticket);
    }
  }
  for (const Ticket& ticket : tickets) ticket.wait();
}

std::optional<Ticket> TableCalls::obstacle(std::uint32_t table) const {
  const std::lock_guard lock(mutex_);
  const auto count = unfinished_.find(table);
  if (count == unfinished_.end() || count->second < kMostCallsPerKey) return std::nullopt;
  for (const auto& [number, call] : calls_) {
    if (std::ranges::count(call.parts, table, &Part::table) > 0) return call.ticket;
  }
  return std::nullopt;
}

void TableCalls::after_changes(std::function<void()> action) {
  {
    const std::lock_guard lock(mutex_);
    if (failure_) return;
    if (changing_ > 0) return after_changes_.push_back(std::move(action));
  }
  action();
}

void TableCalls::cancel(const std::exception_ptr& failure) {
  const std::lock_guard lock(mutex_);
  if (!failure_) failure_ = failure;
  for (auto& [number, call] : calls_) call.promise.set_exception(failure_);
  calls_.clear();
}

std::uint64_t TableCalls::describe(bool in_rounds, wire::Activity& report) const {
  const auto add = [&](const Part& part) {
    const bool in_round = in_rounds && part.kind == Part::Kind::kPush && !part.changed;
    wire::Activity::Call& open = *report.add_calls();
    open.set_kind(in_round ? wire::Activity::Call::PUSH : wire::Activity::Call::SERVERS);
    open.set_name(in_round ? std::string(part.name) : fmt::format("table '{}'", part.name));
  };
  const std::lock_guard lock(mutex_);
  // A table's first unfinished change holds up every batch that has the table, from its own on.
  std::set<std::uint32_t> held;
  for (const auto& [number, call] : calls_) {
    for (const Part& part : call.parts) {
      if (part.kind != Part::Kind::kRead && !part.changed && held.insert(part.table).second)
        add(part);
    }
    const auto is_held = [&](const Part& part) { return held.contains(part.table); };
    if (std::ranges::none_of(call.parts, is_held)) add(call.parts.front());
  }
  return in_rounds ? answered_pushes_ : 0;
}

}  // namespace paceline
