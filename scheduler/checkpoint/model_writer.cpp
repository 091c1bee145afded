#include "scheduler/checkpoint/model_writer.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "common/base/error.h"
#include "common/files/atomic_file.h"
#include "common/protocol/byte_frames.h"
#include "common/run/run_directory.h"

namespace paceline {
namespace {

constexpr std::string_view kModelDraft = ".model-draft";
// Beyond this, a worker that pauses has to wait.
constexpr std::uint64_t kMostUnwrittenBytes = std::uint64_t{16} << 20;

wire::ModelAnswer model_replaced() {
  wire::ModelAnswer answer;
  answer.set_error("another worker began to save one meanwhile.\n  Save it on one worker alone.");
  return answer;
}

}  // namespace

// Shared with its thread, which alone uses the file until it has finished.
struct ModelWriter::Draft {
  struct Part {
    std::vector<Payload> frames;
    std::uint64_t bytes = 0;
  };

  // Nothing once there will be no more.
  std::optional<Part> next_part() {
    std::unique_lock lock(mutex);
    changed.wait(lock, [&] { return !parts.empty() || whole || !error.empty(); });
    if (!error.empty()) throw Error(error);
    if (parts.empty()) return std::nullopt;
    Part part = std::move(parts.front());
    parts.pop_front();
    return part;
  }

  void write(const Part& part) {
    std::uint64_t left = part.bytes;
    for (const Payload& frame : part.frames) {
      const std::size_t size = std::min<std::uint64_t>(left, frame.values.size_bytes());
      file.value().write(std::as_bytes(frame.values).first(size));
      left -= size;
    }
    const std::lock_guard lock(mutex);
    const bool was_full = unwritten > kMostUnwrittenBytes;
    unwritten -= part.bytes;
    if (was_full && unwritten <= kMostUnwrittenBytes) tell();
  }

  void run(const std::filesystem::path& path) {
    try {
      AtomicFile& opened = file.emplace(path, kModelDraft);
      while (const std::optional<Part> part = next_part()) write(*part);
      opened.sync();
    } catch (const std::exception& failure) {
      give_up(explain(failure));
    }
    std::unique_lock lock(mutex);
    if (!error.empty()) {
      lock.unlock();
      file.reset();
      lock.lock();
    }
    finished = true;
    tell();
  }

  void give_up(const std::string& cause) {
    const std::lock_guard lock(mutex);
    if (error.empty()) error = cause;
    parts.clear();
    changed.notify_all();
  }

  void tell() {
    changed.notify_all();
    wakeup->signal();
  }

  std::shared_ptr<Wakeup> wakeup;
  std::optional<AtomicFile> file;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Part> parts;
  std::uint64_t unwritten = 0;  // bytes
  bool whole = false;           // no more parts will come
  bool finished = false;        // the thread has
  std::string error;
};

ModelWriter::ModelWriter(std::filesystem::path directory, bool blocks)
    : directory_(std::move(directory)), blocks_(blocks) {
  remove_drafts(directory_, kModelDraft);
}

void ModelWriter::begin(const Member& worker) {
  if (std::exchange(asking_, false)) answers_.push_back({sender_, model_replaced()});
  if (draft_) draft_->give_up("it was replaced");
  sender_ = worker.peer;
  sender_name_ = worker.name();
  ended_ = false;
  std::shared_ptr<Draft> earlier = std::exchange(draft_, std::make_shared<Draft>());
  draft_->wakeup = wakeup_;
  std::thread([draft = draft_, earlier = std::move(earlier),
               path = directory_ / kWeightsFile]() mutable {
    earlier.reset();  // which removes its file
    draft->run(path);
  }).detach();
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
  const std::lock_guard lock(draft_->mutex);
  if (!draft_->error.empty()) return;
  if (part.bytes() > 0) draft_->parts.push_back({packet.payloads, part.bytes()});
  draft_->unwritten += part.bytes();
  draft_->whole = ended_;
  draft_->changed.notify_all();
}

void ModelWriter::worker_lost(const Member& worker) {
  if (!draft_ || worker.peer != sender_) return;
  asking_ = false;
  if (!ended_) draft_->give_up(sender_name_ + " was lost before it had sent all of it");
}

std::vector<ModelWriter::Answer> ModelWriter::take_answers() {
  wakeup_->clear();
  if (asking_) {
    Draft& draft = *draft_;
    const auto ready = [&] {
      return draft.finished ||
             (!ended_ && draft.error.empty() && draft.unwritten <= kMostUnwrittenBytes);
    };
    std::unique_lock lock(draft.mutex);
    if (blocks_) draft.changed.wait(lock, ready);
    if (ready()) {
      answers_.emplace_back(Answer{sender_}).message.set_error(draft.error);
      asking_ = false;
    }
  }
  return std::exchange(answers_, {});
}

std::filesystem::path ModelWriter::whole_draft() {
  Draft& draft = *draft_;
  if (!ended_) draft.give_up(sender_name_ + " did not send all of it");
  std::unique_lock lock(draft.mutex);
  draft.changed.wait(lock, [&] { return draft.finished; });
  if (!draft.error.empty()) fail("the model was not saved: {}", draft.error);
  return draft.file.value().draft();
}

void ModelWriter::publish(const std::filesystem::path& path) {
  whole_draft();
  draft_->file.value().commit_as(path);
}

void ModelWriter::discard() {
  constexpr Seconds kRemovalTime{0.5};
  asking_ = false;
  const std::shared_ptr<Draft> draft = std::exchange(draft_, nullptr);
  if (!draft) return;
  draft->give_up("the job has ended");
  std::unique_lock lock(draft->mutex);
  if (draft->changed.wait_for(lock, kRemovalTime, [&] { return draft->finished; })) {
    draft->file.reset();
  } else {
    remove_drafts(directory_, kModelDraft);
  }
}

}  // namespace paceline
