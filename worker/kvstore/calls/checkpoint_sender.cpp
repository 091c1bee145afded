#include "worker/kvstore/calls/checkpoint_sender.h"

#include <algorithm>
#include <cstring>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/byte_frames.h"
#include "common/protocol/checkpoint_part.h"

namespace paceline {
namespace {

constexpr std::size_t kStatePieceBytes = kChunksPerCheckpointPart * kChunkElements * sizeof(float);

wire::CheckpointContents contents_of(const std::vector<States>& parts) {
  wire::CheckpointContents contents;
  for (const auto& [header, frames] : parts) {
    const auto key = static_cast<int>(header.key());
    if (!header.residual()) {
      contents.mutable_arrays()->Resize(std::max(contents.arrays_size(), key + 1), 0);
      contents.set_arrays(key, header.arrays());
    } else if (header.chunks(0) == 0) {
      contents.add_residuals(header.key());
    }
  }
  return contents;
}

}  // namespace

void check_state_name(const std::string& name) {
  if (is_state_name(name)) return;
  fail("'{:.200}' cannot name a state: use up to 100 letters, digits, dots, dashes and underscores",
       name);
}

void CheckpointSender::begin(std::uint64_t number) {
  if (std::exchange(number_, number) == number) return;
  queued_ = 0;
  in_background_ = false;
  sizes_.clear();
}

void CheckpointSender::enqueue(Packet<wire::ToScheduler> packet) {
  packet.header.mutable_checkpoint()->set_number(number_);
  const std::uint64_t window = job_->welcome().checkpoints().window_bytes();
  const std::uint64_t before = std::exchange(queued_, queued_ + bytes_in(packet.payloads));
  in_background_ = in_background_ || (window > 0 && before >= window);
  if (!in_background_) return job_->cluster().send(std::move(packet));
  if (!thread_) thread_.emplace();
  thread_->post(0, [job = job_, number = number_, needed = before - window + 1,
                    packet = std::move(packet)]() mutable {
    try {
      if (job->status().await_written(number, needed)) job->cluster().send(std::move(packet));
    } catch (const std::exception&) {
      job->on_failure(std::current_exception());
    }
  });
}

void CheckpointSender::write_state(std::uint64_t number, const std::string& name,
                                   std::span<const std::byte> bytes) {
  begin(number);
  JobStatus& status = job_->status();
  std::uint64_t& size = sizes_[name];
  do {
    const std::uint64_t needed = queued_ - std::min(queued_, most_unsent_);
    if (needed > 0 && !status.has_written(number, needed)) {
      wire::ToScheduler message;
      message.mutable_checkpoint()->set_number(number);
      message.mutable_checkpoint()->set_waiting(wire::CheckpointPart::TO_GO_ON);
      job_->cluster().tell(std::move(message));
      wire::Activity::Call call;
      call.set_kind(wire::Activity::Call::SCHEDULER);
      const Activity::Question question(job_->accounts()->activity(), call);
      status.await_written(number, needed);
    }
    status.require_running();
    if (status.has_gathered(number)) return;  // it was given up
    const std::span<const std::byte> first = bytes.first(std::min(bytes.size(), kStatePieceBytes));
    Packet<wire::ToScheduler> packet{.payloads = to_frames(first)};
    wire::StatePiece& piece = *packet.header.mutable_checkpoint()->mutable_piece();
    piece.set_name(name);
    piece.set_offset(std::exchange(size, size + first.size()));
    piece.set_bytes(first.size());
    enqueue(std::move(packet));
    bytes = bytes.subspan(first.size());
  } while (!bytes.empty());
}

void CheckpointSender::finish(std::uint64_t number, std::uint64_t step, std::string program_state,
                              std::vector<States> states) {
  begin(number);
  // This overtakes the named states, since the servers' values wait for it.
  wire::ToScheduler opening;
  wire::CheckpointPart& part = *opening.mutable_checkpoint();
  part.set_number(number);
  part.set_step(step);
  part.set_program_state(std::move(program_state));
  *part.mutable_contents() = contents_of(states);
  job_->cluster().tell(std::move(opening));
  for (States& each : states) {
    auto [header, frames] = std::move(each);
    Packet<wire::ToScheduler> packet{.payloads = std::move(frames)};
    *packet.header.mutable_checkpoint()->mutable_states() = std::move(header);
    enqueue(std::move(packet));
  }
  Packet<wire::ToScheduler> last;
  last.header.mutable_checkpoint()->set_last(true);
  enqueue(std::move(last));
}

void read_saved_state(JobConnection& job, std::mutex& reading, const std::string& name,
                      std::uint64_t offset, std::span<std::byte> bytes) {
  const auto& states = job.welcome().checkpoints().states();
  const auto state = std::find_if(states.begin(), states.end(),
                                  [&](const auto& saved) { return saved.name() == name; });
  if (state == states.end()) fail("the job resumes no checkpoint with a state '{:.200}'", name);
  if (job.welcome().joining())
    fail(
        "a worker that joins a running job takes its state from the others, not from a checkpoint");
  if (offset > state->bytes() || bytes.size() > state->bytes() - offset) {
    fail("cannot read {} bytes from byte {} of the state '{}', which has {}", bytes.size(), offset,
         name, state->bytes());
  }
  const std::lock_guard lock(reading);
  while (!bytes.empty()) {
    const std::size_t count = std::min<std::uint64_t>(bytes.size(), kMostStateBytesAsked);
    wire::ToScheduler message;
    wire::StatePiece& piece = *message.mutable_checkpoint()->mutable_piece();
    piece.set_name(name);
    piece.set_offset(offset);
    piece.set_bytes(count);
    const wire::ToMember answer = job.ask(std::move(message), Wait::kCheckpoint);
    const std::string& read = answer.checkpoint().piece().answer();
    if (read.size() != count) fail("the scheduler sent a malformed part of the state '{}'", name);
    std::memcpy(bytes.data(), read.data(), count);
    bytes = bytes.subspan(count);
    offset += count;
  }
}

}  // namespace paceline
