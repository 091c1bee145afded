#include "server/outer/outer_step.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <optional>

#include "common/base/error.h"
#include "common/protocol/outer_frames.h"
#include "common/tensor/update_kernels.h"

namespace paceline {
namespace {

Coding coding_of_frames(const wire::OuterChange& change) {
  return change.shares().empty() ? Coding::kFloat32 : static_cast<Coding>(change.rule().coding());
}

[[noreturn]] void fail_outer_step(const ShardKey& key) {
  fail(
      "the outer step for key '{}' is not finite, or too large for the wire type, and was not "
      "applied.\n  If training diverged, lower the learning rate or lengthen the warm-up.",
      key.name());
}

struct OuterRates {
  double rate = 0;
  double momentum = 0;
};

// The differences of the first rounds are huge, and full momentum would carry them on for long.
OuterRates rates_after(std::uint64_t rounds, const wire::OuterRule& rule) {
  constexpr std::uint64_t kPlainRounds = 4;
  const auto since = static_cast<double>(rounds - std::min(rounds, kPlainRounds));
  const double momentum = since / (since + 1);
  if (!rule.warms_up() || momentum >= rule.momentum()) return {rule.rate(), rule.momentum()};
  return {std::max<double>(rule.rate(), 1 - momentum), momentum};
}

// `values` holds g, and is used up.
Payload nesterov_step(const wire::OuterChange& change, ShardKey& key, std::uint32_t slot,
                      std::span<float> values, std::span<float> spare) {
  const wire::OuterRule& rule = change.rule();
  const UpdateArrays arrays =
      key.count_update(slot, UpdateRule::kOuterStep, outer_state_arrays(rule));
  const std::span<float> weights(arrays.weights, arrays.count);
  const std::span<float> momentum(arrays.first_moment, arrays.count);
  const OuterRates rates = rates_after(key.history(slot).under_rule - 1, rule);
  const double part = change.fraction();
  const auto decay = static_cast<float>(1 - part * (1 - rates.momentum));
  const auto ahead = static_cast<float>(part * rates.momentum * rates.rate);
  weighted_sum(std::array{Term{momentum.data(), decay}, Term{values.data(), 1}}, momentum);
  // A checkpoint may have left a residual, even if this job's wire type leaves none.
  const std::array terms{Term{values.data(), static_cast<float>(rates.rate)},
                         Term{momentum.data(), ahead}, Term{arrays.second_moment, 1}};
  weighted_sum(std::span(terms).first(arrays.second_moment != nullptr ? 3 : 2), values);

  const auto coding = static_cast<Coding>(rule.coding());
  std::optional<Payload> frame = Payload{values, nullptr};
  if (coding != Coding::kFloat32) frame = code_frame(values, coding);
  if (!frame) fail_outer_step(key);
  const std::span<const float> carried = frame_values(*frame, coding, spare);
  if (arrays.second_moment != nullptr)
    subtract(values, carried, {arrays.second_moment, arrays.count});
  if (!subtract(weights, carried, values)) fail_outer_step(key);
  std::ranges::copy(values, weights.begin());
  return frame->owner ? *frame : Payload();
}

}  // namespace

void check_outer_rule(const wire::OuterRule& rule) {
  if (!wire::OuterRule::Kind_IsValid(rule.kind()) || !wire::Coding_IsValid(rule.coding()) ||
      rule.coding() == wire::TWO_BIT || !std::isfinite(rule.rate()) ||
      !std::isfinite(rule.momentum()) ||
      (rule.kind() != wire::OuterRule::NESTEROV && rule.coding() != wire::FLOAT32)) {
    fail("the rule of a round of local steps is malformed");
  }
}

void check_outer_change(const LogEntry& entry, std::uint64_t elements) {
  const wire::OuterChange& change = entry.header.change().outer();
  check_outer_rule(change.rule());
  const auto fits = [words = coded_words(coding_of_frames(change), elements)](
                        const Payload& frame) { return frame.values.size() == words; };
  const bool counted = change.shares().empty() ? entry.payloads.size() <= 1
                                               : std::ssize(entry.payloads) == change.shares_size();
  if (!counted || !std::ranges::all_of(entry.payloads, fits))
    fail("a primary sent a round of local steps that does not fit its shard");
}

int outer_state_arrays(const wire::OuterRule& rule) {
  if (rule.kind() != wire::OuterRule::NESTEROV) return 0;
  return rule.coding() == wire::FLOAT32 ? 1 : 2;
}

bool outer_mean(const LogEntry& entry, std::span<float> mean, std::span<float> spare) {
  const wire::OuterChange& change = entry.header.change().outer();
  bool finite = true;
  for (int i = 0; i < std::ssize(entry.payloads); ++i) {
    const std::array terms{
        Term{frame_values(entry.payloads[i], coding_of_frames(change), spare).data(),
             change.shares().empty() ? 1 : change.shares(i)},
        Term{mean.data(), 1}};
    finite = weighted_sum(std::span(terms).first(i == 0 ? 1 : 2), mean);
  }
  return finite;
}

Payload apply_outer_change(const LogEntry& entry, ShardKey& key, std::span<float> scratch,
                           std::span<float> spare) {
  if (entry.payloads.empty()) return {};
  const wire::OuterChange& change = entry.header.change().outer();
  const std::uint32_t slot = entry.header.change().slot();
  const std::span<float> mean = scratch.first(key.weights(slot).size());
  spare = spare.first(mean.size());
  if (!outer_mean(entry, mean, spare)) fail_outer_step(key);
  if (change.rule().kind() == wire::OuterRule::NESTEROV)
    return nesterov_step(change, key, slot, mean, spare);
  // Under either rule, the state of the outer step is cleared.
  const bool restarts = change.rule().kind() == wire::OuterRule::RESTART;
  const UpdateRule rule = restarts ? UpdateRule::kAssign : UpdateRule::kRunningAverage;
  std::ranges::copy(mean, key.count_update(slot, rule, 0).weights);
  return {};
}

}  // namespace paceline
