#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <vector>

#include "worker/data/loader/batch_view.h"
#include "worker/data/loader/loader.h"
#include "worker/device/device.h"
#include "worker/input_usage.h"

namespace paceline {

// Batches, in the order asked for.
class Feed {
 public:
  // The most that may be asked for and not yet taken.
  static constexpr int kDepth = 3;

  virtual ~Feed() = default;

  virtual void request(std::uint64_t epoch, Range positions) = 0;

  // Waits for the oldest request, and lends it to `use`. Damaged samples are left out, so it may
  // have fewer than were asked for, or none.
  virtual void take(const std::function<void(const BatchView&)>& use) = 0;

  // What loading has cost since the last call.
  virtual InputUsage take_usage() { return {}; }
};

struct Feeds {
  Feed* training = nullptr;    // null if there are no steps
  Feed* validation = nullptr;  // null: no validation
  std::uint64_t validation_samples = 0;
  std::uint64_t validation_lost = 0;  // besides those, to damage that was found on opening
};

// Called with the samples that a batch lacks, before it is lent.
using SkipObserver = std::function<void(std::span<const DamagedSample>)>;

// Decodes ahead, into memory pinned for `device` unless that is null. The depth in `options` is
// ignored.
std::unique_ptr<Feed> make_file_feed(const Dataset& data, LoaderOptions options, Device* device,
                                     SkipObserver on_skip);

// The same random images and labels every time: samples `first` onwards of an endless set.
std::unique_ptr<Feed> make_synthetic_feed(const LoaderOptions& options, int classes,
                                          std::uint64_t first, Device& device);

}  // namespace paceline
