#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/base/wakeup.h"
#include "common/program/checkpoint_options.h"
#include "common/run/run_disk.h"
#include "scheduler/checkpoint/outline.h"
#include "scheduler/checkpoint/tables/table_chain.h"

namespace paceline {

// Writes and publishes checkpoints on a thread of its own, so that a slow disk holds up nothing
// else. Of those that have come whole and wait for the disk, the newest stays, and so do others
// that will be kept, up to 64 MiB in all. For one calling thread at a time.
class CheckpointWriter final : public CheckpointSink {
 public:
  struct Outcome {
    std::uint64_t step = 0;
    std::filesystem::path path;
    std::uint64_t bytes = 0;
    std::uint64_t shared_bytes = 0;              // more, in links to earlier checkpoints' files
    std::string error;                           // empty: it was published
    std::vector<std::filesystem::path> removed;  // early, to make room for it
    std::filesystem::path pinned;                // the last before more values became infinite
    bool given_up = false;                       // so it tells only of what was removed
    bool overtaken = false;                      // a later one has been given up
  };

  // A number to `keep` that was asked for holds on a full disk too. `infinities` are those of the
  // checkpoint that the run has resumed, and so is the `chain`. `wakeup` is signalled when there is
  // room again.
  CheckpointWriter(std::shared_ptr<RunDisk> disk, const CheckpointOptions& options,
                   std::uint64_t infinities = 0,
                   std::shared_ptr<Wakeup> wakeup = std::make_shared<Wakeup>(),
                   std::optional<TableChain> chain = std::nullopt);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  // Abandons what is not yet published, and does not wait long for a disk that hangs.
  ~CheckpointWriter() override;

  void add(checkpoint_write::Any write) override;
  void give_up() override;
  std::optional<std::vector<std::uint64_t>> tables_since() const override;
  bool has_room() const override;
  Seconds stalled_for() const override;
  void insist() override;

  // From now on time is short, so tables are rather not written whole.
  void hurry();
  // When the thread last took up a write, or got on with one.
  Time last_progress() const;

  // Whether some checkpoint has given way to a later one.
  bool has_skipped() const;

  // Returns whether all is written.
  bool await(Seconds timeout);

  // Nothing more is published, unless it is all but done.
  void abandon();

  std::vector<Outcome> take_outcomes();

 private:
  struct Queue;
  class Publisher;
  std::shared_ptr<Queue> queue_;
  std::shared_ptr<Publisher> publisher_;
  std::thread thread_;
};

}  // namespace paceline
