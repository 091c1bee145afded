#include "worker/kvstore/exchange/host_rounds.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <tuple>

#include "common/base/error.h"
#include "common/protocol/wire_conversion.h"
#include "worker/kvstore/exchange/relay.h"

namespace paceline {
namespace {

// Each piece costs two messages for every peer.
constexpr std::uint64_t kFewestChunksInPiece = 4;
// A push takes under 200 bytes of a message.
constexpr std::size_t kMostItemsInMessage = 64;
constexpr std::size_t kSquaresInItem = 16;

}  // namespace

HostRounds::HostRounds(const wire::Welcome& welcome) {
  for (const wire::HostPeer& peer : welcome.host_peers()) {
    peers_.push_back({.rank = peer.rank()});
  }
  self_ = index_of(welcome.rank());
}

std::size_t HostRounds::index_of(std::uint32_t rank) const {
  const auto found = std::ranges::find(peers_, rank, &Peer::rank);
  if (found == peers_.end()) fail("worker {} is not on this host", rank);
  return found - peers_.begin();
}

HostRounds::Slice& HostRounds::slice_at(SliceId id) {
  if (id.key >= slices_.size()) fail("key number {} was never initialised", id.key);
  if (id.index >= slices_[id.key].size()) fail("key number {} has no slice {}", id.key, id.index);
  return slices_[id.key][id.index];
}

void HostRounds::declare(const wire::Declaration& declaration) {
  for (const wire::Key& declared : declaration.keys()) {
    const std::uint32_t number = layout_.add_key(element_count(layout_of(declared).shape));
    std::vector<Slice>& slices = slices_.emplace_back();
    for (std::uint32_t index = 0; index < count_slices(layout_.elements(number)); ++index) {
      const std::uint64_t elements = slice_extent(layout_.elements(number), index).count;
      const std::uint64_t chunks = (elements + kChunkElements - 1) / kChunkElements;
      slices.push_back({declared.name(), {number, index}, chunks, assign_pieces(elements, chunks)});
    }
  }
}

// To the peers that relay the least so far.
std::vector<std::size_t> HostRounds::assign_pieces(std::uint64_t elements, std::uint64_t chunks) {
  std::vector<std::size_t> relayers(peers_.size());
  std::iota(relayers.begin(), relayers.end(), 0);
  std::ranges::stable_sort(relayers, {}, [&](std::size_t i) { return peers_[i].load; });
  relayers.resize(std::clamp<std::uint64_t>(chunks / kFewestChunksInPiece, 1, peers_.size()));
  for (const std::size_t i : relayers) peers_[i].load += elements / relayers.size();
  return relayers;
}

void HostRounds::attach(std::uint32_t rank, std::uint32_t segment, std::span<std::byte> memory) {
  Peer& peer = peers_[index_of(rank)];
  if (segment + 1 == peer.segments.size()) peer.segments.pop_back();
  if (segment != peer.segments.size()) fail("segments came out of order");
  peer.segments.push_back(memory);
}

wire::ToHostPeer& HostRounds::message_for(std::size_t peer, std::size_t items) {
  auto& messages = peers_[peer].messages;
  if (messages.empty() || peers_[peer].items + items > kMostItemsInMessage) {
    messages.emplace_back().set_worker(peers_[self_].rank);
    peers_[peer].items = 0;
  }
  peers_[peer].items += items;
  return messages.back();
}

std::optional<wire::ToHostPeer> HostRounds::next_message(std::uint32_t rank) {
  auto& messages = peers_[index_of(rank)].messages;
  if (messages.empty()) return std::nullopt;
  wire::ToHostPeer message = std::move(messages.front());
  messages.pop_front();
  return message;
}

void HostRounds::start(const Transfer& transfer) {
  Slice& slice = slice_at(transfer.id());
  const Buffers& buffers = transfer.buffers;
  if (!transfer.request.pushes()) {
    // The client counts only the pushes that it has relayed.
    KeyRequest counted = transfer.request;
    counted.step = counted.step.value_or(slice.finished.pushes);
    return transfers_.push_back({counted, buffers, transfer.slice});
  }
  invariant(!slice.own && buffers.spare.data != nullptr, "the slice cannot start a push");
  slice.own.emplace(transfer);
  slice.awaited = slice.relayers;
  ++pushing_[slice.id.key];
  wire::Request request;
  transfer.request.describe(slice.finished, request);
  request.set_slice(transfer.slice);
  if (transfer.request.has_values()) buffers.source.describe(*request.mutable_source());
  if (transfer.request.pulls()) buffers.target.describe(*request.mutable_target());
  for (const std::size_t relayer : slice.relayers) {
    if (relayer == self_) {
      const int rank = static_cast<int>(peers_[self_].rank);
      record(slice, self_, {read_terms(request, rank), buffers.source.data, buffers.target.data});
    } else {
      *message_for(relayer).add_pushes() = request;
    }
  }
  require_round_can_end(slice);
}

HostRounds::Push HostRounds::read_push(const wire::Request& request, const Peer& sender) const {
  const std::uint64_t elements = layout_.elements(request.key());
  Push push{read_terms(request, static_cast<int>(sender.rank))};
  if (push.terms.weight > 0) push.source = locate(request.source(), elements, sender.segments);
  if (push.terms.pulls) push.target = locate(request.target(), elements, sender.segments);
  return push;
}

void HostRounds::receive(const wire::ToHostPeer& message) {
  const std::size_t sender = index_of(message.worker());
  for (const wire::ToHostPeer::Relayed& relayed : message.relayed()) {
    Slice& slice = slice_at({relayed.key(), relayed.slice()});
    take_squares(slice, relayed);
    on_relayed(slice, sender);
  }
  for (const wire::Request& request : message.pushes()) {
    Slice& slice = slice_at({request.key(), request.slice()});
    record(slice, sender, read_push(request, peers_[sender]));
    require_round_can_end(slice);
  }
  if (!message.leaving()) return;
  peers_[sender].left = true;
  for (const std::vector<Slice>& slices : slices_) {
    for (const Slice& slice : slices) require_round_can_end(slice);
  }
}

void HostRounds::record(Slice& slice, std::size_t peer, const Push& push) {
  slice.pushes.resize(peers_.size());
  if (slice.pushes[peer] || std::ranges::count(slice.relayers, self_) == 0) {
    fail("worker {} pushed key '{}' out of turn", peers_[peer].rank, slice.name);
  }
  slice.pushes[peer] = push;
  if (!std::ranges::all_of(slice.pushes, &std::optional<Push>::has_value)) return;
  for (const std::optional<Push>& other : slice.pushes) {
    require_agreement(slice.pushes.front()->terms, other->terms, slice.name);
  }
  transfers_.push_back(combine(slice));
  slice.pushes.clear();
}

std::pair<std::uint32_t, std::uint32_t> HostRounds::own_piece(const Slice& slice) const {
  const std::uint64_t piece = std::ranges::find(slice.relayers, self_) - slice.relayers.begin();
  const auto start_of = [&](std::uint64_t number) {
    return static_cast<std::uint32_t>(std::uint64_t{slice.id.index} * kSliceChunks +
                                      slice.chunks * number / slice.relayers.size());
  };
  return {start_of(piece), start_of(piece + 1)};
}

// The host acts as one worker. For a mean it sends its own, so that 16 bits can hold it.
Transfer HostRounds::combine(const Slice& slice) const {
  KeyRequest request = slice.own->request;
  Buffers buffers = slice.own->buffers;
  const auto relay = std::make_shared<Relay>();
  std::tie(relay->first_chunk, relay->end_chunk) = own_piece(slice);
  relay->stands_in_for = static_cast<std::uint32_t>(peers_.size() - 1);
  relay->must_be_finite =
      request.optimizer.rule != UpdateRule::kAssign && !request.optimizer.skips_overflow;
  relay->sum = buffers.spare.data;
  buffers.source = {buffers.spare.data, buffers.spare.address};

  double weight = 0;
  for (const std::optional<Push>& push : slice.pushes) weight += push->terms.weight;
  const bool averages = request.mean && request.coding != Coding::kTwoBit;
  for (std::size_t i = 0; i < slice.pushes.size(); ++i) {
    const Push& push = *slice.pushes[i];
    request.priority = std::max(request.priority, push.terms.priority);
    if (push.target != nullptr && i != self_) {
      relay->targets.push_back({.data = push.target, .type = push.terms.target_type});
    }
    if (push.terms.weight == 0) continue;
    const auto factor = static_cast<float>(push.terms.weight / (averages ? weight : 1));
    relay->sources.push_back({push.source, push.terms.source_type, factor, push.terms.worker});
  }
  // The others may want more bits of the reply than this worker does.
  if (buffers.target.type != DType::kFloat32) relay->targets.push_back(buffers.target);
  buffers.target.type = DType::kFloat32;
  request.weight = request.mean || weight == 0 ? weight : 1;
  if (!request.pulls() && !relay->targets.empty()) {
    request.kind = wire::Request::PUSH_PULL;
    buffers.target = buffers.spare;
  }
  return {request, std::move(buffers), slice.id.index, relay};
}

void HostRounds::on_answered(SliceId id) {
  Slice& slice = slice_at(id);
  if (!slice.own) return finished_.push_back(id);
  const auto [first, end] = own_piece(slice);
  std::span<const double> squares;
  if (slice.own->request.phase == Phase::kHold) {
    squares = {slice.own->buffers.squares.get() + first, end - first};
  }
  for (std::size_t i = 0; i < peers_.size(); ++i) {
    if (i == self_) continue;
    wire::ToHostPeer::Relayed& relayed =
        *message_for(i, 1 + squares.size() / kSquaresInItem).add_relayed();
    relayed.set_key(id.key);
    relayed.set_slice(id.index);
    relayed.set_first_chunk(first);
    relayed.mutable_squares()->Add(squares.begin(), squares.end());
  }
  on_relayed(slice, self_);
}

void HostRounds::take_squares(const Slice& slice, const wire::ToHostPeer::Relayed& relayed) const {
  if (relayed.squares().empty()) return;
  if (!slice.own || slice.own->request.phase != Phase::kHold ||
      std::uint64_t{relayed.first_chunk()} + relayed.squares_size() >
          layout_.chunks(slice.id.key)) {
    fail("a worker on this host sent squares that do not fit key '{}'", slice.name);
  }
  std::ranges::copy(relayed.squares(), slice.own->buffers.squares.get() + relayed.first_chunk());
}

void HostRounds::on_relayed(Slice& slice, std::size_t peer) {
  if (std::erase(slice.awaited, peer) == 0) {
    fail("worker {} answered for key '{}' out of turn", peers_[peer].rank, slice.name);
  }
  if (!slice.awaited.empty()) return;
  finished_.push_back(slice.id);
  slice.finished.add(slice.own->request.phase);
  slice.own.reset();
  if (--pushing_.at(slice.id.key) == 0) pushing_.erase(slice.id.key);
}

void HostRounds::leave() {
  for (std::size_t i = 0; i < peers_.size(); ++i) {
    if (i != self_) message_for(i).set_leaving(true);
  }
}

void HostRounds::require_round_can_end(const Slice& slice) const {
  for (std::size_t i = 0; i < peers_.size(); ++i) {
    const bool missed = !slice.pushes.empty() && !slice.pushes[i];
    if (!peers_[i].left || (!missed && std::ranges::count(slice.awaited, i) == 0)) continue;
    throw Error(missing_push_message(peers_[i].rank, slice.name, slice.finished.pushes + 1));
  }
}

}  // namespace paceline
