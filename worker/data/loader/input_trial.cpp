#include "worker/data/loader/input_trial.h"

#include <algorithm>
#include <exception>
#include <vector>

#include "common/base/random.h"
#include "common/files/host_resources.h"
#include "worker/data/augment/image_packer.h"
#include "worker/data/loader/sample_decoder.h"

namespace paceline {
namespace {

using File = std::vector<std::uint8_t>;

constexpr std::uint64_t kImages = 12;
// Enormous images make do with fewer.
constexpr Seconds kTimeLimit{0.3};

class OneImage final : public Dataset {
 public:
  OneImage() : Dataset({0}) {}

  std::string describe_sample(std::uint64_t /*sample*/) const override { return "a trial image"; }
  std::span<const std::uint8_t> read(std::uint64_t /*sample*/, File& /*buffer*/) const override {
    return file_;
  }

  void set(std::span<const std::uint8_t> file) { file_ = file; }

 private:
  std::span<const std::uint8_t> file_;
};

// As ImageNet's 256 is to its 224.
int side_for(const LoaderOptions& options) {
  if (options.augmentation.resize > 0) return options.augmentation.resize;
  if (options.cache_side > 0) return options.cache_side;
  return std::max(options.shape.width, options.shape.height) * 8 / 7;
}

}  // namespace

std::optional<InputTrial> try_other_forms(const Dataset& dataset, const LoaderOptions& options) {
  constexpr std::uint64_t kMostCached = std::uint64_t{256} << 20;
  if (dataset.native_shape()) return std::nullopt;
  const int side = side_for(options);
  const EpochPermutation order(dataset.size(), options.seed, 0);
  ImagePacker packer({.resize = side});
  OneImage image;
  SampleDecoder plain(image, options.shape, options.augmentation);
  File buffer;
  File pixels(options.shape.size());
  InputTrial trial{.side = side};  // sums, until the end
  std::uint64_t images = 0;
  const Seconds start = thread_cpu_time();
  for (std::uint64_t i = 0; i < std::min(kImages, dataset.size()); ++i) {
    if (images > 0 && thread_cpu_time() - start > kTimeLimit) break;
    const auto time = [&](SampleDecoder& decoder) {
      const Seconds before = thread_cpu_time();
      decoder.decode(0, Random(derive_seed(options.seed, i)), pixels);
      return (thread_cpu_time() - before).count();
    };
    try {
      image.set(packer.prepare(dataset.read(order[i], buffer)));
      // The first pass also allocates.
      if (images == 0) time(plain);
      const double as_packed = time(plain);
      CacheMemory memory(kMostCached);
      ImageCache cache(memory, 1, options.shape.channels, side);
      SampleDecoder caching(image, options.shape, options.augmentation, &cache);
      time(caching);
      trial.cached_cost += time(caching);
      trial.packed_cost += as_packed;
      trial.cached_bytes += memory.used();
      ++images;
    } catch (const std::exception&) {
      continue;  // the loader reports it, if it ever needs that image
    }
  }
  if (images == 0) return std::nullopt;
  trial.packed_cost /= static_cast<double>(images);
  trial.cached_cost /= static_cast<double>(images);
  trial.cached_bytes /= images;
  trial.free_bytes = available_memory();
  return trial;
}

}  // namespace paceline
