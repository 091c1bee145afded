#include "worker/kvstore/exchange/relay.h"

#include <memory>

#include "common/base/error.h"
#include "common/protocol/wire_conversion.h"
#include "common/tensor/stored_chunk.h"

namespace paceline {

void Relay::gather(Extent extent, std::string_view key, std::uint64_t step) const {
  std::vector<Term> terms;
  std::vector<std::unique_ptr<float[]>> widened;
  for (const Source& source : sources) {
    std::span<const float> values(source.values + extent.offset, extent.count);
    if (source.type != DType::kFloat32) {
      widened.push_back(std::make_unique_for_overwrite<float[]>(extent.count));
      values = load_chunk(values, source.type, {widened.back().get(), extent.count});
    }
    terms.push_back({values.data(), source.factor});
  }
  float* total = sum + extent.offset;
  if (weighted_sum(terms, {total, extent.count}) || !must_be_finite) return;
  for (std::size_t i = 0; i < terms.size(); ++i) {
    if (terms[i].values != total && !all_finite({terms[i].values, extent.count})) {
      throw Error(nonfinite_gradient_message(sources[i].rank, key, step));
    }
  }
}

void Relay::spread(Extent extent, const float* reply) const {
  for (const HostArray<float>& target : targets) {
    const std::span<const float> values(reply + extent.offset, extent.count);
    float* room = target.data + extent.offset;
    if (target.data == reply) {
      store_chunk(std::vector(values.begin(), values.end()), target.type, room);
    } else {
      store_chunk(values, target.type, room);
    }
  }
}

}  // namespace paceline
