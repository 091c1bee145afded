#include "server/chunk_task.h"

#include <algorithm>
#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "common/base/error.h"
#include "common/protocol/wire_conversion.h"
#include "common/tensor/stored_chunk.h"
#include "common/tensor/update_kernels.h"
#include "server/outer/outer_step.h"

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

// Returns how to apply `gradient`, unless there is nothing to apply.
std::optional<Optimizer> sum_pushes(ChunkTask& task, std::span<float> gradient,
                                    const ChunkScratch& scratch) {
  const RequestTerms& terms = task.terms();
  const std::string_view key = task.shard_key->name();
  std::vector<const ChunkRequest*> pushes;
  pushes.reserve(task.entries.size());
  for (const RoundEntry* entry : task.entries) {
    require_agreement(terms, *entry->request.terms, key);
    if (entry->request.terms->weight > 0) pushes.push_back(&entry->request);
  }
  if (pushes.empty()) return std::nullopt;
  const std::span<float> spare = scratch.spare.first(gradient.size());
  // Without an optimizer, values that are not finite pass, as in an all-reduce.
  if (!add_up(pushes, key, gradient, spare) && terms.optimizer.rule != UpdateRule::kAssign) {
    if (!terms.optimizer.skips_overflow) fail_nonfinite(pushes, key, spare);
    task.overflowed = true;
    std::erase_if(pushes, [&](auto* push) { return !all_finite(values_of(*push, key, spare)); });
    if (pushes.empty() || !add_up(pushes, key, gradient, spare)) return std::nullopt;
  }
  if (!compensates(terms, task.async_workers)) return terms.optimizer;
  return spread_momentum(terms.optimizer, task.async_workers);
}

void update(ChunkTask& task, const ChunkScratch& scratch) {
  const std::uint32_t slot = task.turn.chunk.slot;
  const std::span<float> gradient = scratch.gradient.first(task.shard_key->weights(slot).size());
  if (const std::optional<Optimizer> optimizer = sum_pushes(task, gradient, scratch)) {
    task.shard_key->update(slot, *optimizer, gradient.data());
  }
}

void initialise(ChunkTask& task, KeyArray array, UpdateRule rule, std::uint64_t updates,
                std::span<const float> values) {
  if (array == KeyArray::kValues) {
    task.shard_key->assign(task.turn.chunk.slot, values, updates);
  } else {
    task.shard_key->write_state(task.turn.chunk.slot, array, rule, values);
  }
}

void release_pushes(ChunkTask& task) {
  for (RoundEntry* entry : task.entries) {
    ChunkRequest& request = entry->request;
    if (request.terms->shared_source) {
      task.bytes_shared += request.pushed.values.size() * size_of(request.terms->source_type);
    }
    request.pushed = {};
  }
}

void decide(ChunkTask& task, const ChunkScratch& scratch) {
  const RequestTerms& terms = task.terms();
  task.change = std::make_unique<LogEntry>();
  std::vector<Payload>& frames = task.change->payloads;
  wire::ChunkChange& change = *task.change->header.mutable_change();
  change.set_key(task.turn.chunk.key);
  change.set_slot(task.turn.chunk.slot);
  if (terms.initialises) {
    change.set_initialises(true);
    change.set_array(static_cast<wire::Request::Array>(terms.array));
    change.set_step(terms.step);
    *change.mutable_optimizer() = to_wire(terms.optimizer);
    const RoundEntry& entry = *task.entries.front();
    frames.push_back(terms.shared_source ? copy_payload(entry.request.pushed.values)
                                         : entry.request.pushed);
    add_count(*change.mutable_counts(), terms.worker, entry.applied, entry.overflowed);
    return;
  }
  const std::size_t count = task.shard_key->weights(task.turn.chunk.slot).size();
  const std::shared_ptr<float[]> memory(new float[count]);
  const std::span<float> gradient(memory.get(), count);
  if (const std::optional<Optimizer> optimizer = sum_pushes(task, gradient, scratch)) {
    *change.mutable_optimizer() = to_wire(*optimizer);
    frames.push_back({gradient, memory});
  }
  for (const RoundEntry* entry : task.entries) {
    add_count(*change.mutable_counts(), entry->request.terms->worker, entry->pushes,
              task.overflowed);
  }
}

void apply_change(ChunkTask& task) {
  const wire::ChunkChange& change = task.change->header.change();
  task.overflowed = !change.initialises() && !task.entries.empty() && task.entries[0]->overflowed;
  if (task.change->payloads.empty()) return;
  const std::span<const float> values = task.change->payloads.front().values;
  const Optimizer optimizer = from_wire(change.optimizer());
  if (change.initialises()) {
    initialise(task, static_cast<KeyArray>(change.array()), optimizer.rule, change.step(), values);
  } else {
    task.shard_key->update(task.turn.chunk.slot, optimizer, values.data());
  }
}

// All entries of a task get the same values, so those are rounded and coded once.
void answer(ChunkTask& task, const ChunkScratch& scratch) {
  const ShardKey& key = *task.shard_key;
  const std::uint32_t slot = task.turn.chunk.slot;
  const DType type = task.terms().reply_type;
  std::span<const float> shared;
  for (RoundEntry* entry : task.entries) {
    const ChunkRequest& request = entry->request;
    const RequestTerms& terms = *request.terms;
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
  if (task.part == ChunkTask::Part::kDecide) {
    decide(task, scratch);
  } else if (task.is_outer()) {
    task.coded_reply =
        apply_outer_change(*task.change, *task.shard_key, scratch.gradient, scratch.spare);
  } else if (task.part == ChunkTask::Part::kApply) {
    apply_change(task);
  } else if (const RequestTerms& terms = task.terms(); terms.initialises) {
    initialise(task, terms.array, terms.optimizer.rule, terms.step,
               task.entries.front()->request.pushed.values);
  } else if (terms.pushes) {
    update(task, scratch);
  }
  release_pushes(task);
  if (task.part != ChunkTask::Part::kDecide && !task.entries.empty()) answer(task, scratch);
}

Payload read_frame(const ShardKey& key, std::uint32_t slot, RoundEntry& entry, int async_workers,
                   const ChunkScratch& scratch) {
  return frame_of(read(key, slot, entry, async_workers, scratch), *entry.request.terms, key);
}

}  // namespace paceline
