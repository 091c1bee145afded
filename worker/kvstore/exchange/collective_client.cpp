#include "worker/kvstore/exchange/collective_client.h"

#include <utility>

#include "common/base/error.h"
#include "common/files/crc32c.h"
#include "common/protocol/byte_frames.h"

namespace paceline {
namespace {

constexpr std::uint64_t kWindowPieces = CollectiveClient::kWindowBytes / kBroadcastPieceBytes;

std::span<std::byte> piece_of(std::span<std::byte> buffer, std::uint64_t piece) {
  const Extent extent = piece_extent(buffer.size(), piece);
  return buffer.subspan(extent.offset, extent.count);
}

}  // namespace

std::uint64_t CollectiveClient::start(wire::Collective call, std::span<std::byte> buffer) {
  call.set_bytes(buffer.size());
  return add({.request = std::move(call), .buffer = buffer});
}

std::uint64_t CollectiveClient::start(wire::Collective call, RowsToSum rows) {
  RowSumCall rounds(std::move(rows), call.rows().width(), static_cast<int>(servers_.size()));
  return add({.request = std::move(call), .rows = std::move(rounds)});
}

std::uint64_t CollectiveClient::add(Call call) {
  call.number = started_;
  std::deque<Call>& calls = calls_[call.request.name()];
  calls.push_back(std::move(call));
  if (calls.size() == 1) open(calls.front());
  return started_++;
}

// An opening round never waits for room, since workers may make their calls in different orders. A
// root that has none sends pieces instead, once all the others have come to the call.
void CollectiveClient::open(Call& call) {
  if (call.rows) {
    for (Server& server : servers_) push(server, {&call, 0});
    return;
  }
  const std::uint64_t bytes = call.buffer.size();
  const bool fits = bytes <= kMostOpeningBytes && opening_bytes_ + bytes <= kWindowBytes;
  call.opens_with_values = call.is_root() ? fits : call.sends();
  if (call.is_root() && fits) opening_bytes_ += bytes;
  queue(call, 0);
}

void CollectiveClient::queue(Call& call, std::uint64_t piece) {
  const std::uint64_t first = crc32c(std::as_bytes(std::span(call.request.name())));
  push(servers_[(first + piece) % servers_.size()], {&call, piece});
}

void CollectiveClient::push(Server& server, const Round& round) {
  server.queue.push(round.piece == 0 ? 1 : 0, round);
}

void CollectiveClient::begin_epoch(int server) {
  for (const auto& [serial, round] : servers_[server].unanswered) {
    if (round.call->awaited.erase({server, round.piece}) > 0) push(servers_[server], round);
  }
}

// A root's calls share its window. Any other has a window of its own, so that whichever pieces a
// root sends first are asked for.
void CollectiveClient::queue_pieces(Call& call) {
  while (!call.is_root() && call.queued < std::min(call.pieces, call.answered + kWindowPieces)) {
    queue(call, ++call.queued);
  }
  for (; !streaming_.empty() && pieces_out_ < kWindowPieces; ++pieces_out_) {
    Call& first = *streaming_.front();
    queue(first, ++first.queued);
    if (first.queued == first.pieces) streaming_.pop_front();
  }
}

std::optional<Packet<wire::ToServer>> CollectiveClient::next_request(int server) {
  Server& peer = servers_[server];
  if (peer.queue.empty()) return std::nullopt;
  auto [call, piece, serial] = peer.queue.top();
  peer.queue.pop();
  if (serial == 0) serial = ++peer.serials;
  call->awaited[{server, piece}] = serial;
  Packet<wire::ToServer> packet;
  wire::Collective& request = *packet.header.mutable_collective() = call->request;
  request.set_piece(piece);
  if (with_backups_) {
    peer.unanswered[serial] = {call, piece, serial};
    request.set_serial(serial);
    for (const auto& [other, round] : peer.unanswered) request.add_unanswered(other);
  }
  if (call->rows) {
    packet.payloads = call->rows->fill(server, piece, *request.mutable_rows());
  } else if (piece == 0 ? call->opens_with_values : call->is_root()) {
    packet.payloads = to_frames(piece_of(call->buffer, piece));
  }
  return packet;
}

void CollectiveClient::on_opened(Call& call, bool had_values) {
  if (call.is_root() && call.opens_with_values) opening_bytes_ -= call.buffer.size();
  if (had_values || call.opens_with_values || call.root_lost) return;
  call.pieces = count_pieces(call.buffer.size());
  if (call.is_root() && call.pieces > 0) streaming_.push_back(&call);
}

bool CollectiveClient::take_bytes(Call& call, int server, const Packet<wire::ToWorker>& packet) {
  const wire::Collective& answer = packet.header.collective();
  const std::uint64_t piece = answer.piece();
  const std::span<std::byte> room = piece_of(call.buffer, piece);
  const bool needs_values = !call.is_root() && !answer.root_lost() && (piece > 0 || call.sends());
  if (needs_values || !packet.payloads.empty()) {
    if (call.is_root() || !frames_hold(packet.payloads, room.size())) {
      fail("server {} sent values that do not fit {}", server, name_of(call.request));
    }
    copy_from_frames(packet.payloads, room);
  }
  // The other workers ask for the remaining pieces, so this one must too.
  call.root_lost = call.root_lost || answer.root_lost();
  if (piece == 0) {
    on_opened(call, !packet.payloads.empty());
  } else {
    ++call.answered;
    if (call.is_root()) --pieces_out_;
  }
  queue_pieces(call);
  return call.answered == call.pieces;
}

bool CollectiveClient::take_rows(Call& call, int server, const Packet<wire::ToWorker>& packet) {
  const wire::Collective& answer = packet.header.collective();
  if (!call.rows->take(server, answer.piece(), answer.rows(), packet.payloads)) {
    fail("server {} sent rows that do not fit {}", server, name_of(call.request));
  }
  while (const auto piece = call.rows->next_piece(server)) push(servers_[server], {&call, *piece});
  return call.rows->finish();
}

std::optional<CollectiveClient::Finished> CollectiveClient::receive(
    int server, const Packet<wire::ToWorker>& packet) {
  const wire::Collective& answer = packet.header.collective();
  const std::pair round{server, answer.piece()};
  const auto found = calls_.find(answer.name());
  if (found == calls_.end() || !found->second.front().awaited.contains(round)) {
    fail("server {} answered out of turn", server);
  }
  std::deque<Call>& calls = found->second;
  Call& call = calls.front();
  servers_[server].unanswered.erase(call.awaited.extract(round).mapped());
  if (!(call.rows ? take_rows(call, server, packet) : take_bytes(call, server, packet))) return {};
  const Finished finished{call.number, call.root_lost};
  calls.pop_front();
  if (calls.empty()) {
    calls_.erase(found);
  } else {
    open(calls.front());
  }
  return finished;
}

}  // namespace paceline
