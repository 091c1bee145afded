#pragma once

#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "common/base/page_pool.h"
#include "worker/kvstore/staging/chunk_states.h"

namespace paceline {

// What 2-bit compression has not yet sent, for each key that it has met. For one thread; a transfer
// in flight has its key's residual to itself.
class Residuals {
 public:
  // Zero at first. It lives as long as this does.
  std::span<float> of(const KeyInfo& key);

  // So that a step which is skipped leaves no trace. No transfer of the key is in flight.
  void save(const KeyInfo& key);
  void roll_back(const KeyInfo& key);

  void copy_to(std::vector<States>& packets) const;

  // Adds, so that one worker can take over what several had left.
  void restore(const KeyInfo& key, const States& states);

 private:
  struct Residual {
    const KeyInfo* key = nullptr;
    std::span<float> values;
    std::vector<float> saved;
  };

  PagePool pool_;
  std::map<std::uint32_t, Residual> keys_;
};

}  // namespace paceline
