#include "worker/kvstore/calls/model_sender.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "common/base/error.h"
#include "common/protocol/byte_frames.h"
#include "common/tensor/safetensors.h"

namespace paceline {

void ModelSender::send(std::span<const ModelTensor> tensors, std::span<const ModelTable> tables) {
  // A heartbeat cannot overtake a part that has begun to leave.
  constexpr std::size_t kPartBytes = std::size_t{256} << 10;
  constexpr int kPartsBetweenPauses = 32;
  std::vector<TensorHeader> headers;
  for (const ModelTensor& tensor : tensors) {
    headers.push_back({tensor.name, tensor.dtype, tensor.shape});
  }
  const std::lock_guard lock(sending_);
  std::uint64_t parts = 0;
  wire::ModelPart question;
  const auto write = [&](std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      if (parts % kPartsBetweenPauses == 0) {
        question.set_stage(parts == 0 ? wire::ModelPart::BEGIN : wire::ModelPart::PAUSE);
        await_room(question);
      }
      const std::span<const std::byte> part = bytes.first(std::min(kPartBytes, bytes.size()));
      Packet<wire::ToScheduler> packet{.payloads = to_frames(part)};
      packet.header.mutable_model()->set_bytes(part.size());
      job_->cluster().send(std::move(packet));
      bytes = bytes.subspan(part.size());
      ++parts;
    }
  };
  stream_safetensors(
      headers, [&](std::size_t index) { return tensors[index].bytes(); }, write);
  question.set_stage(wire::ModelPart::END);
  for (const ModelTensor& tensor : tensors) {
    if (tensor.may_be_nonfinite) question.add_may_be_nonfinite(tensor.name);
  }
  for (const ModelTable& table : tables) {
    wire::ModelPart::Table& named = *question.add_tables();
    named.set_name(table.table);
    named.set_prefix(table.prefix);
  }
  await_room(question);
}

void ModelSender::await_room(const wire::ModelPart& part) {
  wire::ToScheduler message;
  *message.mutable_model() = part;
  const wire::ToMember answer = job_->ask(std::move(message), Wait::kCheckpoint);
  if (const std::string& error = answer.model().error(); !error.empty()) {
    fail("the model was not saved: {}", error);
  }
}

}  // namespace paceline
