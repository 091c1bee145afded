#include "worker/kvstore/relay.h"

#include <algorithm>

#include "common/error.h"
#include "common/wire_conversion.h"

namespace paceline {

std::span<const std::uint32_t> Relay::own_of(std::span<const std::uint32_t> chunks) const {
  return {std::ranges::lower_bound(chunks, first_chunk),
          std::ranges::lower_bound(chunks, end_chunk)};
}

void Relay::gather(Extent extent, std::string_view key, std::uint64_t step) const {
  std::vector<Term> pieces = terms;
  for (Term& piece : pieces) piece.values += extent.offset;
  if (weighted_sum(pieces, {sum + extent.offset, extent.count}) || !must_be_finite) return;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    if (terms[i].values != sum && !all_finite({pieces[i].values, extent.count})) {
      throw Error(nonfinite_gradient_message(ranks[i], key, step));
    }
  }
}

void Relay::spread(Extent extent, const float* reply) const {
  for (float* target : targets) {
    copy_streaming({reply + extent.offset, extent.count}, target + extent.offset);
  }
}

}  // namespace paceline
