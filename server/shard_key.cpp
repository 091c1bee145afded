#include "server/shard_key.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/tensor/update_kernels.h"

namespace paceline {

ShardKey::ShardKey(std::string name, const ChunkLayout& layout, std::uint32_t key, int server,
                   PagePool& pool, bool exported)
    : name_(std::move(name)),
      exported_(exported),
      pool_(&pool),
      chunks_(layout.chunks_on(key, server).begin(), layout.chunks_on(key, server).end()),
      histories_(chunks_.size()),
      weights_(pool.allocate_floats(layout.elements_on(key, server))) {}

std::uint32_t ShardKey::slot_of(std::uint32_t chunk) const {
  const auto found = std::lower_bound(chunks_.begin(), chunks_.end(), chunk);
  if (found == chunks_.end() || *found != chunk) fail("chunk {} is not on this server", chunk);
  return static_cast<std::uint32_t>(found - chunks_.begin());
}

std::span<float> ShardKey::piece(std::span<float> array, std::uint32_t slot) const {
  const std::uint64_t start = slot * kChunkElements;
  return array.subspan(start, std::min<std::uint64_t>(kChunkElements, weights_.size() - start));
}

std::span<float> ShardKey::weights(std::uint32_t slot) const { return piece(weights_, slot); }

void ShardKey::assign(std::uint32_t slot, std::span<const float> values, std::uint64_t updates) {
  std::ranges::copy(values, weights(slot).begin());
  histories_[slot].updates = updates;
}

void ShardKey::reserve(int arrays) {
  while (std::ssize(state_) < arrays) state_.push_back(pool_->allocate_floats(weights_.size()));
}

void ShardKey::clear_state(std::uint32_t slot) {
  History& history = histories_[slot];
  for (int array = 0; array < history.arrays; ++array) std::ranges::fill(state(slot, array), 0.0F);
  history.arrays = 0;
  history.under_rule = 0;
}

UpdateArrays ShardKey::arrays_of(std::uint32_t slot) const {
  const int arrays = histories_[slot].arrays;
  return {.weights = weights(slot).data(),
          .first_moment = arrays > 0 ? state(slot, 0).data() : nullptr,
          .second_moment = arrays > 1 ? state(slot, 1).data() : nullptr,
          .count = weights(slot).size()};
}

ShardKey::History& ShardKey::history_under(std::uint32_t slot, const Optimizer& optimizer) {
  History& history = histories_[slot];
  if (!keeps_state(std::exchange(history.rule, optimizer.rule), optimizer)) clear_state(slot);
  return history;
}

std::span<const float> ShardKey::read_state(std::uint32_t slot, KeyArray array,
                                            std::span<float> scratch) const {
  const History& history = histories_[slot];
  const int number = array == KeyArray::kFirstMoment ? 0 : 1;
  const bool counts = array == KeyArray::kUpdates;
  if (!counts && number < history.arrays) return state(slot, number);
  const std::span<float> filled = scratch.first(weights(slot).size());
  std::ranges::fill(filled, counts ? static_cast<float>(history.under_rule) : 0);
  return filled;
}

void ShardKey::write_state(std::uint32_t slot, KeyArray array, UpdateRule rule,
                           std::span<const float> values) {
  constexpr float kMostUpdates = 0x1p62F;
  const auto [least, most] = std::ranges::minmax(values);
  const bool counts = array == KeyArray::kUpdates;
  if (!all_finite(values) || (array != KeyArray::kFirstMoment && least < 0) ||
      (counts && most > kMostUpdates)) {
    fail(
        "the optimizer's state for key '{}' has a NaN, an infinity, or a square or a count that "
        "is out of range",
        name_);
  }
  History& history = history_under(slot, {.rule = rule});
  if (counts) {
    history.under_rule = static_cast<std::uint64_t>(most);
    return;
  }
  const int number = array == KeyArray::kFirstMoment ? 0 : 1;
  history.arrays = std::max(history.arrays, number + 1);
  std::ranges::copy(values, state(slot, number).begin());
}

void ShardKey::update(std::uint32_t slot, const Optimizer& optimizer, const float* gradient) {
  History& history = history_under(slot, optimizer);
  history.arrays = std::max(history.arrays, state_arrays(optimizer));
  ++history.updates;
  UpdateArrays arrays = arrays_of(slot);
  arrays.gradient = gradient;
  apply_update(prepare_update(optimizer, ++history.under_rule), arrays);
}

UpdateArrays ShardKey::count_update(std::uint32_t slot, UpdateRule rule, int arrays) {
  History& history = history_under(slot, {.rule = rule});
  history.arrays = std::max(history.arrays, arrays);
  ++history.updates;
  ++history.under_rule;
  return arrays_of(slot);
}

bool ShardKey::extrapolate(std::uint32_t slot, const Optimizer& optimizer, double updates,
                           std::span<float> extrapolated) const {
  const History& history = histories_[slot];
  const int arrays = state_arrays(optimizer);
  if (updates <= 0 || arrays == 0 || history.arrays < arrays || history.rule != optimizer.rule ||
      history.under_rule == 0) {
    return false;
  }
  extrapolate_weights(prepare_update(optimizer, history.under_rule), arrays_of(slot), updates,
                      extrapolated);
  return true;
}

void ShardKey::restore(std::uint32_t slot, const History& history,
                       std::span<const Payload> arrays) {
  clear_state(slot);
  reserve(history.arrays);
  histories_[slot] = history;
  std::ranges::copy(arrays[0].values, weights(slot).begin());
  for (int array = 0; array < history.arrays; ++array) {
    std::ranges::copy(arrays[1 + array].values, state(slot, array).begin());
  }
}

}  // namespace paceline
