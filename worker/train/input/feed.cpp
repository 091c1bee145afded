#include "worker/train/input/feed.h"

#include <algorithm>
#include <deque>

#include "common/base/random.h"
#include "worker/data/loader/batch_buffers.h"

namespace paceline {
namespace {

class FileFeed final : public Feed {
 public:
  FileFeed(const Dataset& data, const LoaderOptions& options, Device* device, SkipObserver on_skip)
      : loader_(data, options), on_skip_(std::move(on_skip)) {
    if (device != nullptr) pin_ = device->pin(loader_.memory());
  }

  void request(std::uint64_t epoch, Range positions) override { loader_.request(epoch, positions); }

  void take(const std::function<void(const BatchView&)>& use) override {
    const Batch batch = loader_.next();
    on_skip_(batch.skipped);
    use(batch);
  }

  InputUsage take_usage() override { return loader_.take_usage(); }

 private:
  Loader loader_;
  SkipObserver on_skip_;
  Memory pin_;
};

class SyntheticFeed final : public Feed {
 public:
  SyntheticFeed(const LoaderOptions& options, int classes, std::uint64_t first, Device& device)
      : buffers_(options.shape, options.batch, 1) {
    const BatchBuffers::Arrays arrays = buffers_.arrays(0);
    std::uint8_t* pixel = arrays.images;
    for (int i = 0; i < options.batch; ++i) {
      arrays.seeds[i] = sample_seed(options.seed, 0, first + i);
      Random random(arrays.seeds[i]);
      arrays.labels[i] = static_cast<std::int32_t>(random.below(classes));
      pixel = std::generate_n(pixel, options.shape.size(),
                              [&] { return static_cast<std::uint8_t>(random.bits()); });
    }
    pin_ = device.pin(buffers_.block());
  }

  void request(std::uint64_t /*epoch*/, Range positions) override {
    counts_.push_back(static_cast<int>(positions.size()));
  }

  void take(const std::function<void(const BatchView&)>& use) override {
    const BatchBuffers::Arrays arrays = buffers_.arrays(0);
    const int count = counts_.front();
    counts_.pop_front();
    use({count, arrays.images, arrays.labels, arrays.seeds});
  }

 private:
  std::deque<int> counts_;  // of the open requests
  BatchBuffers buffers_;
  Memory pin_;
};

}  // namespace

std::unique_ptr<Feed> make_file_feed(const Dataset& data, LoaderOptions options, Device* device,
                                     SkipObserver on_skip) {
  options.depth = Feed::kDepth;
  return std::make_unique<FileFeed>(data, options, device, std::move(on_skip));
}

std::unique_ptr<Feed> make_synthetic_feed(const LoaderOptions& options, int classes,
                                          std::uint64_t first, Device& device) {
  return std::make_unique<SyntheticFeed>(options, classes, first, device);
}

}  // namespace paceline
