#include "worker/kvstore/calls/model_sender.h"

#include <algorithm>
#include <cstdint>
#include <utility>
#include <vector>

#include "common/base/error.h"
#include "common/protocol/byte_frames.h"
#include "common/tensor/safetensors.h"

namespace paceline {

void ModelSender::send(std::span<const ModelTensor> tensors) {
  // A heartbeat cannot overtake a part that has begun to leave.
  constexpr std::size_t kPartBytes = std::size_t{256} << 10;
  constexpr int kPartsBetweenPauses = 32;
  std::vector<TensorHeader> headers;
  for (const ModelTensor& tensor : tensors) {
    headers.push_back({tensor.name, tensor.dtype, tensor.shape});
  }
  const std::lock_guard lock(sending_);
  std::uint64_t parts = 0;
  const auto write = [&](std::span<const std::byte> bytes) {
    while (!bytes.empty()) {
      if (parts % kPartsBetweenPauses == 0) {
        await_room(parts == 0 ? wire::ModelPart::BEGIN : wire::ModelPart::PAUSE);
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
  await_room(wire::ModelPart::END, tensors);
}

void ModelSender::await_room(wire::ModelPart::Stage stage, std::span<const ModelTensor> sent) {
  wire::ToScheduler message;
  message.mutable_model()->set_stage(stage);
  for (const ModelTensor& tensor : sent) {
    if (tensor.may_be_nonfinite) message.mutable_model()->add_may_be_nonfinite(tensor.name);
  }
  const wire::ToMember answer = job_->ask(std::move(message), Wait::kCheckpoint);
  if (const std::string& error = answer.model().error(); !error.empty()) {
    fail("the model was not saved: {}", error);
  }
}

}  // namespace paceline
