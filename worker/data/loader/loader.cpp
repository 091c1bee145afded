#include "worker/data/loader/loader.h"

#include <pthread.h>

#include <algorithm>
#include <condition_variable>
#include <cstring>
#include <deque>
#include <exception>
#include <map>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "common/base/error.h"
#include "common/base/random.h"
#include "common/files/host_resources.h"
#include "worker/data/loader/batch_buffers.h"
#include "worker/data/loader/class_guard.h"
#include "worker/data/loader/cpu_placement.h"
#include "worker/data/loader/input_trial.h"
#include "worker/data/loader/pool_sizer.h"
#include "worker/data/loader/sample_decoder.h"

namespace paceline {
namespace {

constexpr int kMaxThreads = 1024;
// The first batch is always late.
constexpr std::uint64_t kLateBeforeTrial = 2;

// Streams under a sample's seed.
constexpr std::uint64_t kAugmentationStream = 0;
constexpr std::uint64_t kDropoutStream = 1;

const LoaderOptions& validated(const LoaderOptions& options) {
  validate(options.augmentation, options.shape);
  if (options.batch < 1) fail<UsageError>("a batch needs at least 1 image, not {}", options.batch);
  if (options.depth < 1) fail<UsageError>("a loader holds at least 1 batch, not {}", options.depth);
  if (options.threads < 1 || options.threads > kMaxThreads) {
    fail<UsageError>("decoding takes 1 to {} threads, not {}", kMaxThreads, options.threads);
  }
  return options;
}

// How many samples a thread takes at once. Copying a small raw image costs less than a lock.
int samples_per_claim(const Dataset& dataset, ImageShape shape) {
  constexpr std::size_t kBytesPerClaim = 64 << 10;
  return dataset.native_shape() ? static_cast<int>(kBytesPerClaim / shape.size()) + 1 : 1;
}

// Pages lie on the node of the thread that first touches them.
BatchBuffers allocate_near(const LoaderOptions& options) {
  const ThreadBinding binding(options.cpus);
  return {options.shape, options.batch, options.depth};
}

}  // namespace

// All threads work on the oldest request that has samples left, so batches finish in order.
// Threads start when they are first wanted, and those beyond the wanted number rest.
class Loader::Pool {
 public:
  Pool(const Dataset& dataset, const LoaderOptions& options)
      : dataset_(dataset),
        options_(validated(options)),
        claim_(samples_per_claim(dataset, options.shape)),
        cores_(options.cores > 0 ? options.cores : available_cores()),
        buffers_(allocate_near(options)),
        class_guard_(dataset),
        sizer_({options.threads, cores_, options.on_demand}),
        slots_(options.depth) {
    if (options.cache != nullptr && !dataset.native_shape()) {
      cache_.emplace(*options.cache, dataset.size(), options.shape.channels, options.cache_side);
    }
    for (int slot = 0; slot < options.depth; ++slot) free_.push_back(slot);
  }

  ~Pool() {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
    has_work_.notify_all();
    resized_.notify_all();
  }

  void request(std::uint64_t epoch, Range positions) {
    invariant(positions.begin <= positions.end &&
                  positions.size() <= static_cast<std::uint64_t>(options_.batch) &&
                  (positions.size() == 0 || positions.end <= dataset_.size()),
              "a request does not fit the batch or the data set");
    const int count = static_cast<int>(positions.size());
    std::unique_lock lock(mutex_);
    invariant(!free_.empty(), "more batches were requested than the loader's depth");
    resize();
    const int slot = free_.back();
    free_.pop_back();
    slots_[slot] = {.epoch = epoch, .begin = positions.begin, .count = count};
    requested_.push_back(slot);
    if (count > 0) unclaimed_.push_back(slot);
    const int wanted = std::min(active_, (count + claim_ - 1) / claim_);
    lock.unlock();
    for (int i = 0; i < wanted; ++i) has_work_.notify_one();
  }

