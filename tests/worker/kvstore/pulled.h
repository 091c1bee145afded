#pragma once

#include <vector>

#include "worker/kvstore/kvstore.h"

namespace paceline {

inline std::vector<float> pulled(KVStore& store, const Key& key, std::size_t count) {
  std::vector<float> values(count);
  store.pull(key, values).wait();
  return values;
}

}  // namespace paceline
