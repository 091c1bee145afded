#include "server/outer/outer_rounds.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "common/base/error.h"
#include "server/outer/outer_step.h"

namespace paceline {
namespace {

// A worker that has missed more rounds than this gets the whole values. Fetching those takes as
// long as 7.8 changes in int4, so with fewer a joiner on a busy link would never catch up.
constexpr std::size_t kChangesUnderQuorum = 8;

// Backups get the mean in place of the pushes, if that is smaller. The result is the same.
void shorten(LogEntry& entry, std::size_t elements) {
  if (entry.payloads.empty() ||
      entry.payloads.size() * entry.payloads.front().values.size() <= elements) {
    return;
  }
  const auto mean = std::make_shared<std::vector<float>>(elements);
  std::vector<float> spare(elements);
  outer_mean(entry, *mean, spare);
  entry.payloads = {{*mean, mean}};
  entry.header.mutable_change()->mutable_outer()->clear_shares();
}

}  // namespace

OuterRounds::OuterRounds(const Parts& parts, bool has_quorum)
    : parts_(parts), has_quorum_(has_quorum), replies_(has_quorum ? kChangesUnderQuorum : 1) {}

void OuterRounds::receive(Packet<wire::ToServer>& packet) {
  const std::uint32_t rank = packet.header.worker();
  std::span<Payload> frames = packet.payloads;
  for (const wire::OuterRequest& request : packet.header.outer()) {
    const auto kind = request.kind();
    if (!wire::OuterRequest::Kind_IsValid(kind)) fail("unknown request {}", static_cast<int>(kind));
    if (kind > wire::OuterRequest::FETCH && !has_quorum_) fail("this job's rounds have no quorum");
    if (kind == wire::OuterRequest::PUSH) {
      if (parts_.workers->find(rank)->joining) fail("it pushed before it entered the job");
      check_outer_rule(request.rule());
      if (!std::isfinite(request.weight()) || request.weight() < 0 ||
          std::isnan(request.fraction()) || request.fraction() < 0 || request.fraction() > 1) {
        fail("a weight of {} for {} of a period", request.weight(), request.fraction());
      }
      if (has_quorum_ && request.has_turn()) replies_.note_turn(rank, request.turn());
    }
    for (const auto& named : request.chunks()) record(rank, request, named, frames);
  }
  if (!frames.empty()) fail("{} frames belong to no chunk", frames.size());
}

void OuterRounds::record(std::uint32_t rank, const wire::OuterRequest& request,
                         const wire::OuterRequest::Chunk& named, std::span<Payload>& frames) {
  if (named.key() >= parts_.keys->size()) fail("key {} was never initialised", named.key());
  const ShardKey& key = (*parts_.keys)[named.key()];
  const ChunkId chunk{named.key(), key.slot_of(named.chunk())};
  const auto version = named.has_version() ? std::optional(named.version()) : std::nullopt;
  if (request.kind() == wire::OuterRequest::FETCH)
    return replies_.answer(rank, {chunk, version, named.checksum()});
  if (request.kind() != wire::OuterRequest::PUSH) {
    Round& round = rounds_[{chunk.key, chunk.slot}];
    const auto push = round.open.find(rank);
    if (push == round.open.end()) return;
    push->second.due = true;
    if (request.kind() == wire::OuterRequest::INSIST || is_complete(round)) close(chunk, round);
    return;
  }
  Push push{named.pushes() + 1, version, request.weight(), request.fraction()};
  if (push.weight > 0) {
    const auto coding = static_cast<Coding>(request.rule().coding());
    if (frames.empty() ||
        frames.front().values.size() != coded_words(coding, key.weights(chunk.slot).size())) {
      fail("a frame is missing or has the wrong size");
    }
    push.frame = std::move(frames.front());
    frames = frames.subspan(1);
  }
  join(rank, chunk, request.rule(), std::move(push));
}

void OuterRounds::join(std::uint32_t rank, ChunkId chunk, const wire::OuterRule& rule, Push push) {
  const std::uint64_t applied = parts_.rounds->entry(chunk, rank).applied;
  // An earlier primary has applied it, and its answer was lost.
  if (push.number == applied) return replies_.answer(rank, {chunk, push.version});
  Round& round = rounds_[{chunk.key, chunk.slot}];
  const std::string& name = (*parts_.keys)[chunk.key].name();
  if (push.number != applied + 1 || round.open.contains(rank) || round.logged.contains(rank))
    fail("its request for key '{}' is out of turn", name);
  if (round.open.empty()) {
    round.rule = rule;
  } else if (rule.SerializeAsString() != round.rule.SerializeAsString()) {
    fail(
        "it and worker {} disagree on the next round of key '{}'.\n  With local steps, all workers "
        "must synchronize and restart at the same points.",
        round.open.begin()->first, name);
  }
  parts_.totals->add_pushes(1, parts_.rounds->note_push(chunk));
  round.open.emplace(rank, std::move(push));
  if (is_complete(round)) close(chunk, round);
}

// Pushes that have missed a round are never a majority, so they get no outer step of their own.
bool OuterRounds::is_complete(const Round& round) const {
  if (!has_quorum_) return std::ssize(round.open) >= parts_.workers->members();
  const auto due =
      std::ranges::count_if(round.open, [](const auto& each) { return each.second.due; });
  const int active = parts_.workers->active();
  return std::ssize(round.open) >= active || 2 * due > active;
}

void OuterRounds::close(ChunkId chunk, Round& round) {
  LogEntry entry;
  entry.header.set_generation(parts_.stamp->generation());
  wire::ChunkChange& change = *entry.header.mutable_change();
  change.set_key(chunk.key);
  change.set_slot(chunk.slot);
  wire::OuterChange& outer = *change.mutable_outer();
  *outer.mutable_rule() = round.rule;
  double total = 0;
  for (const auto& [rank, push] : round.open) total += push.weight;
  for (auto& [rank, push] : round.open) {
    add_count(*change.mutable_counts(), rank, push.number);
    if (push.weight == 0) continue;
    outer.set_fraction(std::max(outer.fraction(), push.fraction));
    outer.add_shares(static_cast<float>(push.weight / total));
    entry.payloads.push_back(std::exchange(push.frame, {}));
  }
  round.logged.merge(round.open);
  if (parts_.log->has_backups())
    shorten(entry, (*parts_.keys)[chunk.key].weights(chunk.slot).size());
  parts_.log->offer(0, std::move(entry));
}

void OuterRounds::on_applied(const LogEntry& entry, Payload change) {
  const ChunkId chunk = chunk_of(entry.header.change());
  if (!entry.payloads.empty())
    replies_.note_update(chunk, (*parts_.keys)[chunk.key], std::move(change));
  const auto round = rounds_.find({chunk.key, chunk.slot});
  if (round == rounds_.end()) return;
  for (const std::uint32_t rank : entry.header.change().counts().workers()) {
    if (const auto push = round->second.logged.extract(rank))
      replies_.answer(rank, {chunk, push.mapped().version});
  }
}

void OuterRounds::drop(std::uint32_t rank) {
  for (auto& [place, round] : rounds_) {
    round.open.erase(rank);
    round.logged.erase(rank);
  }
  replies_.drop(rank);
}

void OuterRounds::close_complete() {
  for (auto& [place, round] : rounds_) {
    if (!round.open.empty() && is_complete(round)) close({place.first, place.second}, round);
  }
}

void OuterRounds::forget_requests() {
  rounds_.clear();
  replies_.forget_requests();
}

std::optional<Rounds::Open> OuterRounds::find_open() const {
  if (has_quorum_) return std::nullopt;
  for (const auto& [place, round] : rounds_) {
    if (!round.open.empty()) return Rounds::Open{place.first, round.open.begin()->second.number};
  }
  return std::nullopt;
}

std::size_t OuterRounds::pending() const {
  std::size_t count = replies_.pending();
  for (const auto& [place, round] : rounds_) count += round.open.size() + round.logged.size();
  return count;
}

}  // namespace paceline
