#include "scheduler/checkpoint/model_writer.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/byte_frames.h"

namespace paceline {
namespace {

// Beyond this, a worker that pauses has to wait.
constexpr std::uint64_t kMostUnwrittenModelBytes = std::uint64_t{16} << 20;

wire::ModelAnswer model_replaced() {
  wire::ModelAnswer answer;
  answer.set_error("another worker began to save one meanwhile.\n  Save it on one worker alone.");
  return answer;
}

}  // namespace

ModelWriter::ModelWriter(std::shared_ptr<RunDisk> disk, std::shared_ptr<Wakeup> wakeup)
    : disk_(std::move(disk)), wakeup_(std::move(wakeup)) {}

void ModelWriter::begin(const Member& worker) {
  if (std::exchange(asking_, false)) answers_.push_back({sender_, model_replaced()});
  sender_ = worker.peer;
  sender_name_ = worker.name();
  ended_ = false;
  received_ = 0;
  draft_.emplace(disk_, 0, wakeup_);
}

void ModelWriter::receive(const Member& worker, const Packet<wire::ToScheduler>& packet) {
  const wire::ModelPart& part = packet.header.model();
  if (!frames_hold(packet.payloads, part.bytes())) fail<StrayMessage>("it is malformed");
  if (part.stage() == wire::ModelPart::BEGIN) begin(worker);
  const bool asks = part.stage() != wire::ModelPart::BYTES;
  if (!draft_ || worker.peer != sender_) {
    if (asks) answers_.push_back({worker.peer, model_replaced()});
    return;
  }
  if (ended_) fail<StrayMessage>("it is out of turn");
  asking_ = asks;
  ended_ = part.stage() == wire::ModelPart::END;
  may_be_nonfinite_ = {part.may_be_nonfinite().begin(), part.may_be_nonfinite().end()};
  tables_ = {part.tables().begin(), part.tables().end()};
  std::uint64_t left = part.bytes();
  for (const Payload& frame : packet.payloads) {
    const std::size_t size = std::min<std::uint64_t>(left, frame.values.size_bytes());
    draft_->write({received_, std::as_bytes(frame.values).first(size), frame.owner});
    received_ += size;
    left -= size;
  }
  if (ended_) draft_->close();
}

void ModelWriter::worker_lost(const Member& worker) {
  if (!draft_ || worker.peer != sender_) return;
  asking_ = false;
  if (!ended_) draft_->give_up(sender_name_ + " was lost before it had sent all of it");
}

std::vector<ModelWriter::Answer> ModelWriter::take_answers() {
  if (asking_) {
    const DraftWriter::Progress progress = draft_.value().progress();
    const bool has_room = progress.given - progress.written <= kMostUnwrittenModelBytes;
    if (progress.finished || (!ended_ && progress.error.empty() && has_room)) {
      answers_.emplace_back(Answer{sender_}).message.set_error(progress.error);
      asking_ = false;
    }
  }
  return std::exchange(answers_, {});
}

WeightsDraft& ModelWriter::whole_draft() {
  if (!ended_) draft_.value().give_up(sender_name_ + " did not send all of it");
  return draft_.value().finish();
}

void ModelWriter::discard() {
  asking_ = false;
  if (draft_) draft_->discard();
  draft_.reset();
}

}  // namespace paceline
