#include "worker/kvstore/exchange/chunk_work.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/wire_conversion.h"
#include "common/tensor/stored_chunk.h"
#include "worker/kvstore/exchange/relay.h"

namespace paceline {
namespace {

// Whether the reply may overwrite the pushed values with what looks too large for float16. One in
// float32 cannot, since it has been rounded to float16.
bool reply_may_look_too_large(const Transfer& transfer) {
  const Buffers& buffers = transfer.buffers;
  return transfer.request.pulls() && buffers.source.data == buffers.target.data &&
         (buffers.source.type != DType::kFloat32 || buffers.target.type != DType::kFloat32);
}

std::span<const float> room_of(const OutgoingChunk& chunk) {
  return {chunk.transfer->buffers.source.data + chunk.extent.offset, chunk.extent.count};
}

void require_push_fits(const OutgoingChunk& chunk, std::span<const float> values) {
  if (chunk.transfer->request.optimizer.skips_overflow) return;
  require_fit(values, fmt::format("worker {}'s gradient for key '{}' in step {}", chunk.worker,
                                  chunk.key, chunk.step));
}

// Values that are not finite travel, and the server treats them as it does in float32.
void code_push(const OutgoingChunk& chunk, std::span<const float> values) {
  const Transfer& transfer = *chunk.transfer;
  const KeyRequest& request = transfer.request;
  const std::span<float> words(chunk.words.get(), coded_words(request.coding, values.size()));
  if (request.coding == Coding::kFloat32) {
    std::ranges::copy(values, words.begin());
  } else if (request.coding == Coding::kTwoBit) {
    // A host's sum includes the weights already.
    const double weight = transfer.relay ? 1 : request.weight;
    encode_two_bit(values, static_cast<float>(weight * request.unscale), request.threshold,
                   {transfer.buffers.residual + chunk.extent.offset, values.size()}, words);
  } else if (!encode(values, static_cast<DType>(request.coding), words) &&
             !(chunk.repeats && reply_may_look_too_large(transfer))) {
    require_push_fits(chunk, values);
  }
}

void put_in_place(const IncomingChunk& chunk, std::span<float> spare) {
  const Transfer& transfer = *chunk.transfer;
  const HostArray<float>& target = transfer.buffers.target;
  const std::span<float> room(target.data + chunk.extent.offset, chunk.extent.count);
  const Coding coding = coding_of(transfer.request.reply_type);
  std::span<const float> frame = chunk.frame.values;
  if (transfer.request.reply_type == target.type) return copy_streaming(frame, room.data());
  if (target.type == DType::kFloat32) return decode(frame, coding, 0, room);
  if (coding != Coding::kFloat32) {
    const std::span<float> widened = spare.first(room.size());
    decode(frame, coding, 0, widened);
    frame = widened;
  }
  store_chunk(frame, target.type, room.data());
}

}  // namespace

Payload OutgoingChunk::frame() {
  const Coding coding = transfer->request.coding;
  const DType stored = transfer->buffers.source.type;
  if (coding == coding_of(stored)) return {stored_words(room_of(*this), stored), nullptr};
  const std::uint64_t count = coded_words(coding, extent.count);
  words.reset(new float[count]);
  return {{words.get(), count}, words};
}

void OutgoingChunk::check_if_repeat_cannot() {
  checks = !repeats && transfer->request.coding == Coding::kFloat16 &&
           transfer->buffers.source.type != DType::kFloat16 && reply_may_look_too_large(*transfer);
}

void OutgoingChunk::run(std::span<float> spare) const {
  // Not for a repeat, since the sum may have taken the place of one of its terms.
  if (sums()) transfer->relay->gather(extent, key, step);
  if (!words && !checks) return;
  const auto values = load_chunk(room_of(*this), transfer->buffers.source.type, spare);
  if (checks) return require_push_fits(*this, values);
  code_push(*this, values);
}

void IncomingChunk::run(std::span<float> spare) const {
  if (!frame.values.empty()) put_in_place(*this, spare);
  if (transfer->relay) transfer->relay->spread(extent, transfer->buffers.target.data);
}

void ChunkWork::share_among(ThreadTeam& team) {
  if (team.size() == 1) return;
  team_ = &team;
  spare_.resize(team.size() * kChunkElements);
}

bool ChunkWork::has_enough() const { return team_ == nullptr || bytes_ >= team_->usual_bytes(); }

void ChunkWork::finish() {
  if (pieces_.empty()) return;
  const auto pieces = std::exchange(pieces_, {});
  team_->run(pieces.size(), std::exchange(bytes_, 0), [&](std::size_t number, int thread) {
    const auto spare = std::span(spare_).subspan(thread * kChunkElements, kChunkElements);
    std::visit([&](const auto& piece) { piece.run(spare); }, pieces[number]);
  });
}

}  // namespace paceline
