#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "worker/kvstore/local/local_options.h"
#include "worker/kvstore/local/own_weights.h"

namespace paceline {

class KVStore;

// One worker's side of local steps. The worker trains weights of its own. Fragments of them take
// turns to go to the servers, as differences from the shared weights, and the outer step's result
// is merged some steps later. docs/reference/local-steps-design.md has the rules.
//
// Without --min-workers all workers take the same steps, and timing changes no byte. With it, or in
// an async store, rounds close on a quorum, and each worker goes at its own pace.
//
// For one thread at a time, on which OwnWeights is called; the coding has a thread of its own. It
// keeps one float32 copy of the tensors, and one of the fragments under way. A store may have
// several, for different tensors, and must outlive them. Calls throw the job's failure.
class LocalSteps {
 public:
  // Collective, as KVStore::init is: each tensor becomes a key. It reads `own`, which must outlive
  // it, and sets it to the shared weights: worker 0's, a checkpoint's, or a running job's. A joiner
  // makes it before its first regroup. Throws UsageError for options that make no sense.
  LocalSteps(KVStore& store, std::span<const LocalTensor> tensors, OwnWeights& own,
             const LocalOptions& options);
  LocalSteps(const LocalSteps&) = delete;
  LocalSteps& operator=(const LocalSteps&) = delete;
  ~LocalSteps();

  // After each inner step, also one that had no samples or was skipped. Most calls only count. It
  // waits if a reply is due and has not come; under a quorum that is after three periods. Own
  // weights that are no longer finite are not sent, and fail this worker.
  void after_step(std::uint64_t samples);

  // Collective. Sends all that is unsent, and leaves exactly the shared weights on every worker.
  // Under a quorum, the point at which all are known to call it is just after a regroup.
  void synchronize();

  // Collective. The own weights at place 0 become everybody's, and the outer state is cleared.
  // If that worker is lost before it has sent them all, those of the next place do.
  void restart();

  // Waits until this worker's rounds have ended, and merges nothing. KVStore's checkpoint and close
  // do so too. Without a quorum so do its regroup and wait_all, and no later byte changes.
  void await_rounds();

  // The shared values of a whole tensor, as last heard of. It waits for no other member.
  void read_shared(std::size_t tensor, std::span<float> values) const;

  // Whether rounds close on a quorum.
  bool has_quorum() const;

  // Collective, just before KVStore::checkpoint. Without a quorum it writes this worker's own
  // weights, unmerged replies and place in the schedule, as the state NAME-RANK, and changes no
  // later byte. With one it synchronizes, and the servers then hold all.
  void save(const std::string& name = "local-steps");

  // Before the first step. Takes that state back from the checkpoint that the job resumes. Returns
  // false, on all workers, if there is none or it is of other workers, tensors or options; training
  // then goes on from the shared weights.
  bool restore(const std::string& name = "local-steps");

 private:
  struct Impl;
  std::unique_ptr<Impl> impl_;
};

}  // namespace paceline
