#include "worker/kvstore/exchange/outer_client.h"

#include <algorithm>
#include <span>

#include "common/base/error.h"

namespace paceline {
namespace {

int shard_with(const ChunkLayout& layout, const wire::OuterRequest::Chunk& chunk) {
  int shard = 0;
  while (!std::ranges::binary_search(layout.chunks_on(chunk.key(), shard), chunk.chunk())) ++shard;
  return shard;
}

}  // namespace

void OuterClient::start(OuterBatch batch, const ChunkLayout& layout) {
  listeners_[batch.schedule] = batch.listener;
  const auto origin = std::make_shared<Origin>(Origin{batch.listener, batch.number});
  auto requests = std::move(batch.requests);
  for (auto& [request, frames] : requests) {
    auto chunks = std::exchange(*request.mutable_chunks(), {});
    const auto terms = std::make_shared<const wire::OuterRequest>(std::move(request));
    if (terms->kind() == wire::OuterRequest::PUSH) origin->unsent += chunks.size();
    for (int i = 0; i < chunks.size(); ++i) {
      shards_[shard_with(layout, chunks[i])].queue.push_back(
          {origin, terms, chunks[i], frames.empty() ? Payload() : std::move(frames[i])});
    }
  }
}

void OuterClient::begin_epoch(int shard) {
  std::vector<Item> repeats;
  for (auto& [place, awaited] : std::exchange(shards_[shard].awaited, {})) {
    awaited.item.repeats = true;
    repeats.push_back(std::move(awaited.item));
    if (awaited.urge) shards_[shard].queue.push_front(std::move(*awaited.urge));
  }
  shards_[shard].queue.insert(shards_[shard].queue.begin(), repeats.begin(), repeats.end());
}

bool OuterClient::note_sending(Shard& shard, const Item& item) {
  const std::pair place(item.chunk.key(), item.chunk.chunk());
  const auto kind = item.terms->kind();
  if (kind == wire::OuterRequest::DUE || kind == wire::OuterRequest::INSIST) {
    const auto found = shard.awaited.find(place);
    if (found == shard.awaited.end() || found->second.item.origin->batch != item.origin->batch)
      return false;
    found->second.urge = item;
    return true;
  }
  invariant(shard.awaited.emplace(place, Awaited{item}).second, "a chunk is in flight twice");
  if (kind == wire::OuterRequest::PUSH && !item.repeats && --item.origin->unsent == 0)
    item.origin->listener->on_sent(item.origin->batch);
  return true;
}

void OuterClient::fill(int shard, std::uint64_t most_words, Packet<wire::ToServer>& packet) {
  std::deque<Item>& queue = shards_[shard].queue;
  std::shared_ptr<const wire::OuterRequest> described;
  wire::OuterRequest* request = nullptr;
  std::uint64_t words = 0;
  for (std::size_t taken = 0; taken < kMessageChunks && !queue.empty(); ++taken) {
    if (words > 0 && words + queue.front().frame.values.size() > most_words) break;
    Item item = std::move(queue.front());
    queue.pop_front();
    if (!note_sending(shards_[shard], item)) continue;
    if (request == nullptr || described != item.terms) {
      described = item.terms;
      request = &(*packet.header.add_outer() = *described);
    }
    *request->add_chunks() = item.chunk;
    words += item.frame.values.size();
    if (item.frame.owner) packet.payloads.push_back(std::move(item.frame));
  }
}

void OuterClient::receive(int shard, const Packet<wire::ToWorker>& packet) {
  const wire::OuterReply& reply = packet.header.outer();
  for (const wire::OuterTurn& call : reply.calls()) {
    const auto listener = listeners_.find(call.schedule());
    if (listener != listeners_.end()) listener->second->on_call(call.number());
  }
  std::map<std::shared_ptr<OuterListener>, std::vector<OuterAnswer>> answers;
  std::span<const Payload> frames = packet.payloads;
  for (const wire::OuterReply::Chunk& chunk : reply.chunks()) {
    const auto awaited = shards_[shard].awaited.extract({chunk.key(), chunk.chunk()});
    const std::size_t count = chunk.whole() ? 1 : chunk.changes();
    if (!awaited || count > frames.size()) fail("server {} answered out of turn", shard);
    const std::span<const Payload> own = frames.first(count);
    answers[awaited.mapped().item.origin->listener].push_back({chunk, {own.begin(), own.end()}});
    frames = frames.subspan(count);
  }
  for (auto& [listener, own] : answers) listener->on_answers(std::move(own));
}

bool OuterClient::idle() const {
  return std::ranges::all_of(
      shards_, [](const Shard& shard) { return shard.queue.empty() && shard.awaited.empty(); });
}

}  // namespace paceline
