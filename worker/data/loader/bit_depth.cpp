#include "worker/data/loader/bit_depth.h"

#include <algorithm>
#include <cstdint>
#include <vector>

#include "common/base/error.h"
#include "worker/data/image/image_decoder.h"
#include "worker/data/loader/data_order.h"

namespace paceline {

void check_bit_depth(const Dataset& dataset) {
  if (dataset.native_shape()) return;
  const std::uint64_t tried = std::min<std::uint64_t>(dataset.size(), 32);
  const EpochPermutation mixed(dataset.size(), 0, 0);
  ImageDecoder decoder;
  std::vector<std::uint8_t> buffer;
  std::vector<std::uint64_t> dark;
  for (std::uint64_t i = 0; i < tried; ++i) {
    try {
      decoder.open(dataset.read(mixed[i], buffer));
      if (decoder.traits().within_12_bits) {
        dark.push_back(mixed[i]);
      } else if (decoder.traits().sixteen_bits || 2 * (i + 1 - dark.size()) >= tried) {
        return;
      }
    } catch (const Error&) {
      continue;  // the loader reports it, if it ever needs that image
    }
  }
  if (2 * dark.size() <= tried) return;
  fail(
      "{} uses at most 12 of its 16 bits, as does every 16-bit image among {} tried.\n"
      "In 8 bits they would be nearly black. Scale them, as for 12 bits with\n"
      "`convert IN -evaluate multiply 16 -depth 8 OUT.png`.",
      dataset.describe_sample(dark.front()), tried);
}

}  // namespace paceline
