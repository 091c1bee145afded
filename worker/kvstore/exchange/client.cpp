#include "worker/kvstore/exchange/client.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/wire_conversion.h"
#include "worker/kvstore/exchange/relay.h"

namespace paceline {
namespace {

bool reaches(std::uint32_t reach, const std::optional<SharedAddress>& address) {
  return address && address->segment < reach;
}

// Whether a server reads the pushed values where they lie. Only this worker has the residual.
bool reads_in_place(std::uint32_t reach, const Transfer& transfer) {
  return transfer.request.coding != Coding::kTwoBit &&
         reaches(reach, transfer.buffers.source.address);
}

// Those of `chunks`, which ascend, that the transfer carries.
std::span<const std::uint32_t> chunks_of(const Transfer& transfer,
                                         std::span<const std::uint32_t> chunks) {
  const Relay* relay = transfer.relay.get();
  const std::uint32_t first = relay != nullptr ? relay->first_chunk : transfer.slice * kSliceChunks;
  const std::uint32_t end = relay != nullptr ? relay->end_chunk : first + kSliceChunks;
  return {std::ranges::lower_bound(chunks, first), std::ranges::lower_bound(chunks, end)};
}

}  // namespace

Client::Client(const wire::ToMember& welcome)
    : rank_(welcome.welcome().rank()),
      stamp_(welcome.stamp()),
      layout_(welcome.welcome().servers_size()),
      servers_(layout_.servers()) {
  const wire::ShardMap& map = welcome.welcome().shard_map();
  for (int shard = 0; shard < map.shards_size(); ++shard) {
    wire::ShardStamp& stamp = servers_.at(shard).stamp.emplace();
    stamp.set_number(shard);
    stamp.set_epoch(map.shards(shard).epoch());
  }
}

void Client::declare(const wire::Declaration& declaration, bool joining) {
  last_declared_ = declared_.keys_size();
  for (const wire::Key& key : declaration.keys()) {
    const std::uint32_t number = layout_.add_key(element_count(layout_of(key).shape));
    keys_.push_back({key.name(), std::vector<Slice>(count_slices(layout_.elements(number))),
                     std::vector<Stage>(layout_.chunks(number))});
    if (key.has_table()) tables_.declare(number, key.table());
  }
  declared_.MergeFrom(declaration);
  declared_.set_layout(layout_.fingerprint());
  if (rank_ == 0 && !joining) pass_on_keys();
}

// A server skips a declaration that leads to a layout which it has had. That cannot tell it of one
// that is partly known, so such a one starts from the first key.
void Client::pass_on_keys() {
  const int first = std::exchange(keys_passed_on_, declared_.keys_size());
  for (Server& server : servers_) {
    server.redeclares = server.redeclares || server.declaration || first < last_declared_;
    if (server.redeclares) continue;
    wire::Declaration& rest = server.declaration.emplace();
    rest.mutable_keys()->Add(declared_.keys().begin() + first, declared_.keys().end());
    rest.set_layout(declared_.layout());
  }
}

void Client::mark_snapshot(std::uint64_t number) {
  for (Server& server : servers_) server.snapshot = number;
}

void Client::begin_epoch(int server, std::uint64_t epoch) {
  Server& peer = servers_[server];
  peer.stamp.value().set_epoch(epoch);
  peer.sent = peer.received = 0;
  peer.resumes = true;
  outer_.begin_epoch(server);
  tables_.begin_epoch(server);
  peer.redeclares = keys_passed_on_ > 0;
  for (std::uint32_t key = 0; key < keys_.size(); ++key) {
    for (std::uint32_t index = 0; index < keys_[key].slices.size(); ++index) {
      if (keys_[key].slices[index].unanswered > 0) queue_repeats(server, key, index);
    }
  }
}

void Client::queue_repeats(int server, std::uint32_t key, std::uint32_t index) {
  const Transfer& transfer = *keys_[key].slices[index].transfer;
  for (const std::uint32_t& chunk : chunks_of(transfer, layout_.chunks_on(key, server))) {
    Stage& stage = keys_[key].stages[chunk];
    if (stage != Stage::kAwaited) continue;
    stage = Stage::kToRepeat;
    servers_[server].queue.push(transfer.request.priority, {transfer.id(), {&chunk, 1}});
  }
}

void Client::start(const Transfer& transfer) {
  Key& key = keys_[transfer.request.key];
  invariant(transfer.slice < key.slices.size() && key.slices[transfer.slice].unanswered == 0,
            "the slice cannot start a transfer");
  if (transfer.request.kind == wire::Request::INIT &&
      std::cmp_greater_equal(transfer.request.key, keys_passed_on_)) {
    pass_on_keys();
  }
  Slice& slice = key.slices[transfer.slice];
  slice.transfer.emplace(transfer);
  if (key.in_flight++ == 0) ++in_flight_;
  if (transfer.request.pushes()) stamp_.set_step(std::max(stamp_.step(), slice.step()));
  for (int server = 0; server < layout_.servers(); ++server) {
    const auto chunks = chunks_of(transfer, layout_.chunks_on(transfer.request.key, server));
    slice.unanswered += static_cast<std::uint32_t>(chunks.size());
    if (!chunks.empty())
      servers_[server].queue.push(transfer.request.priority, {transfer.id(), chunks});
  }
}

void Client::start(TableBatch batch) {
  // Either is how a table is initialised.
  const auto needs_keys = [this](const TableRequest& request) {
    const auto* change = std::get_if<TableChange>(&request);
    return std::cmp_greater_equal(table_of(request), keys_passed_on_) &&
           (change != nullptr ? change->terms.has_write()
                              : std::holds_alternative<TableScan>(request));
  };
  if (std::ranges::any_of(batch.requests, needs_keys)) pass_on_keys();
  tables_.start(std::move(batch));
}

void Client::describe(const Slice& slice, const Server& server, wire::Request& request) {
  const Transfer& transfer = *slice.transfer;
  transfer.request.describe(slice.finished, request);
  if (transfer.relay) request.set_stands_in_for(transfer.relay->stands_in_for);
  const Buffers& buffers = transfer.buffers;
  if (reads_in_place(server.reach, transfer)) buffers.source.describe(*request.mutable_source());
  if (reaches(server.reach, buffers.target.address))
    buffers.target.describe(*request.mutable_target());
}

void Client::load(Key& key, const Slice& slice, std::uint32_t chunk, const Server& server,
                  std::vector<Payload>& frames) {
  const Transfer& transfer = *slice.transfer;
  OutgoingChunk outgoing{.transfer = &transfer,
                         .extent = layout_.extent(transfer.request.key, chunk),
                         .repeats = key.stages[chunk] == Stage::kToRepeat,
                         .worker = rank_,
                         .key = key.name,
                         .step = slice.step()};
  if (reads_in_place(server.reach, transfer)) {
    if (server.stamp) outgoing.check_if_repeat_cannot();
  } else if (server.stamp && transfer.request.coding == Coding::kTwoBit) {
    if (!outgoing.repeats) key.coded[chunk] = outgoing.frame();
    frames.push_back(key.coded.at(chunk));
  } else {
    frames.push_back(outgoing.frame());
  }
  work_.add(std::move(outgoing));
}

void Client::stamp(int server, wire::ToServer& header) {
  *header.mutable_stamp() = stamp_;
  header.mutable_stamp()->set_sequence(servers_[server].sent++);
  header.set_worker(rank_);
  header.set_mark(mark_);
  Server& peer = servers_[server];
  if (peer.stamp) *header.mutable_shard() = *peer.stamp;
  if (!std::exchange(peer.resumes, false)) return;
  header.set_lost_snapshot(peer.last_snapshot);
  header.set_lost_mark(mark_);
}

std::optional<Packet<wire::ToServer>> Client::next_request(int server,
                                                           std::uint64_t most_elements) {
  Server& peer = servers_[server];
  if (peer.queue.empty() && !peer.declaration && !peer.redeclares && peer.snapshot == 0 &&
      !peer.resumes && !outer_.has_requests(server) && !tables_.has_requests(server)) {
    return std::nullopt;
  }
  Packet<wire::ToServer> packet;
  stamp(server, packet.header);
  peer.last_snapshot = std::max(peer.last_snapshot, peer.snapshot);
  packet.header.set_snapshot(std::exchange(peer.snapshot, 0));
  if (auto declaration = std::exchange(peer.declaration, std::nullopt)) {
    *packet.header.mutable_declaration() = std::move(*declaration);
  }
  if (std::exchange(peer.redeclares, false)) {
    *packet.header.mutable_declaration() = declared_;
    packet.header.set_redeclares(true);
  }
  if (tables_.has_requests(server)) {
    tables_.fill(server, most_elements, packet);
    return packet;
  }
  if (peer.queue.empty()) outer_.fill(server, most_elements, packet);

  wire::Request* request = nullptr;
  SliceId described;
  std::uint64_t elements = 0;
  std::uint64_t uncoded = 0;
  for (std::size_t taken = 0; taken < kMessageChunks && !peer.queue.empty(); ++taken) {
    Cursor& cursor = peer.queue.top();
    Key& key = keys_[cursor.slice.key];
    const Slice& slice = key.slices[cursor.slice.index];
    const Transfer& transfer = *slice.transfer;
    const std::uint32_t chunk = cursor.chunks.front();
    const Extent extent = layout_.extent(transfer.request.key, chunk);
    const bool framed = !reads_in_place(peer.reach, transfer);
    // A sum that stays in place takes time too, which the server could use.
    if (transfer.request.has_values() && (framed || transfer.relay)) {
      const std::uint64_t before = elements;
      elements += coded_words(transfer.request.coding, extent.count);
      uncoded += extent.count;
      if (elements > most_elements && uncoded > layout_.bulk(server) && before > 0) break;
    }
    if (transfer.request.has_values()) load(key, slice, chunk, peer, packet.payloads);
    if (request == nullptr || described != cursor.slice) {
      request = packet.header.add_requests();
      described = cursor.slice;
      describe(slice, peer, *request);
    }
    request->add_chunks(chunk);
    key.stages[chunk] = Stage::kAwaited;
    cursor.chunks = cursor.chunks.subspan(1);
    if (cursor.chunks.empty()) peer.queue.pop();
  }
  return packet;
}

std::vector<SliceId> Client::receive(int server, const Packet<wire::ToWorker>& packet) {
  const wire::Stamp& theirs = packet.header.stamp();
  if (theirs.job() != stamp_.job() || theirs.sequence() != servers_[server].received++) {
    fail("messages from server {} were lost", server);
  }
  if (packet.header.has_outer()) outer_.receive(server, packet);
  if (packet.header.has_tables()) tables_.receive(server, packet);
  std::vector<SliceId> finished;
  auto frame = packet.payloads.begin();
  for (const wire::Reply& reply : packet.header.replies()) {
    if (reply.key() >= keys_.size()) fail("server {} answered for an unknown key", server);
    Key& key = keys_[reply.key()];
    auto squares = reply.squares().begin();
    for (const std::uint32_t chunk : reply.chunks()) {
      if (chunk >= key.stages.size() || key.stages[chunk] != Stage::kAwaited) {
        fail("server {} answered out of turn", server);
      }
      Slice& slice = key.slices[chunk / kSliceChunks];
      const Transfer& transfer = *slice.transfer;
      if (transfer.request.phase == Phase::kHold) {
        if (squares == reply.squares().end()) fail("server {} did not hold a sum", server);
        transfer.buffers.squares.get()[chunk] = *squares++;
      }
      const Extent extent = layout_.extent(reply.key(), chunk);
      if (reply.frames()) {
        if (!transfer.request.pulls() || frame == packet.payloads.end() ||
            frame->values.size() !=
                coded_words(coding_of(transfer.request.reply_type), extent.count)) {
          fail("server {} sent values that do not fit their chunk", server);
        }
      }
      work_.add(IncomingChunk{&transfer, extent, reply.frames() ? *frame++ : Payload()});
      key.stages[chunk] = Stage::kUnsent;
      key.coded.erase(chunk);
      if (--slice.unanswered > 0) continue;
      if (transfer.request.pushes()) slice.finished.add(transfer.request.phase);
      if (--key.in_flight == 0) --in_flight_;
      finished.push_back(transfer.id());
    }
  }
  return finished;
}

}  // namespace paceline
