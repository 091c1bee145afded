#pragma once

#include <memory>
#include <optional>
#include <span>
#include <string>
#include <unordered_set>
#include <vector>

#include "worker/data/loader/image_cache.h"
#include "worker/kvstore/kvstore.h"
#include "worker/train/config/settings.h"
#include "worker/train/input/feed.h"

namespace paceline {

// A run's data sets, and the feeds that read them.
class Inputs {
 public:
  // Opens the data, in the classes of the first weights. `resumed_labels` is the
  // label_fingerprint() of a checkpoint. `flags` and `store` outlive it.
  Inputs(const Flags& flags, const Inheritance& inherited,
         std::optional<std::uint64_t> resumed_labels, KVStore& store);

  // Fills in what defaults take from the data.
  void add_to(RunContext& context) const;

  // Of the training set; none without one.
  std::optional<std::uint64_t> label_fingerprint() const {
    return training_ ? std::optional(training_->fingerprint()) : std::nullopt;
  }
  std::optional<std::uint64_t> image_fingerprint() const {
    return training_ ? std::optional(training_images_) : std::nullopt;
  }

  int label_offset() const { return label_offset_; }

  // By label; none if the classes have no names.
  const std::vector<std::string>& class_names() const { return class_names_; }

  // Throws Error if the data does not suit the network, or the cache does not fit in memory.
  void check(const Settings& settings) const;

  // Bytes of host memory that one worker's feeds will take.
  double memory_needed(const Settings& settings) const;
  // What each further sample of a batch would add to that.
  double memory_per_sample(const Settings& settings) const;

  // Lines for the start of a run.
  std::vector<Setting> describe(const Settings& settings) const;

  // They last as long as this object. Their batches are pinned for `device` unless it is null, and
  // decoded beside `gpus`, which are PCI addresses.
  Feeds make_feeds(const Settings& settings, Device* device, std::vector<std::string> gpus);

 private:
  std::unique_ptr<Dataset> open(const std::string& path, const std::string& index_path, Split split,
                                int numbered_classes);
  void number_as_resumed(std::uint64_t labels);
  // These two throw once the job has failed.
  void report_warning(const std::string& text);
  void report_skipped(std::span<const DamagedSample> damage);
  void check_label_offset();
  std::vector<const Dataset*> sets() const;

  // The options of the pool and the cache, which all feeds share.
  LoaderOptions pool_options(const Settings& settings, std::vector<std::string> gpus) const;
  // About what the cache will come to hold; 0 without one.
  double cache_bytes(const Settings& settings) const;

  const Flags* flags_;
  KVStore* store_;
  std::vector<std::string> class_names_;
  int label_offset_;
  std::uint64_t max_bad_samples_ = 0;
  std::unordered_set<std::string> skipped_;  // the locations that were reported
  std::unique_ptr<Dataset> training_;
  std::unique_ptr<Dataset> validation_;
  std::uint64_t training_images_ = 0;  // fingerprints
  std::uint64_t validation_images_ = 0;
  std::optional<CacheMemory> cache_;
  std::unique_ptr<Feed> training_feed_;
  std::unique_ptr<Feed> validation_feed_;
};

}  // namespace paceline
