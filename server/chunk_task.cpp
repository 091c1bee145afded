#include "server/chunk_task.h"

#include <algorithm>
#include <array>
#include <memory>
#include <vector>

#include "common/base/error.h"
#include "common/protocol/wire_conversion.h"
#include "common/tensor/stored_chunk.h"
#include "common/tensor/update_kernels.h"

namespace paceline {
namespace {

using Pushes = std::span<const ChunkRequest* const>;

// The pushed values as float32: in place if they are that already, otherwise in `spare`.
std::span<const float> values_of(const ChunkRequest& push, std::string_view key,
                                 std::span<float> spare) {
  const RequestTerms& terms = *push.terms;
  if (!terms.shared_source && terms.coding != Coding::kFloat32) {
    decode(push.pushed.values, terms.coding, terms.threshold, spare);
    return spare;
  }
  const std::span<const float> values = load_chunk(push.pushed.values, terms.source_type, spare);
  if (terms.coding == Coding::kFloat32 || terms.coding == coding_of(terms.source_type)) {
    return values;
  }
  if (!round_to(values, static_cast<DType>(terms.coding), spare) &&
      !terms.optimizer.skips_overflow) {
    require_fit(
        load_chunk(push.pushed.values, terms.source_type, spare),
        fmt::format("worker {}'s gradient for key '{}' in step {}", terms.worker, key, terms.step));
  }
  return spare;
}

bool needs_decoding(const ChunkRequest* push) {
  return push->terms->coding != Coding::kFloat32 || push->terms->source_type != DType::kFloat32;
}

[[noreturn]] void fail_nonfinite(Pushes pushes, std::string_view key, std::span<float> spare) {
  for (const ChunkRequest* push : pushes) {
    if (!all_finite(values_of(*push, key, spare))) {
      throw Error(nonfinite_gradient_message(push->terms->worker, key, push->terms->step));
    }
  }
  fail("the sum of the gradients for key '{}' overflows in step {}, and was not applied.", key,
       pushes.front()->terms->step);
}

// Writes the rescaled, weighted sum or mean to `gradient`, in float32 whatever the coding, and
// returns whether it is finite. It adds in rank order, so that the result does not depend on the
// order of arrival. `pushes` is not empty, and all have weight.
bool add_up(Pushes pushes, std::string_view key, std::span<float> gradient,
            std::span<float> spare) {
  const RequestTerms& first = *pushes.front()->terms;
  double total_weight = 0;
  for (const ChunkRequest* push : pushes) total_weight += push->terms->weight;
  const auto term_of = [&](const ChunkRequest& push) -> Term {
    const double weight = first.coding == Coding::kTwoBit ? 1 : push.terms->weight;
    const double share = first.mean ? weight / total_weight : weight;
    return {values_of(push, key, spare).data(),
            static_cast<float>(share * first.optimizer.rescale * push.damping)};
  };
  if (std::ranges::none_of(pushes, needs_decoding)) {
    std::vector<Term> terms;
    terms.reserve(pushes.size());
    for (const ChunkRequest* push : pushes) terms.push_back(term_of(*push));
    return weighted_sum(terms, gradient);
  }
  // One at a time, so that all are decoded into the same cached array. The sum rounds as above.
  bool finite = weighted_sum(std::array{term_of(*pushes.front())}, gradient);
  for (const ChunkRequest* push : pushes.subspan(1)) {
    finite = weighted_sum(std::array{Term{gradient.data(), 1}, term_of(*push)}, gradient);
  }
  return finite;
}

bool compensates(const RequestTerms& terms, int async_workers) {
  return terms.pushes && terms.optimizer.compensates_staleness && async_workers > 1;
}

// For values that float16 has not carried as finite. A sum of gradients whose loss is scaled may
// become infinite, as a push may.
void require_fit_of_key(std::span<const float> values, const RequestTerms& terms,
                        const ShardKey& key) {
  if (terms.optimizer.skips_overflow && terms.optimizer.rule == UpdateRule::kAssign) return;
  require_fit(values, fmt::format("key '{}'", key.name()));
}

// The values that `entry` is to be sent, before any rounding.
std::span<const float> read(const ShardKey& key, std::uint32_t slot, RoundEntry& entry,
                            int async_workers, const ChunkScratch& scratch) {
  const std::span<const float> weights = key.weights(slot);
  const RequestTerms& terms = *entry.request.terms;
  if (terms.array != KeyArray::kValues) return key.read_state(slot, terms.array, scratch.gradient);
  entry.lag.read(key.updates(slot));
  const std::span<float> extrapolated = scratch.gradient.first(weights.size());
  if (compensates(terms, async_workers) &&
      key.extrapolate(slot, spread_momentum(terms.optimizer, async_workers),
                      entry.lag.horizon(async_workers), extrapolated)) {
    return extrapolated;
  }
  return weights;
}

Payload frame_of(std::span<const float> values, const RequestTerms& terms, const ShardKey& key) {
  const DType type = terms.reply_type;
  if (type == DType::kFloat32) return copy_payload(values);
  auto words = std::make_shared<std::vector<float>>(coded_words(coding_of(type), values.size()));
  if (!encode(values, type, *words)) require_fit_of_key(values, terms, key);
  return {*words, words};
}

void update(ChunkTask& task, const ChunkScratch& scratch) {
  const RequestTerms& terms = task.terms();
  const std::string_view key = task.shard_key->name();
  std::vector<const ChunkRequest*> pushes;
  pushes.reserve(task.entries.size());
  for (const RoundEntry* entry : task.entries) {
    require_agreement(terms, *entry->request.terms, key);
    if (entry->request.terms->weight > 0) pushes.push_back(&entry->request);
  }
  if (pushes.empty()) return;
  const std::uint32_t slot = task.turn.chunk.slot;
  const std::span<float> gradient = scratch.gradient.first(task.shard_key->weights(slot).size());
  const std::span<float> spare = scratch.spare.first(gradient.size());
  // Without an optimizer, values that are not finite pass, as in an all-reduce.
  if (!add_up(pushes, key, gradient, spare) && terms.optimizer.rule != UpdateRule::kAssign) {
    if (!terms.optimizer.skips_overflow) fail_nonfinite(pushes, key, spare);
    task.overflowed = true;
    std::erase_if(pushes, [&](auto* push) { return !all_finite(values_of(*push, key, spare)); });
    if (pushes.empty() || !add_up(pushes, key, gradient, spare)) return;
  }
  Optimizer optimizer = terms.optimizer;
  if (compensates(terms, task.async_workers))
    optimizer = spread_momentum(optimizer, task.async_workers);
  task.shard_key->update(slot, optimizer, gradient.data());
}

// All entries of a task get the same values, so those are rounded and coded once.
void answer(ChunkTask& task, const ChunkScratch& scratch) {
  const ShardKey& key = *task.shard_key;
  const std::uint32_t slot = task.turn.chunk.slot;
  const DType type = task.terms().reply_type;
  std::span<const float> shared;
  for (RoundEntry* entry : task.entries) {
    ChunkRequest& request = entry->request;
    const RequestTerms& terms = *request.terms;
    if (terms.shared_source) {
      task.bytes_shared += request.pushed.values.size() * size_of(terms.source_type);
    }
    request.pushed = {};
    if (request.target != nullptr) {
      if (shared.empty()) {
        shared = read(key, slot, *entry, task.async_workers, scratch);
        if (type != DType::kFloat32) {
          const std::span<float> rounded = scratch.spare.first(shared.size());
          if (!round_to(shared, type, rounded)) require_fit_of_key(shared, terms, key);
          shared = rounded;
        }
      }
      store_chunk(shared, terms.target_type, request.target);
      task.bytes_shared += shared.size() * size_of(terms.target_type);
    } else if (terms.pulls && task.turn.whole_round && type != DType::kFloat32 &&
               !task.coded_reply.owner) {
      task.coded_reply = frame_of(key.weights(slot), terms, key);
    }
  }
}

}  // namespace

void run_task(ChunkTask& task, const ChunkScratch& scratch) {
  const RequestTerms& terms = task.terms();
  const std::span<const float> values = task.entries.front()->request.pushed.values;
  if (terms.initialises && terms.array != KeyArray::kValues) {
    task.shard_key->write_state(task.turn.chunk.slot, terms.array, terms.optimizer.rule, values);
  } else if (terms.initialises) {
    task.shard_key->assign(task.turn.chunk.slot, values, terms.step);
  } else if (terms.pushes) {
    update(task, scratch);
  }
  answer(task, scratch);
}

Payload read_frame(const ShardKey& key, std::uint32_t slot, RoundEntry& entry, int async_workers,
                   const ChunkScratch& scratch) {
  return frame_of(read(key, slot, entry, async_workers, scratch), *entry.request.terms, key);
}

}  // namespace paceline
