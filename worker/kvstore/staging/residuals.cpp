#include "worker/kvstore/staging/residuals.h"

#include <algorithm>
#include <array>

#include "common/base/error.h"
#include "common/tensor/update_kernels.h"

namespace paceline {

std::span<float> Residuals::of(const KeyInfo& key) {
  if (!keys_.contains(key.number)) keys_[key.number] = {&key, pool_.allocate_floats(key.count)};
  return keys_[key.number].values;
}

void Residuals::save(const KeyInfo& key) {
  const std::span<const float> values = of(key);
  keys_.at(key.number).saved.assign(values.begin(), values.end());
}

void Residuals::roll_back(const KeyInfo& key) {
  const Residual& residual = keys_.at(key.number);
  std::ranges::copy(residual.saved, residual.values.begin());
}

void Residuals::copy_to(std::vector<States>& packets) const {
  wire::ChunkStates header;
  header.set_residual(true);
  for (const auto& [number, residual] : keys_) {
    const Payload copy = copy_payload(residual.values);
    append_states(*residual.key, header, {&copy, 1}, packets);
  }
}

void Residuals::restore(const KeyInfo& key, const States& states) {
  if (states.header.arrays() != 1) fail("the residual of key '{}' is not one array", key.name);
  for_each_frame(key, states, [&](std::size_t, std::uint64_t first, std::span<const float> values) {
    const std::span<float> total = of(key).subspan(first, values.size());
    weighted_sum(std::array<Term, 2>{{{total.data()}, {values.data()}}}, total);
  });
}

}  // namespace paceline
