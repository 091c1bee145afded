#include "worker/data/loader/class_guard.h"

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <vector>

#include "common/base/error.h"
#include "common/base/units.h"
#include "worker/data/image/image_decoder.h"

namespace paceline {
namespace {

constexpr std::size_t kMostTriedInClass = 16;

// A thumbnail costs least, and shows as well that every byte decodes.
bool decodes_whole(const Dataset& dataset, std::uint64_t sample) {
  try {
    std::vector<std::uint8_t> buffer;
    const std::span<const std::uint8_t> stored = dataset.read(sample, buffer);
    if (dataset.native_shape()) return true;
    ImageDecoder decoder;
    const Size size = decoder.open(stored);
    std::uint8_t pixel = 0;
    decoder.render({{0, 0, 1.0 * size.width, 1.0 * size.height}, {1, 1}},
                   MutablePixels::packed(&pixel, {1, 1}, 1), false);
    return true;
  } catch (const DamagedData&) {
    return false;
  }
}

}  // namespace

void ClassGuard::check(std::uint64_t sample, std::string_view reason) {
  const int label = dataset_.label(sample);
  const std::lock_guard lock(mutex_);
  if (sound_labels_.contains(label)) return;

  std::vector<std::uint64_t> members;
  for (std::uint64_t i = 0; i < dataset_.size(); ++i) {
    if (dataset_.label(i) == label) members.push_back(i);
  }
  const std::size_t tried = std::min(members.size(), kMostTriedInClass);
  std::size_t unusable = 0;
  // It ends once half are known to be usable.
  for (std::size_t i = 0; i < tried && 2 * (i - unusable) < tried; ++i) {
    if (!decodes_whole(dataset_, members[i * members.size() / tried])) ++unusable;
  }
  // Where most classes have one image, as in a small validation set, any accident costs a class.
  const bool accident = unusable == 1 && dataset_.size() < 2ULL * dataset_.classes();
  if (accident || 2 * unusable <= tried) {
    sound_labels_.insert(label);
    return;
  }
  const std::vector<std::string>& names = dataset_.info().class_names;
  fail(
      "class {} would be lost: {} of {} cannot be used.\n"
      "One such image is {}: {}\n"
      "Convert or replace them. To go on without them, give --max-bad-samples.",
      label < std::ssize(names) ? fmt::format("'{}'", names[label]) : std::to_string(label),
      unusable,
      tried == members.size() ? fmt::format("its {}", format_count(tried, "image"))
                              : fmt::format("{} tried among its {} images", tried, members.size()),
      dataset_.describe_sample(sample), reason);
}

}  // namespace paceline
