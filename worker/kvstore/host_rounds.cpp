#include "worker/kvstore/host_rounds.h"

#include <algorithm>
#include <memory>
#include <numeric>

#include "common/error.h"
#include "common/wire_conversion.h"
#include "worker/kvstore/relay.h"

namespace paceline {
namespace {

// Each piece costs two notes for every neighbour.
constexpr std::uint64_t kFewestChunksInPiece = 4;
// A push takes under 200 bytes of a note.
constexpr int kMostItemsInNote = 64;

}  // namespace

HostRounds::HostRounds(const wire::Welcome& welcome) {
  for (const wire::Neighbour& neighbour : welcome.neighbours()) {
    neighbours_.push_back({.rank = neighbour.rank()});
  }
  self_ = place_of(welcome.rank());
}

std::size_t HostRounds::place_of(std::uint32_t rank) const {
  const auto found = std::ranges::find(neighbours_, rank, &Neighbour::rank);
  if (found == neighbours_.end()) fail("worker {} is not on this host", rank);
  return found - neighbours_.begin();
}

HostRounds::Key& HostRounds::key_at(std::uint32_t number) {
  if (number >= keys_.size()) fail("key number {} was never initialised", number);
  return keys_[number];
}

void HostRounds::declare(const wire::Declaration& declaration) {
  for (const wire::Key& declared : declaration.keys()) {
    const std::uint32_t number = layout_.add_key(element_count(layout_of(declared).shape));
    Key& key = keys_.emplace_back(Key{declared.name(), number});
    key.relayers.resize(neighbours_.size());
    std::iota(key.relayers.begin(), key.relayers.end(), 0);
    std::ranges::stable_sort(key.relayers, {}, [&](std::size_t i) { return neighbours_[i].load; });
    key.relayers.resize(std::clamp<std::uint64_t>(layout_.chunks(number) / kFewestChunksInPiece, 1,
                                                  neighbours_.size()));
    const std::uint64_t piece = layout_.elements(number) / key.relayers.size();
    for (const std::size_t i : key.relayers) neighbours_[i].load += piece;
  }
}

void HostRounds::attach(std::uint32_t rank, std::uint32_t segment, std::span<std::byte> memory) {
  Neighbour& neighbour = neighbours_[place_of(rank)];
  if (segment + 1 == neighbour.segments.size()) neighbour.segments.pop_back();
  if (segment != neighbour.segments.size()) fail("segments came out of order");
  neighbour.segments.push_back(memory);
}

wire::ToNeighbour& HostRounds::note_for(std::size_t neighbour) {
  auto& notes = neighbours_[neighbour].notes;
  if (notes.empty() ||
      notes.back().pushes_size() + notes.back().relayed_size() >= kMostItemsInNote) {
    notes.emplace_back().set_worker(neighbours_[self_].rank);
  }
  return notes.back();
}

std::optional<wire::ToNeighbour> HostRounds::next_note(std::uint32_t rank) {
  auto& notes = neighbours_[place_of(rank)].notes;
  if (notes.empty()) return std::nullopt;
  wire::ToNeighbour note = std::move(notes.front());
  notes.pop_front();
  return note;
}

void HostRounds::start(const Transfer& transfer) {
  Key& key = key_at(transfer.key);
  if (!transfer.pushes()) {
    // The client counts only the pushes that it has relayed.
    transfers_.emplace_back(transfer).step = transfer.step.value_or(key.rounds);
    return;
  }
  invariant(!key.own && transfer.spare != nullptr, "the key cannot start a push");
  key.own = transfer;
  key.awaited = key.relayers;
  ++in_flight_;
  wire::Request request;
  transfer.describe(key.rounds, request);
  if (transfer.has_values()) transfer.source_place.value().describe(*request.mutable_source());
  if (transfer.pulls()) transfer.target_place.value().describe(*request.mutable_target());
  for (const std::size_t relayer : key.relayers) {
    if (relayer == self_) {
      record(key, self_,
             {read_terms(request, static_cast<int>(neighbours_[self_].rank)), transfer.source,
              transfer.target});
    } else {
      *note_for(relayer).add_pushes() = request;
    }
  }
  require_round_can_end(key);
}

HostRounds::Push HostRounds::read_push(const wire::Request& request,
                                       const Neighbour& sender) const {
  const std::uint64_t elements = layout_.elements(request.key());
  Push push{read_terms(request, static_cast<int>(sender.rank))};
  if (push.terms.weight > 0) push.source = locate(request.source(), elements, sender.segments);
  if (push.terms.pulls) push.target = locate(request.target(), elements, sender.segments);
  return push;
}

void HostRounds::receive(const wire::ToNeighbour& note) {
  const std::size_t sender = place_of(note.worker());
  for (const wire::ToNeighbour::Relayed& relayed : note.relayed()) {
    note_relayed(key_at(relayed.key()), sender, relayed.overflowed());
  }
  for (const wire::Request& request : note.pushes()) {
    Key& key = key_at(request.key());
    record(key, sender, read_push(request, neighbours_[sender]));
    require_round_can_end(key);
  }
  if (!note.leaving()) return;
  neighbours_[sender].left = true;
  for (const Key& key : keys_) require_round_can_end(key);
}

void HostRounds::record(Key& key, std::size_t neighbour, const Push& push) {
  key.pushes.resize(neighbours_.size());
  if (key.pushes[neighbour] || std::ranges::count(key.relayers, self_) == 0) {
    fail("worker {} pushed key '{}' out of turn", neighbours_[neighbour].rank, key.name);
  }
  key.pushes[neighbour] = push;
  if (!std::ranges::all_of(key.pushes, &std::optional<Push>::has_value)) return;
  for (const std::optional<Push>& other : key.pushes) {
    require_agreement(key.pushes.front()->terms, other->terms, key.name);
  }
  transfers_.push_back(combine(key));
  key.pushes.clear();
}

// The host acts as one worker. For a mean it sends its own, so that 16 bits can hold it.
Transfer HostRounds::combine(Key& key) const {
  Transfer transfer = *key.own;
  const auto relay = std::make_shared<Relay>();
  const std::uint64_t chunks = layout_.chunks(key.number);
  const std::uint64_t piece = std::ranges::find(key.relayers, self_) - key.relayers.begin();
  relay->first_chunk = static_cast<std::uint32_t>(chunks * piece / key.relayers.size());
  relay->end_chunk = static_cast<std::uint32_t>(chunks * (piece + 1) / key.relayers.size());
  relay->stands_in_for = static_cast<std::uint32_t>(neighbours_.size() - 1);
  relay->must_be_finite =
      transfer.optimizer.rule != UpdateRule::kAssign && !transfer.optimizer.skips_overflow;
  transfer.source = relay->sum = transfer.spare;
  transfer.source_place = transfer.spare_place;

  double weight = 0;
  for (const std::optional<Push>& push : key.pushes) weight += push->terms.weight;
  const bool averages = transfer.mean && transfer.coding != Coding::kTwoBit;
  for (std::size_t i = 0; i < key.pushes.size(); ++i) {
    const Push& push = *key.pushes[i];
    transfer.priority = std::max(transfer.priority, push.terms.priority);
    if (push.target != nullptr && i != self_) relay->targets.push_back(push.target);
    if (push.terms.weight == 0) continue;
    relay->terms.push_back(
        {push.source, static_cast<float>(push.terms.weight / (averages ? weight : 1))});
    relay->ranks.push_back(push.terms.worker);
  }
  transfer.weight = transfer.mean || weight == 0 ? weight : 1;
  transfer.gain = transfer.unscale;
  if (!transfer.pulls() && !relay->targets.empty()) {
    transfer.kind = wire::Request::PUSH_PULL;
    transfer.target = transfer.spare;
    transfer.target_place = transfer.spare_place;
  }
  transfer.overflowed = key.overflowed = std::make_shared<std::atomic<bool>>();
  transfer.relay = relay;
  return transfer;
}

void HostRounds::answered(std::uint32_t number) {
  Key& key = key_at(number);
  if (!key.own) return finished_.push_back(number);
  for (std::size_t i = 0; i < neighbours_.size(); ++i) {
    if (i == self_) continue;
    wire::ToNeighbour::Relayed& relayed = *note_for(i).add_relayed();
    relayed.set_key(number);
    relayed.set_overflowed(*key.overflowed);
  }
  note_relayed(key, self_, *key.overflowed);
}

void HostRounds::note_relayed(Key& key, std::size_t neighbour, bool overflowed) {
  if (std::erase(key.awaited, neighbour) == 0) {
    fail("worker {} answered for key '{}' out of turn", neighbours_[neighbour].rank, key.name);
  }
  if (overflowed && key.own->overflowed) *key.own->overflowed = true;
  if (!key.awaited.empty()) return;
  finished_.push_back(key.number);
  key.own.reset();
  ++key.rounds;
  --in_flight_;
}

void HostRounds::leave() {
  for (std::size_t i = 0; i < neighbours_.size(); ++i) {
    if (i != self_) note_for(i).set_leaving(true);
  }
}

void HostRounds::require_round_can_end(const Key& key) const {
  for (std::size_t i = 0; i < neighbours_.size(); ++i) {
    const bool missed = !key.pushes.empty() && !key.pushes[i];
    if (!neighbours_[i].left || (!missed && std::ranges::count(key.awaited, i) == 0)) continue;
    throw Error(missing_push_message(neighbours_[i].rank, key.name, key.rounds + 1));
  }
}

}  // namespace paceline
