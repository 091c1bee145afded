#include "server/outer/outer_replies.h"

#include <algorithm>

#include "common/protocol/outer_frames.h"

namespace paceline {

void OuterReplies::note_update(ChunkId chunk, const ShardKey& key, Payload change) {
  Changes& changes = changes_[{chunk.key, chunk.slot}];
  const std::uint64_t version = key.updates(chunk.slot);
  if (std::exchange(changes.version, version) + 1 != version || !change.owner)
    changes.frames.clear();
  if (!change.owner) return;
  // More of them would be larger than the values.
  const std::size_t worthwhile = (key.weights(chunk.slot).size() - 1) / change.values.size();
  changes.frames.push_back(std::move(change));
  if (changes.frames.size() > std::min(most_changes_, worthwhile))
    changes.frames.erase(changes.frames.begin());
}

void OuterReplies::note_turn(std::uint32_t rank, const wire::OuterTurn& turn) {
  for (auto* turns : {&turns_, &workers_[rank].turns}) {
    std::uint64_t& latest = (*turns)[turn.schedule()];
    latest = std::max(latest, turn.number());
  }
}

void OuterReplies::answer(std::uint32_t rank, const Copy& copy) {
  Worker& worker = workers_[rank];
  (copy.checksum ? worker.fetches : worker.rounds).push_back(copy);
}

std::optional<std::span<const Payload>> OuterReplies::changes_for(const Copy& copy,
                                                                  std::uint64_t version,
                                                                  std::uint64_t checksum) const {
  if (copy.checksum ? copy.checksum == checksum : copy.version == version)
    return std::span<const Payload>();
  const auto found = changes_.find({copy.chunk.key, copy.chunk.slot});
  if (!copy.version || *copy.version >= version || found == changes_.end() ||
      found->second.version != version || version - *copy.version > found->second.frames.size()) {
    return std::nullopt;
  }
  return std::span(found->second.frames).last(version - *copy.version);
}

std::optional<Packet<wire::ToWorker>> OuterReplies::next(std::uint32_t rank,
                                                         std::span<const ShardKey> keys,
                                                         std::uint64_t most_words) {
  if (workers_.empty() && turns_.empty()) return std::nullopt;
  Worker& worker = workers_[rank];
  Packet<wire::ToWorker> packet;
  for (const auto& [schedule, number] : turns_) {
    if (std::exchange(worker.turns[schedule], number) == number) continue;
    wire::OuterTurn& call = *packet.header.mutable_outer()->add_calls();
    call.set_schedule(schedule);
    call.set_number(number);
  }
  std::uint64_t words = 0;
  // Answers without frames count too, since their checksums take time.
  constexpr std::uint64_t kLeastWords = 256;
  for (std::deque<Copy>& queue = worker.rounds.empty() ? worker.fetches : worker.rounds;
       !queue.empty(); queue.pop_front()) {
    const auto [number, slot] = queue.front().chunk;
    const ShardKey& key = keys[number];
    const std::span<const float> weights = key.weights(slot);
    const std::uint64_t checksum = checksum_of(weights);
    const auto changes = changes_for(queue.front(), key.updates(slot), checksum);
    std::uint64_t own = changes ? 0 : weights.size();
    if (changes && !changes->empty()) own = changes->size() * changes->front().values.size();
    if (words > 0 && words + own > most_words) break;
    words += std::max(own, kLeastWords);
    wire::OuterReply::Chunk& answer = *packet.header.mutable_outer()->add_chunks();
    answer.set_key(number);
    answer.set_chunk(key.chunk(slot));
    answer.set_version(key.updates(slot));
    answer.set_checksum(checksum);
    if (changes) {
      answer.set_changes(changes->size());
      packet.payloads.insert(packet.payloads.end(), changes->begin(), changes->end());
    } else {
      answer.set_whole(true);
      packet.payloads.push_back(copy_payload(weights));
    }
  }
  if (!packet.header.has_outer()) return std::nullopt;
  return packet;
}

std::size_t OuterReplies::pending() const {
  std::size_t count = 0;
  for (const auto& [rank, worker] : workers_) count += worker.rounds.size() + worker.fetches.size();
  return count;
}

}  // namespace paceline
