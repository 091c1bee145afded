#include "scheduler/checkpoint/checkpoint_writer.h"

#include <atomic>
#include <condition_variable>
#include <deque>
#include <mutex>
#include <optional>
#include <utility>

#include "common/base/error.h"
#include "scheduler/checkpoint/checkpoint_files.h"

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
  State(CheckpointFolder place, int count) : folder(std::move(place)), keep(count) {}

  Outcome publish(const Checkpoint& checkpoint) const {
    Outcome outcome{.step = checkpoint.step};
    try {
      // A network that has diverged must not push its sound checkpoints out.
      const KeyState* key =
          checkpoint.model_json.empty() ? nullptr : find_nonfinite(checkpoint.keys);
      if (key != nullptr) fail("key '{}' holds a NaN or an infinity", key->name);
      outcome.removed = folder.make_room(folder.free_bytes());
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
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<Checkpoint> waiting;
  bool writing = false;
  std::atomic<bool> abandoned = false;
  std::vector<Outcome> outcomes;
};

CheckpointWriter::CheckpointWriter(const CheckpointFolder& folder, int keep)
    : state_(std::make_shared<State>(folder, keep)) {}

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
