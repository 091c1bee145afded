#include "worker/kvstore/client.h"

#include <algorithm>
#include <utility>

#include "common/error.h"
#include "common/update_kernels.h"
#include "common/wire_conversion.h"
#include "worker/kvstore/relay.h"

namespace paceline {
namespace {

bool reaches(std::uint32_t reach, const std::optional<Place>& place) {
  return place && place->segment < reach;
}

// Whether a server reads the pushed values where they lie. Only this worker has the residual.
bool reads_in_place(std::uint32_t reach, const Transfer& transfer) {
  return transfer.coding != Coding::kTwoBit && reaches(reach, transfer.source_place);
}

void put_in_place(std::span<const float> frame, Coding coding, std::span<float> target) {
  if (coding == Coding::kFloat32) return copy_streaming(frame, target.data());
  decode(frame, coding, 0, target);
}

}  // namespace

Client::Client(const wire::ToMember& welcome)
    : rank_(welcome.welcome().rank()),
      stamp_(welcome.stamp()),
      layout_(welcome.welcome().servers_size()),
      servers_(layout_.servers()) {}

void Client::declare(const wire::Declaration& declaration, bool joining) {
  for (const wire::Key& key : declaration.keys()) {
    const std::uint32_t number = layout_.add_key(element_count(layout_of(key).shape));
    keys_.emplace_back(Key{key.name()}).awaited.resize(layout_.chunks(number));
  }
  if (rank_ != 0 || joining) return;
  for (Server& server : servers_) {
    if (!server.declaration) server.declaration.emplace();
    server.declaration->MergeFrom(declaration);
    server.declaration->set_layout(layout_.fingerprint());
  }
}

void Client::mark_snapshot(std::uint64_t number) {
  for (Server& server : servers_) server.snapshot = number;
}

void Client::start(const Transfer& transfer) {
  Key& key = keys_[transfer.key];
  invariant(key.unanswered == 0 && !key.awaited.empty(), "the key cannot start a transfer");
  key.transfer = transfer;
  ++in_flight_;
  if (transfer.pushes()) {
    stamp_.set_step(std::max(stamp_.step(), key.step()));
  }
  for (int server = 0; server < layout_.servers(); ++server) {
    std::span<const std::uint32_t> chunks = layout_.chunks_on(transfer.key, server);
    if (transfer.relay) chunks = transfer.relay->own_of(chunks);
    key.unanswered += static_cast<std::uint32_t>(chunks.size());
    if (!chunks.empty()) servers_[server].queue.push(transfer.priority, {transfer.key, chunks});
  }
}

void Client::describe(const Key& key, const Server& server, wire::Request& request) {
  const Transfer& transfer = key.transfer;
  transfer.describe(key.pushes, request);
  if (reads_in_place(server.reach, transfer)) {
    transfer.source_place->describe(*request.mutable_source());
  }
  if (reaches(server.reach, transfer.target_place)) {
    transfer.target_place->describe(*request.mutable_target());
  }
}

Payload Client::frame_for(const Key& key, Extent extent) const {
  const Transfer& transfer = key.transfer;
  const std::span<const float> values(transfer.source + extent.offset, extent.count);
  if (transfer.coding == Coding::kFloat32) return {values, nullptr};
  const std::uint64_t count = coded_words(transfer.coding, extent.count);
  const std::shared_ptr<float[]> memory(new float[count]);
  const std::span<float> words(memory.get(), count);
  // Values that are not finite travel, and the server treats them as it does in float32.
  if (transfer.coding == Coding::kTwoBit) {
    encode_two_bit(values, transfer.gain, transfer.threshold,
                   {transfer.residual + extent.offset, extent.count}, words);
  } else if (!encode(values, static_cast<DType>(transfer.coding), words) &&
             !transfer.optimizer.skips_overflow) {
    require_fit(values, fmt::format("worker {}'s gradient for key '{}' in step {}", rank_, key.name,
                                    key.step()));
  }
  return {words, memory};
}

std::optional<Packet<wire::ToServer>> Client::next_request(int server,
                                                           std::uint64_t most_elements) {
  Server& peer = servers_[server];
  if (peer.queue.empty() && !peer.declaration && peer.snapshot == 0) return std::nullopt;
  Packet<wire::ToServer> packet;
  *packet.header.mutable_stamp() = stamp_;
  packet.header.mutable_stamp()->set_sequence(peer.sent++);
  packet.header.set_worker(rank_);
  packet.header.set_snapshot(std::exchange(peer.snapshot, 0));
  if (auto declaration = std::exchange(peer.declaration, std::nullopt)) {
    *packet.header.mutable_declaration() = std::move(*declaration);
  }

  wire::Request* request = nullptr;
  std::uint64_t elements = 0;
  std::uint64_t uncoded = 0;
  for (std::size_t taken = 0; taken < kMessageChunks && !peer.queue.empty(); ++taken) {
    Cursor& cursor = peer.queue.top();
    Key& key = keys_[cursor.key];
    const Transfer& transfer = key.transfer;
    const std::uint32_t chunk = cursor.chunks.front();
    const Extent extent = layout_.extent(cursor.key, chunk);
    const bool framed = !reads_in_place(peer.reach, transfer);
    // A sum that stays in place takes time too, which the server could use.
    if (transfer.has_values() && (framed || transfer.relay)) {
      const std::uint64_t before = elements;
      elements += coded_words(transfer.coding, extent.count);
      uncoded += extent.count;
      if (elements > most_elements && uncoded > layout_.bulk(server) && before > 0) break;
      if (transfer.relay) transfer.relay->gather(extent, key.name, key.step());
      if (framed) packet.payloads.push_back(frame_for(key, extent));
    }
    if (request == nullptr || request->key() != cursor.key) {
      request = packet.header.add_requests();
      describe(key, peer, *request);
    }
    request->add_chunks(chunk);
    key.awaited[chunk] = true;
    cursor.chunks = cursor.chunks.subspan(1);
    if (cursor.chunks.empty()) peer.queue.pop();
  }
  return packet;
}

std::vector<std::uint32_t> Client::receive(int server, const Packet<wire::ToWorker>& packet) {
  const wire::Stamp& stamp = packet.header.stamp();
  if (stamp.job() != stamp_.job() || stamp.sequence() != servers_[server].received++) {
    fail("messages from server {} were lost", server);
  }
  std::vector<std::uint32_t> finished;
  auto frame = packet.payloads.begin();
  for (const wire::Reply& reply : packet.header.replies()) {
    if (reply.key() >= keys_.size()) fail("server {} answered for an unknown key", server);
    Key& key = keys_[reply.key()];
    if (reply.overflowed() && key.transfer.overflowed) *key.transfer.overflowed = true;
    for (const std::uint32_t chunk : reply.chunks()) {
      if (chunk >= key.awaited.size() || !key.awaited[chunk]) {
        fail("server {} answered out of turn", server);
      }
      const Extent extent = layout_.extent(reply.key(), chunk);
      if (reply.frames()) {
        const Coding coding = coding_of(key.transfer.reply_type);
        if (!key.transfer.pulls() || frame == packet.payloads.end() ||
            frame->values.size() != coded_words(coding, extent.count)) {
          fail("server {} sent values that do not fit their chunk", server);
        }
        put_in_place((frame++)->values, coding,
                     {key.transfer.target + extent.offset, extent.count});
      }
      if (key.transfer.relay) key.transfer.relay->spread(extent, key.transfer.target);
      key.awaited[chunk] = false;
      if (--key.unanswered > 0) continue;
      if (key.transfer.pushes()) ++key.pushes;
      --in_flight_;
      finished.push_back(reply.key());
    }
  }
  return finished;
}

}  // namespace paceline
