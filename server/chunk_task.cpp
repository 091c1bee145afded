#include "server/chunk_task.h"

#include <algorithm>
#include <array>
#include <memory>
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
bool add_up(Pushes pushes, int contributors, std::string_view key, std::span<float> gradient,
            std::span<float> spare) {
  const RequestTerms& first = *pushes.front()->terms;
  double total_weight = 0;
  for (const ChunkRequest* push : pushes) total_weight += push->terms->weight;
  const double divisor = first.mean ? total_weight : first.per_worker ? contributors : 1;
  const auto term_of = [&](const ChunkRequest& push) -> Term {
    const double weight = first.coding == Coding::kTwoBit ? 1 : push.terms->weight;
    const double share = weight / divisor;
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

void require_round_agrees(const ChunkTask& task) {
  for (const RoundEntry* entry : task.entries) {
    require_agreement(task.terms(), *entry->request.terms, task.shard_key->name());
  }
}

// Returns whether any push had values.
bool sum_pushes(const ChunkTask& task, std::span<float> gradient, const ChunkScratch& scratch) {
  const RequestTerms& terms = task.terms();
  const std::string_view key = task.shard_key->name();
  std::vector<const ChunkRequest*> pushes;
  pushes.reserve(task.entries.size());
  int contributors = 0;
  for (const RoundEntry* entry : task.entries) {
    contributors += entry->request.terms->contributors;
    if (entry->request.terms->weight > 0) pushes.push_back(&entry->request);
  }
  if (pushes.empty()) return false;
  const std::span<float> spare = scratch.spare.first(gradient.size());
  // Without an optimizer, values that are not finite pass, as in an all-reduce.
  const bool tolerant = terms.optimizer.rule == UpdateRule::kAssign ||
                        (terms.phase == Phase::kHold && terms.optimizer.skips_overflow);
  if (!add_up(pushes, contributors, key, gradient, spare) && !tolerant) {
    fail_nonfinite(pushes, key, spare);
  }
  return true;
}

// The same in memory of its own, or nothing.
Payload lasting_sum(const ChunkTask& task, const ChunkScratch& scratch) {
  const std::size_t count = task.shard_key->weights(task.turn.chunk.slot).size();
  const std::shared_ptr<float[]> memory(new float[count]);
  const std::span<float> gradient(memory.get(), count);
  return sum_pushes(task, gradient, scratch) ? Payload{gradient, memory} : Payload();
}

Optimizer optimizer_for(const ChunkTask& task) {
  const RequestTerms& terms = task.terms();
  if (!compensates(terms, task.async_workers)) return terms.optimizer;
  return spread_momentum(terms.optimizer, task.async_workers);
}

// How stale a held gradient is shows only when it is applied.
float factor_for(const ChunkTask& task) {
  return task.terms().factor * task.entries.front()->request.damping;
}

void end_hold(ChunkTask& task, const Optimizer& optimizer, float factor,
              const ChunkScratch& scratch) {
  const Payload sum = task.held->take(task.holder());
  if (task.phase() == Phase::kDiscard || sum.values.empty()) return;
  const std::span<float> gradient = scratch.gradient.first(sum.values.size());
  if (!weighted_sum(std::array{Term{sum.values.data(), factor}}, gradient) &&
      optimizer.rule != UpdateRule::kAssign) {
    fail("the gradient for key '{}' is not finite once it is unscaled, and was not applied.",
         task.shard_key->name());
  }
  task.shard_key->update(task.turn.chunk.slot, optimizer, gradient.data());
}

void update(ChunkTask& task, const ChunkScratch& scratch) {
  require_round_agrees(task);
  if (task.phase() == Phase::kHold)
    return task.held->put(task.holder(), lasting_sum(task, scratch));
  if (ends_hold(task.phase()))
    return end_hold(task, optimizer_for(task), factor_for(task), scratch);
  const std::uint32_t slot = task.turn.chunk.slot;
  const std::span<float> gradient = scratch.gradient.first(task.shard_key->weights(slot).size());
  if (sum_pushes(task, gradient, scratch)) {
    task.shard_key->update(slot, optimizer_for(task), gradient.data());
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
    add_count(*change.mutable_counts(), terms.worker, entry.applied);
    return;
  }
  require_round_agrees(task);
  *change.mutable_optimizer() = to_wire(optimizer_for(task));
  if (terms.phase != Phase::kAtOnce) {
    change.set_phase(static_cast<wire::Request::Phase>(terms.phase));
    change.set_holder(task.holder());
  }
  if (ends_hold(terms.phase)) {
    change.set_factor(factor_for(task));
  } else if (Payload sum = lasting_sum(task, scratch); !sum.values.empty()) {
    frames.push_back(std::move(sum));
  }
  for (const RoundEntry* entry : task.entries) {
    add_count(*change.mutable_counts(), entry->request.terms->worker, entry->pushes);
  }
}

void apply_change(ChunkTask& task, const ChunkScratch& scratch) {
  const wire::ChunkChange& change = task.change->header.change();
  const std::vector<Payload>& frames = task.change->payloads;
  if (task.phase() == Phase::kHold) {
    return task.held->put(task.holder(), frames.empty() ? Payload() : frames.front());
  }
  const Optimizer optimizer = from_wire(change.optimizer());
  if (ends_hold(task.phase())) return end_hold(task, optimizer, change.factor(), scratch);
  if (frames.empty()) return;
  const std::span<const float> values = frames.front().values;
  if (change.initialises()) {
    initialise(task, static_cast<KeyArray>(change.array()), optimizer.rule, change.step(), values);
  } else {
    task.shard_key->update(task.turn.chunk.slot, optimizer, values.data());
  }
}

// All entries of a task get the same values, so those are rounded and coded once.
void answer(ChunkTask& task, const ChunkScratch& scratch) {
  if (task.phase() == Phase::kHold) task.squares = task.held->squares(task.holder());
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
    apply_change(task, scratch);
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
