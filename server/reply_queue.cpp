#include "server/reply_queue.h"

#include "common/protocol/chunk_layout.h"

namespace paceline {

std::optional<Packet<wire::ToWorker>> ReplyQueue::next(
    std::uint64_t most_words, const std::function<Payload(Answer&)>& sending) {
  if (answers_.empty()) return std::nullopt;
  Packet<wire::ToWorker> packet;
  wire::Reply* reply = nullptr;
  std::uint64_t words = 0;
  for (std::size_t chunks = 0; chunks < kMessageChunks && !answers_.empty(); ++chunks) {
    words += answers_.top().words;
    if (chunks > 0 && words > most_words) break;
    Answer answer = std::move(answers_.top());
    answers_.pop();
    const bool frames = answer.words > 0;
    if (reply == nullptr || reply->key() != answer.key || reply->frames() != frames ||
        reply->squares().empty() == answer.squares.has_value()) {
      reply = packet.header.add_replies();
      reply->set_key(answer.key);
      reply->set_frames(frames);
    }
    reply->add_chunks(answer.chunk);
    if (answer.squares) reply->add_squares(*answer.squares);
    Payload payload = sending(answer);
    if (frames) packet.payloads.push_back(std::move(payload));
  }
  return packet;
}

}  // namespace paceline
