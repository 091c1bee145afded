#pragma once

#include <filesystem>
#include <future>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "scheduler/checkpoint/draft_writer.h"
#include "scheduler/export/row_collector.h"
#include "scheduler/job/job.h"

namespace paceline {

// Writes the model file of a job with tables. Their rows come from the servers once all workers
// have left, no faster than the disk takes them. The rest of the model is written to a file of its
// own, as in any job, and copied at the end. Only `complete` and `discard` wait for the disk.
class TableExport {
 public:
  // The model without its tables.
  struct Rest {
    ModelSource source;
    std::filesystem::path file;         // that a worker has sent
    std::vector<TensorHeader> tensors;  // or else those that the servers will
    std::string description;
  };

  // `wakeup` is signalled when `steer` may have more to do.
  TableExport(std::shared_ptr<RunDisk> disk, std::vector<ExportedTable> tables, int shards,
              Rest rest, std::shared_ptr<Wakeup> wakeup);

  void receive(const wire::RowAnswer& answer, std::span<const Payload> frames);
  void on_shard_moved(int shard) { rows_.on_shard_moved(shard); }
  void steer(Job& job);

  // Until all rows have come, or it has failed, which `complete` then tells.
  bool needs_servers() const { return error_.empty() && !(file_ && rows_.complete()); }
  bool waits_for_disk() const { return needs_servers() && !rows_.awaits_answers(); }
  Nonfinite nonfinite() const { return rows_.nonfinite(); }

  // Adds the tensors of `rest`, which is null if there are none. Throws Error.
  WeightsDraft& complete(const WeightsDraft* rest);
  void discard();

 private:
  // What only the disk can tell.
  struct Survey {
    std::vector<TensorHeader> tensors;
    double room = 0;
  };

  void plan(Survey survey);

  std::shared_ptr<RunDisk> disk_;
  std::shared_ptr<Wakeup> wakeup_;
  std::string description_;
  RowCollector rows_;
  std::future<Survey> survey_;
  SafetensorsPlan plan_;
  std::vector<TensorHeader> tensors_;  // the rest's come first
  std::optional<DraftWriter> file_;    // once there is a plan
  std::string error_;
};

}  // namespace paceline
