#include "scheduler/checkpoint/checkpoint_reader.h"

#include <condition_variable>
#include <deque>
#include <mutex>
#include <utility>

#include "common/base/error.h"
#include "common/base/signal_free_thread.h"

namespace paceline {

CheckpointOrder complete(CheckpointRead read, SavedCheckpoint& checkpoint) {
  auto& [role, rank, part, payloads] = read.order;
  if (part.has_piece()) {
    wire::StatePiece& piece = *part.mutable_piece();
    piece.set_answer(checkpoint.read_state(piece.name(), piece.offset(), piece.bytes()));
  }
  if (read.rows) payloads = checkpoint.tables().read(*read.rows, part.table());
  for (const std::uint32_t chunk : part.states().chunks()) {
    for (const ArrayId& array : read.arrays)
      payloads.push_back(checkpoint.read(array, read.layout, chunk));
  }
  return std::move(read.order);
}

struct CheckpointReader::State {
  void run() {
    std::unique_lock lock(mutex);
    for (;;) {
      changed.wait(lock, [&] { return closed || !reads.empty(); });
      if (closed) return;
      CheckpointRead read = std::move(reads.front());
      reads.pop_front();
      reading = true;
      lock.unlock();
      try {
        CheckpointOrder order = complete(std::move(read), *checkpoint);
        lock.lock();
        orders.push_back(std::move(order));
      } catch (const std::exception& failure) {
        if (!lock) lock.lock();
        error = explain(failure);
      }
      reading = false;
      wakeup->signal();
    }
  }

  const std::shared_ptr<SavedCheckpoint> checkpoint;
  const std::shared_ptr<Wakeup> wakeup;
  std::mutex mutex;
  std::condition_variable changed;
  std::deque<CheckpointRead> reads;
  std::vector<CheckpointOrder> orders;
  std::string error;
  bool reading = false;
  bool closed = false;
};

CheckpointReader::CheckpointReader(std::shared_ptr<SavedCheckpoint> checkpoint,
                                   std::shared_ptr<Wakeup> wakeup)
    : state_(new State{std::move(checkpoint), std::move(wakeup)}),
      thread_(signal_free_thread([state = state_] { state->run(); })) {}

CheckpointReader::~CheckpointReader() {
  std::unique_lock lock(state_->mutex);
  state_->closed = true;
  state_->changed.notify_all();
  const bool reading = state_->reading;
  lock.unlock();
  if (reading) {
    thread_.detach();
  } else {
    thread_.join();
  }
}

void CheckpointReader::submit(std::vector<CheckpointRead> reads) {
  if (reads.empty()) return;
  const std::lock_guard lock(state_->mutex);
  for (CheckpointRead& read : reads) state_->reads.push_back(std::move(read));
  state_->changed.notify_all();
}

std::vector<CheckpointOrder> CheckpointReader::take_orders() {
  const std::lock_guard lock(state_->mutex);
  if (!state_->error.empty())
    fail("cannot go on from the checkpoint: {}", std::exchange(state_->error, {}));
  return std::exchange(state_->orders, {});
}

}  // namespace paceline
