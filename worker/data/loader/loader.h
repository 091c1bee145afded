#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "worker/data/augment/augmentation.h"
#include "worker/data/dataset/dataset.h"
#include "worker/data/loader/batch_view.h"
#include "worker/data/loader/data_order.h"
#include "worker/image_shape.h"
#include "worker/input_usage.h"
#include "worker/range.h"

namespace paceline {

class CacheMemory;

struct LoaderOptions {
  ImageShape shape;  // of the output: 1 or 3 channels
  Augmentation augmentation;
  bool shuffle = false;  // false: position i is sample i
  std::uint64_t seed = 0;
  int batch = 1;                 // the most samples in one request
  int threads = 1;               // the most that read and decode
  int depth = 2;                 // the most batches requested or held at once
  int cores = 0;                 // the most that decode at once; 0: as many as this process has
  bool on_demand = false;        // fewer threads work while that keeps up with next()
  std::vector<int> cpus;         // that the threads and the batches' memory stay with; none: any
  bool skip_damaged = false;     // otherwise a damaged sample fails its batch
  bool guard_classes = false;    // so does one that is skipped, if ClassGuard objects
  CacheMemory* cache = nullptr;  // for decoded images; outlives the loader
  int cache_side = 0;            // their shorter side, at most; 0: as stored
};

// Prepares batches ahead of their use, on a pool of threads, in memory that it allocates once.
// A sample's bytes, and whether it is skipped, depend on the options' shape, augmentation and seed,
// on the cache's side if there is a cache, on the epoch and on the sample, and on nothing else. All
// methods may be called from any thread.
class Loader {
  class Pool;

 public:
  // The lease of one batch's buffers, which go back to the loader on destruction.
  class Batch : public BatchView {
   public:
    std::vector<DamagedSample> skipped;  // left out of the view, in order

   private:
    friend class Pool;
    struct Release {
      int slot;
      void operator()(Pool* pool) const;
    };
    std::unique_ptr<Pool, Release> lease_;
  };

  // `dataset` outlives the loader, and the loader outlives its batches. Throws UsageError for
  // options that cannot work.
  Loader(const Dataset& dataset, const LoaderOptions& options);
  // Abandons open requests; waits only for the images being decoded.
  ~Loader();

  // The size that memory() has under these options, to check it before allocating.
  static std::uint64_t memory_needed(const LoaderOptions& options);

  // Asks for the samples at `positions` of that epoch's order, which may be none. Never blocks.
  // The caller keeps requested plus held batches at or under `depth`.
  void request(std::uint64_t epoch, Range positions);

  // Waits for the oldest request. If a sample failed and is not skipped, throws an Error that names
  // the first of them; that uses up the request, and the loader goes on.
  Batch next();

  // The one page-aligned block that holds every batch's buffers, so that a device can pin it.
  std::span<std::byte> memory();

  // How many threads may work now.
  int active_threads() const;

  // What the threads have done since the last call. If batches have been late, one of them makes an
  // InputTrial, once.
  InputUsage take_usage();

 private:
  std::unique_ptr<Pool> pool_;
};

using Batch = Loader::Batch;

}  // namespace paceline
