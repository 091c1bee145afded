#include "scheduler/job/barrier.h"

#include <algorithm>
#include <string>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/packet.h"
#include "common/protocol/wire_conversion.h"

namespace paceline {
namespace {

// What a worker came for, as lines that can be compared and shown.
std::vector<std::string> claims(const wire::Barrier& message) {
  std::vector<std::string> lines;
  for (const wire::Key& key : message.declaration().keys()) {
    lines.push_back("initialises key " + describe(key));
  }
  for (const wire::Setting& setting : message.description().settings()) {
    if (!setting.local())
      lines.push_back(fmt::format("has {}: {}", setting.name(), setting.value()));
  }
  if (const auto& local = message.description().local_steps(); local.period() > 0)
    lines.push_back(fmt::format("takes {} local steps, in {}", local.period(), local.wire_type()));
  lines.emplace_back(message.has_declaration() ? "initialises no more keys" : "is at a barrier");
  lines.push_back("sends " + message.coding());
  lines.emplace_back(message.zeros() ? "gives the keys no values" : "gives the keys values");
  lines.push_back(fmt::format("has chunk layout {:016x}", message.declaration().layout()));
  return lines;
}

}  // namespace

std::optional<Disagreement> compare(const wire::Barrier& first, const wire::Barrier& second) {
  if (first.SerializeAsString() == second.SerializeAsString()) return std::nullopt;
  const auto theirs = claims(first);
  const auto ours = claims(second);
  const auto [one, other] = std::ranges::mismatch(theirs, ours);
  if (one == theirs.end() || other == ours.end()) return std::nullopt;
  return Disagreement{*one, *other};
}

Barrier::Barrier(int workers) {
  for (int rank = 0; rank < workers; ++rank) add(rank);
}

std::optional<wire::Barrier> Barrier::arrive(int worker, const std::string& host,
                                             const wire::Barrier& message) {
  const std::string name = fmt::format("{} ({})", worker, host);
  if (holds(worker)) fail<StrayMessage>("it is already at a barrier");
  if (const auto difference = open() ? compare(reference_, message) : std::nullopt) {
    fail("workers disagree.\n  Worker {} {}, but\n  worker {} {}.", reference_worker_,
         difference->first, name, difference->second);
  }
  if (!open() || worker < *arrived_.begin()) {
    reference_ = message;
    reference_worker_ = name;
  }
  arrived_.insert(worker);
  return end_if_complete();
}

std::optional<wire::Barrier> Barrier::remove(int worker) {
  awaited_.erase(worker);
  arrived_.erase(worker);
  return end_if_complete();
}

std::optional<wire::Barrier> Barrier::end_if_complete() {
  if (!open() || arrived_.size() < awaited_.size()) return std::nullopt;
  arrived_.clear();
  return std::move(reference_);
}

}  // namespace paceline
