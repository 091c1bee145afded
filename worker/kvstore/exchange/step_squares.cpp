#include "worker/kvstore/exchange/step_squares.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "common/base/error.h"
#include "common/tensor/squares.h"

namespace paceline {

static_assert(kSquareBlock == kChunkElements);

std::shared_ptr<double[]> StepSquares::add(const KeyRequest& push, std::uint64_t elements) {
  const std::uint64_t chunks = count_square_blocks(elements);
  const auto [key, is_new] = keys_.try_emplace(
      push.key, Key{push.optimizer.rule, chunks, std::shared_ptr<double[]>(new double[chunks]())});
  invariant(is_new, "a key is in a step once");
  return key->second.squares;
}

StepFate StepSquares::decide(const CommitOptions& options) const {
  double total = options.other_norm * options.other_norm;
  for (const auto& [number, key] : keys_) {
    const double own = std::accumulate(key.squares.get(), key.squares.get() + key.chunks, 0.0);
    // A plain sum may hold anything, but a running average would never recover.
    const bool spoils = key.rule != UpdateRule::kAssign && !std::isfinite(own);
    if (takes_gradient(key.rule) || spoils) total += own;
  }
  const double norm = std::sqrt(total) * options.unscale;
  if (options.discards || !std::isfinite(norm)) return {.norm = norm, .skipped = true};
  constexpr double kTorchEpsilon = 1e-6;
  const double clip =
      options.max_norm ? std::min(1.0, *options.max_norm / (norm + kTorchEpsilon)) : 1;
  return {.norm = norm, .factor = static_cast<float>(clip * options.unscale)};
}

Transfer first_round(const Transfer& push) {
  KeyRequest request = push.request;
  request.kind = wire::Request::PUSH;
  request.phase = Phase::kHold;
  Buffers buffers = push.buffers;
  buffers.target = {};
  return {request, std::move(buffers), push.slice};
}

Transfer second_round(const Transfer& push, const StepFate& fate) {
  KeyRequest request = push.request;
  request.weight = 0;
  request.phase = fate.skipped ? Phase::kDiscard : Phase::kApply;
  request.factor = fate.factor_for(request.optimizer);
  return {request, {.target = push.buffers.target, .spare = push.buffers.spare}, push.slice};
}

}  // namespace paceline