  Batch next() {
    std::unique_lock lock(mutex_);
    invariant(!requested_.empty(), "a batch was awaited but never requested");
    const int index = requested_.front();
    requested_.pop_front();
    Slot& slot = slots_[index];
    slot.cost.interval = Clock::now() - last_taken_;
    slot.cost.late = slot.done < slot.count;
    late_in_a_row_ = slot.cost.late ? late_in_a_row_ + 1 : 0;
    finished_.wait(lock, [&] { return slot.done == slot.count; });
    last_taken_ = Clock::now();
    sizer_.observe(slot.cost);
    lock.unlock();

    Batch batch;
    batch.lease_ = {this, Batch::Release{index}};
    const BatchBuffers::Arrays arrays = buffers_.arrays(index);
    batch.skipped = skip_failures(slot, arrays);
    batch.count = slot.count - static_cast<int>(batch.skipped.size());
    batch.images = arrays.images;
    batch.labels = arrays.labels;
    batch.seeds = arrays.seeds;
    batch.ids = arrays.ids;
    return batch;
  }

  void release(int slot) {
    const std::lock_guard lock(mutex_);
    free_.push_back(slot);
  }

  std::span<std::byte> memory() const { return buffers_.block(); }

  int active_threads() {
    const std::lock_guard lock(mutex_);
    return active_;
  }

  InputUsage take_usage() {
    const std::lock_guard lock(mutex_);
    InputUsage usage = std::exchange(usage_, {});
    usage.cores = cores_;
    usage.threads = options_.threads;
    usage.data_samples = dataset_.size();
    usage.raw = dataset_.native_shape().has_value();
    usage.cache_bytes = cache_ ? options_.cache->size() : 0;
    if (trial_ == Trial::kUnwanted && late_in_a_row_ >= kLateBeforeTrial) {
      trial_ = Trial::kWanted;
      has_work_.notify_one();
    }
    return usage;
  }

 private:
  using Failures = std::map<int, std::exception_ptr>;  // by place in the batch

  enum class Trial : std::uint8_t { kUnwanted, kWanted, kMade };

  // A request and its progress, in samples.
  struct Slot {
    std::uint64_t epoch = 0;
    std::uint64_t begin = 0;
    int count = 0;
    int claimed = 0;
    int done = 0;
    Failures failures;
    BatchCost cost;
  };

  // Under the lock.
  void resize() {
    const int wanted = sizer_.threads();
    if (wanted == active_) return;
    while (std::ssize(threads_) < wanted) {
      auto decoder = std::make_unique<SampleDecoder>(
          dataset_, options_.shape, options_.augmentation, cache_ ? &*cache_ : nullptr);
      threads_.emplace_back([this, own = std::move(decoder), number = std::ssize(threads_)] {
        ::pthread_setname_np(::pthread_self(), "decode");
        const ThreadBinding binding(options_.cpus);
        work(*own, static_cast<int>(number));
      });
    }
    active_ = wanted;
    // A thread that is to rest must not stay where it could take another's wake-up.
    has_work_.notify_all();
    resized_.notify_all();
  }

  void work(SampleDecoder& decoder, int number) {
    std::unique_lock lock(mutex_);
    while (!stopping_) {
      if (number >= active_) {
        resized_.wait(lock);
      } else if (trial_ == Trial::kWanted) {
        make_trial(lock);
      } else if (unclaimed_.empty()) {
        has_work_.wait(lock);
      } else {
        take_claim(decoder, lock);
      }
    }
  }

  void make_trial(std::unique_lock<std::mutex>& lock) {
    trial_ = Trial::kMade;
    lock.unlock();
    const std::optional<InputTrial> trial = try_other_forms(dataset_, options_);
    lock.lock();
    usage_.trial = trial;
  }

  void take_claim(SampleDecoder& decoder, std::unique_lock<std::mutex>& lock) {
    const int index = unclaimed_.front();
    Slot& slot = slots_[index];
    const int first = slot.claimed;
    const int count = std::min(claim_, slot.count - first);
    slot.claimed += count;
    if (slot.claimed == slot.count) unclaimed_.pop_front();

    const Time began = Clock::now();
    if (at_work_++ == 0) active_since_ = began;

    lock.unlock();
    const Seconds start = thread_cpu_time();
    Failures failures = fill(decoder, index, first, count);
    const Seconds working = thread_cpu_time() - start;
    lock.lock();

    slot.failures.merge(failures);
    slot.cost.working += working;
    const Seconds blocked = decoder.take_time_blocked();
    slot.cost.blocked += blocked;
    const Time now = Clock::now();
    --at_work_;
    usage_.samples += count;
    usage_.bytes += decoder.take_bytes_read();
    usage_.active += now - std::exchange(active_since_, now);
    usage_.occupied += now - began;
    usage_.blocked += blocked;
    usage_.working += working;
    slot.done += count;
    if (slot.done == slot.count) finished_.notify_all();
  }

