#include "common/table/row_order.h"

#include <bit>
#include <memory>
#include <numeric>

namespace paceline {

// Places are spread evenly between the least and the greatest, so that counting them into as many
// buckets leaves little to do for an insertion sort.
std::vector<std::uint32_t> row_order_of(std::span<const std::uint64_t> ids) {
  const std::size_t count = ids.size();
  if (count == 0) return {};
  std::uint64_t least = ~std::uint64_t{0};
  std::uint64_t greatest = 0;
  for (const std::uint64_t id : ids) {
    least = std::min(least, place_of(id));
    greatest = std::max(greatest, place_of(id));
  }
  const int bucket_bits = static_cast<int>(std::bit_width(count));
  const int shift = std::max(static_cast<int>(std::bit_width(greatest - least)) - bucket_bits, 0);
  const auto bucket_of = [&](std::uint64_t place) { return (place - least) >> shift; };

  std::vector<std::uint32_t> starts(bucket_of(greatest) + 1);
  std::uint32_t fullest = 0;
  for (const std::uint64_t id : ids) fullest = std::max(fullest, ++starts[bucket_of(place_of(id))]);
  std::exclusive_scan(starts.begin(), starts.end(), starts.begin(), std::uint32_t{0});

  struct Entry {
    std::uint64_t place;
    std::uint32_t index;
  };
  const auto memory = std::make_unique_for_overwrite<Entry[]>(count);
  const std::span entries(memory.get(), count);
  for (std::uint32_t i = 0; i < count; ++i) {
    const std::uint64_t place = place_of(ids[i]);
    entries[starts[bucket_of(place)]++] = {place, i};
  }

  // Ids that were chosen by place, such as those of two pieces of a scan, are not spread so.
  constexpr std::uint32_t kMostInABucket = 64;
  if (fullest > kMostInABucket) {
    std::ranges::sort(entries, {}, &Entry::place);
  } else {
    // Most buckets have two ids at most. This orders those, with no branch to mispredict.
    Entry carried = entries[0];
    for (std::size_t i = 1; i < count; ++i) {
      const Entry next = entries[i];
      const std::uint64_t swaps = carried.place > next.place ? ~std::uint64_t{0} : 0;
      const std::uint64_t places = (carried.place ^ next.place) & swaps;
      const auto indices = static_cast<std::uint32_t>((carried.index ^ next.index) & swaps);
      entries[i - 1] = {carried.place ^ places, carried.index ^ indices};
      carried = {next.place ^ places, next.index ^ indices};
    }
    entries[count - 1] = carried;
    for (std::size_t i = 1; i < count; ++i) {
      const Entry entry = entries[i];
      std::size_t j = i;
      for (; j > 0 && entries[j - 1].place > entry.place; --j) entries[j] = entries[j - 1];
      entries[j] = entry;
    }
  }
  starts.resize(count);
  std::ranges::transform(entries, starts.begin(), &Entry::index);
  return starts;
}

}  // namespace paceline
