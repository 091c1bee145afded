#pragma once

#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "common/base/wakeup.h"
#include "common/protocol/packet.h"
#include "scheduler/job/roster.h"

namespace paceline {

// Writes the model file that a worker streams, on a thread of its own, so that a slow disk holds up
// only that worker. It stays a hidden draft until `publish`. For one calling thread at a time.
class ModelWriter {
 public:
  struct Answer {
    std::string peer;
    wire::ModelAnswer message;
  };

  // Removes the drafts that a killed scheduler has left in the run directory. With `blocks`,
  // `take_answers` waits for the disk, for a caller that has no loop to come back in.
  ModelWriter(std::filesystem::path directory, bool blocks);
  ModelWriter(const ModelWriter&) = delete;
  ModelWriter& operator=(const ModelWriter&) = delete;
  ~ModelWriter() { discard(); }

  // A new file replaces any earlier one. Throws StrayMessage for a part that makes no sense.
  void receive(const Member& worker, const Packet<wire::ToScheduler>& packet);
  void worker_lost(const Member& worker);

  // The descriptor is readable when there may be some.
  std::vector<Answer> take_answers();
  int descriptor() const { return wakeup_->fd(); }

  // Whether some worker has begun to send a file, whatever became of that.
  bool begun() const { return draft_ != nullptr; }

  // Waits for that file, and returns where it lies. Throws Error unless it is whole.
  std::filesystem::path whole_draft();

  // The tensors of that file in which the worker allows a NaN.
  const std::set<std::string>& may_be_nonfinite() const { return may_be_nonfinite_; }

  // Gives it its name. Throws likewise.
  void publish(const std::filesystem::path& path);

  // Removes the draft. It does not wait long for a disk that hangs.
  void discard();

 private:
  struct Draft;

  void begin(const Member& worker);

  std::filesystem::path directory_;
  bool blocks_;
  std::shared_ptr<Wakeup> wakeup_ = std::make_shared<Wakeup>();
  std::shared_ptr<Draft> draft_;
  std::string sender_;  // the connection of the draft's worker
  std::string sender_name_;
  bool ended_ = false;   // it has sent all
  bool asking_ = false;  // it waits for an answer
  std::set<std::string> may_be_nonfinite_;
  std::vector<Answer> answers_;
};

}  // namespace paceline