  Failures fill(SampleDecoder& decoder, int index, int first, int count) {
    const Slot& slot = slots_[index];
    const BatchBuffers::Arrays arrays = buffers_.arrays(index);
    const EpochPermutation order(dataset_.size(), options_.seed, slot.epoch);
    const std::size_t image_bytes = options_.shape.size();
    Failures failures;
    for (int i = first; i < first + count; ++i) {
      const std::uint64_t sample = options_.shuffle ? order[slot.begin + i] : slot.begin + i;
      const std::uint64_t seed = sample_seed(options_.seed, slot.epoch, sample);
      arrays.ids[i] = sample;
      arrays.labels[i] = dataset_.label(sample);
      arrays.seeds[i] = derive_seed(seed, kDropoutStream);
      try {
        decoder.decode(sample, Random(derive_seed(seed, kAugmentationStream)),
                       {arrays.images + i * image_bytes, image_bytes});
      } catch (...) {
        failures[i] = std::current_exception();
      }
    }
    return failures;
  }

  DamagedSample damage_or_throw(std::uint64_t sample, const std::exception_ptr& failure) {
    const std::string location = dataset_.describe_sample(sample);
    try {
      std::rethrow_exception(failure);
    } catch (const Error& error) {
      if (!options_.skip_damaged || dynamic_cast<const DamagedData*>(&error) == nullptr) {
        fail("cannot use {}: {}", location, error.what());
      }
      if (options_.guard_classes) class_guard_.check(sample, error.what());
      return {location, error.what()};
    }
  }

  // Closes the gaps that damaged samples left in a finished batch, and keeps the others in order.
  std::vector<DamagedSample> skip_failures(const Slot& slot, const BatchBuffers::Arrays& arrays) {
    std::vector<DamagedSample> skipped;
    if (slot.failures.empty()) return skipped;
    const std::size_t image_bytes = options_.shape.size();
    for (int from = slot.failures.begin()->first; from < slot.count; ++from) {
      if (const auto failure = slot.failures.find(from); failure != slot.failures.end()) {
        skipped.push_back(damage_or_throw(arrays.ids[from], failure->second));
        continue;
      }
      const std::size_t to = from - skipped.size();
      std::memcpy(arrays.images + to * image_bytes, arrays.images + from * image_bytes,
                  image_bytes);
      arrays.labels[to] = arrays.labels[from];
      arrays.seeds[to] = arrays.seeds[from];
      arrays.ids[to] = arrays.ids[from];
    }
    return skipped;
  }

  const Dataset& dataset_;
  const LoaderOptions options_;
  const int claim_;
  const int cores_;
  BatchBuffers buffers_;
  std::optional<ImageCache> cache_;
  ClassGuard class_guard_;

  std::mutex mutex_;
  std::condition_variable has_work_;
  std::condition_variable resized_;
  std::condition_variable finished_;
  PoolSizer sizer_;
  int active_ = 0;
  int at_work_ = 0;
  Time active_since_;  // and not yet counted
  InputUsage usage_;
  std::uint64_t late_in_a_row_ = 0;  // batches
  Trial trial_ = Trial::kUnwanted;
  bool stopping_ = false;
  Time last_taken_ = Clock::now();
  std::vector<Slot> slots_;
  std::vector<int> free_;
  std::deque<int> requested_;  // oldest first, until next() takes them
  std::deque<int> unclaimed_;  // those with samples that no thread has begun

  std::vector<std::jthread> threads_;  // last, so that they end first
};

void Loader::Batch::Release::operator()(Pool* pool) const { pool->release(slot); }

Loader::Loader(const Dataset& dataset, const LoaderOptions& options)
    : pool_(std::make_unique<Pool>(dataset, options)) {}

Loader::~Loader() = default;

std::uint64_t Loader::memory_needed(const LoaderOptions& options) {
  return BatchBuffers::bytes_needed(options.shape, options.batch, options.depth);
}

void Loader::request(std::uint64_t epoch, Range positions) { pool_->request(epoch, positions); }

Batch Loader::next() { return pool_->next(); }

std::span<std::byte> Loader::memory() { return pool_->memory(); }

InputUsage Loader::take_usage() { return pool_->take_usage(); }

int Loader::active_threads() const { return pool_->active_threads(); }

}  // namespace paceline
