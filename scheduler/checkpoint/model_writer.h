#pragma once

#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "common/protocol/packet.h"
#include "scheduler/checkpoint/draft_writer.h"
#include "scheduler/job/roster.h"

namespace paceline {

// Writes the model file that a worker streams, so that a slow disk holds up only that worker. For
// one calling thread at a time.
class ModelWriter {
 public:
  struct Answer {
    std::string peer;
    wire::ModelAnswer message;
  };

  // `wakeup` is signalled when there may be answers.
  ModelWriter(std::shared_ptr<RunDisk> disk, std::shared_ptr<Wakeup> wakeup);

  // A new file replaces any earlier one. Throws StrayMessage for a part that makes no sense.
  void receive(const Member& worker, const Packet<wire::ToScheduler>& packet);
  void worker_lost(const Member& worker);

  std::vector<Answer> take_answers();
  bool owes_answer() const { return asking_; }

  // Whether some worker has begun to send a file, whatever became of that.
  bool begun() const { return draft_.has_value(); }

  // Whether all of it has come, and then whether it is on the disk.
  bool is_writing() const { return draft_ && ended_ && !draft_->progress().finished; }
  bool is_whole() const {
    return draft_ && ended_ && !is_writing() && draft_->progress().error.empty();
  }

  // Waits for that file. Throws Error unless it is whole.
  WeightsDraft& whole_draft();

  // The tensors of that file in which the worker allows a NaN.
  const std::set<std::string>& may_be_nonfinite() const { return may_be_nonfinite_; }
  // The names that it wants for the job's tables.
  const std::vector<wire::ModelPart::Table>& tables() const { return tables_; }

  // As DraftWriter::discard.
  void discard();

 private:
  void begin(const Member& worker);

  std::shared_ptr<RunDisk> disk_;
  std::shared_ptr<Wakeup> wakeup_;
  std::optional<DraftWriter> draft_;
  std::uint64_t received_ = 0;  // bytes of it
  std::string sender_;          // the connection of the draft's worker
  std::string sender_name_;
  bool ended_ = false;   // it has sent all
  bool asking_ = false;  // it waits for an answer
  std::set<std::string> may_be_nonfinite_;
  std::vector<wire::ModelPart::Table> tables_;
  std::vector<Answer> answers_;
};

}  // namespace paceline
