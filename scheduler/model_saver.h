#pragma once

#include <cstdint>
#include <deque>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "scheduler/checkpoint/final_model.h"
#include "scheduler/checkpoint/model_collector.h"
#include "scheduler/checkpoint/model_writer.h"
#include "scheduler/export/table_export.h"
#include "scheduler/job/job.h"

namespace paceline {

// Writes a job's final model as it comes, from the servers or from a worker, and lets them send no
// faster than the disk takes it. For one thread at a time.
class ModelSaver {
 public:
  // Removes what a killed scheduler has left. A worker that runs `alone` has no loop to come back
  // in, so `answer` then waits for the disk.
  ModelSaver(std::shared_ptr<RunDisk> disk, int servers, bool alone);

  // For Finish.window.
  std::uint32_t window() const { return window_; }

  // Throws Error or StrayMessage for a message that makes no sense.
  void on_event(const job_event::Any& event);

  // Tells those that wait for room, and keeps the servers until their tables are read. The
  // descriptor is readable when that may be due.
  void answer(Job& job);
  int descriptor() const { return wakeup_->fd(); }

  // Whether some member may be waiting for the disk.
  bool under_way() const { return collected_ || tables_ || streamed_.owes_answer(); }

  // For a job that has succeeded, whose workers may have `wanted` no model. It waits for the disk.
  // Throws Error, which says where the weights are if they are anywhere.
  SavedModel save(bool wanted);

  // Removes what was not saved.
  void discard();

 private:
  // A server's message, which is taken once so many bytes are written.
  struct Receipt {
    std::string peer;
    std::uint64_t bytes = 0;
  };

  DraftWriter& collected();
  void steer_tables(Job& job);
  void begin_tables();
  SavedModel publish(WeightsDraft& draft, const Nonfinite& nonfinite) const;

  std::shared_ptr<RunDisk> disk_;
  int servers_;
  bool alone_;
  std::uint32_t window_;
  std::shared_ptr<Wakeup> wakeup_ = std::make_shared<Wakeup>();
  ModelCollector collector_;
  std::optional<DraftWriter> collected_;
  std::deque<Receipt> receipts_;
  ModelWriter streamed_;  // which takes the place of the keys, if a worker sends one
  std::vector<wire::Key> keys_;
  bool tables_are_due_ = false;  // there are some, and it is not settled what becomes of them
  std::optional<TableExport> tables_;
};

}  // namespace paceline
