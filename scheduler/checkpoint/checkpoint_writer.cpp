#include "scheduler/checkpoint/checkpoint_writer.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "common/base/error.h"
#include "common/program/checkpoint_options.h"
#include "scheduler/checkpoint/checkpoint_files.h"
#include "scheduler/checkpoint/nonfinite.h"

namespace paceline {
namespace {

constexpr Seconds kTidyingUp{0.5};
constexpr std::uint64_t kMostWaitingBytes = std::uint64_t{64} << 20;

std::uint64_t memory_of(const Checkpoint& checkpoint) {
  std::uint64_t bytes = 0;
  for (const KeyState& key : checkpoint.keys) {
    for (const Payload& chunk : key.arrays.front()) {
      bytes += chunk.values.size_bytes() * (key.arrays.size() + key.residuals.size());
    }
  }
  return bytes;
}

}  // namespace

struct CheckpointWriter::State {
  State(CheckpointFolder place, std::optional<int> count, std::uint64_t resumed_infinities)
      : folder(std::move(place)),
        keep(count.value_or(kUsuallyKept)),
        spared(count.value_or(0) - 1),
        infinities(resumed_infinities) {}

  Outcome publish(const Checkpoint& checkpoint) {
    Outcome outcome{.step = checkpoint.step};
    try {
      // A run that has diverged, or may have, must not push its sound checkpoints out.
      const Nonfinite found = find_nonfinite(checkpoint.keys, !checkpoint.model_json.empty());
      if (!found.fault.empty()) throw Error(found.fault);
      if (found.infinities > infinities) outcome.pinned = folder.pin_newest();
      if (found.infinities == 0) folder.unpin();
      infinities = found.infinities;
      outcome.removed = folder.make_room(folder.free_bytes(), spared);
      outcome.path = folder.publish(checkpoint.step, keep, [&](const std::filesystem::path& draft) {
        outcome.bytes = write_checkpoint(checkpoint, draft, abandoned);
      });
    } catch (const std::exception& error) {
      outcome.error = explain(error);
    }
    return outcome;
  }

  void run() {
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [&] { return abandoned || !waiting.empty(); });
      if (waiting.empty()) return;
      std::optional<Checkpoint> checkpoint = std::move(waiting.front());
      waiting.pop_front();
      writing = true;
      lock.unlock();
      Outcome outcome = publish(*checkpoint);
      checkpoint.reset();
      lock.lock();
      if (outcome.error.empty() || !abandoned) outcomes.push_back(std::move(outcome));
      writing = false;
      changed.notify_all();
    }
  }

  const CheckpointFolder folder;
  const int keep;
  const int spared;          // on a full disk
  std::uint64_t infinities;  // in the last checkpoint
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Checkpoint> waiting;
  bool writing = false;
  std::atomic<bool> abandoned = false;
  std::vector<Outcome> outcomes;
};

CheckpointWriter::CheckpointWriter(const CheckpointFolder& folder, std::optional<int> keep,
                                   std::uint64_t infinities)
    : state_(std::make_shared<State>(folder, keep, infinities)) {}

CheckpointWriter::~CheckpointWriter() {
  if (!thread_.joinable()) return;
  abandon();
  if (await(kTidyingUp)) {
    thread_.join();
  } else {
    thread_.detach();
  }
}

bool CheckpointWriter::submit(Checkpoint checkpoint) {
  if (!thread_.joinable()) thread_ = std::thread([state = state_] { state->run(); });
  const std::lock_guard lock(state_->mutex);
  if (state_->abandoned) return false;
  std::deque<Checkpoint>& waiting = state_->waiting;
  const std::uint64_t bytes = memory_of(checkpoint);
  waiting.push_back(std::move(checkpoint));
  const bool full =
      std::ssize(waiting) > state_->keep || bytes * waiting.size() > kMostWaitingBytes;
  const bool skips = full && waiting.size() > 1;
  if (skips) waiting.pop_front();
  state_->changed.notify_all();
  return skips && state_->writing;
}

bool CheckpointWriter::await(Seconds timeout) {
  std::unique_lock lock(state_->mutex);
  return state_->changed.wait_for(lock, timeout,
                                  [&] { return !state_->writing && state_->waiting.empty(); });
}

void CheckpointWriter::abandon() {
  const std::lock_guard lock(state_->mutex);
  state_->abandoned = true;
  state_->waiting.clear();
  state_->changed.notify_all();
}

std::vector<CheckpointWriter::Outcome> CheckpointWriter::take_outcomes() {
  const std::lock_guard lock(state_->mutex);
  return std::exchange(state_->outcomes, {});
}

}  // namespace paceline
