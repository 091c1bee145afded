#pragma once

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <vector>

#include "common/base/clock.h"
#include "common/run/checkpoint_folder.h"
#include "scheduler/checkpoint/checkpoint.h"

namespace paceline {

// Publishes checkpoints on a thread of its own, so that a slow disk holds up nothing else. For one
// calling thread at a time.
class CheckpointWriter {
 public:
  struct Outcome {
    std::uint64_t step = 0;
    std::filesystem::path path;
    std::uint64_t bytes = 0;
    std::string error;                           // empty: it was published
    std::vector<std::filesystem::path> removed;  // early, to make room for it
    std::filesystem::path pinned;                // the last before more values became infinite
  };

  // A number to `keep` that was asked for holds on a full disk too. `infinities` are those of the
  // checkpoint that the run has resumed.
  CheckpointWriter(const CheckpointFolder& folder, std::optional<int> keep,
                   std::uint64_t infinities = 0);
  CheckpointWriter(const CheckpointWriter&) = delete;
  CheckpointWriter& operator=(const CheckpointWriter&) = delete;
  // Abandons what is not yet published, and does not wait long for a disk that hangs.
  ~CheckpointWriter();

  // Never blocks. The newest waits for its turn, and so do others that will be kept, up to 64 MiB
  // in all. Returns whether this took another's place.
  bool submit(Checkpoint checkpoint);

  // Returns whether all is written.
  bool await(Seconds timeout);

  // Nothing more is published, unless it is all but done.
  void abandon();

  std::vector<Outcome> take_outcomes();

 private:
  struct State;
  std::shared_ptr<State> state_;
  std::thread thread_;
};

}  // namespace paceline
