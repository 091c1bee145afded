#include "worker/kvstore/tables/open_look_ups.h"

#include <utility>

namespace paceline {

std::deque<std::weak_ptr<LookUpState>>& OpenLookUps::open_of(std::uint32_t table) {
  auto& open = tables_[table].open;
  std::erase_if(open, [](const std::weak_ptr<LookUpState>& each) {
    const auto state = each.lock();
    return !state || state->settled;
  });
  return open;
}

TableFetch::Kind OpenLookUps::add(const LookUpStates& states, bool training) {
  const auto of_call =
      std::make_shared<const std::vector<std::weak_ptr<LookUpState>>>(states.begin(), states.end());
  // In evaluation nothing will probably change, and the wait then needs no round trip.
  const bool stays_current = !training && !async_;
  for (const auto& state : states) {
    state->of_call = of_call;
    if (stays_current) state->current_at = moment(state->table->number);
    open_of(state->table->number).push_back(state);
  }
  return training ? TableFetch::Kind::kAhead : TableFetch::Kind::kAll;
}

LookUpStates OpenLookUps::on_push(std::uint32_t table) {
  on_write(table);
  // Other workers' pushes go on landing, so only a refresh at the wait is of any use.
  if (async_) return {};
  LookUpStates due;
  for (const std::weak_ptr<LookUpState>& each : open_of(table)) {
    std::shared_ptr<LookUpState> state = each.lock();
    if (!state) continue;
    if (!due.empty() && state->of_call != due.front()->of_call) break;
    state->current_at = moment(table);
    due.push_back(std::move(state));
  }
  return due;
}

LookUpStates OpenLookUps::on_wait(const LookUpState& state) {
  LookUpStates stale;
  if (state.current_at == moment(state.table->number)) return stale;
  for (const std::weak_ptr<LookUpState>& each : *state.of_call) {
    std::shared_ptr<LookUpState> other = each.lock();
    if (!other || other->settled) continue;
    const std::uint64_t now = moment(other->table->number);
    if (std::exchange(other->current_at, now) != now) stale.push_back(std::move(other));
  }
  return stale;
}

}  // namespace paceline
