#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>

#include "worker/kvstore/table.h"

namespace paceline {

// What a store knows of a table. It never changes after init.
struct TableInfo {
  TableExchange* exchange = nullptr;
  std::uint32_t number = 0;  // of its key
  std::string name;
  TableSpec spec;
  std::optional<RowOptimizer> optimizer;
  Shape row_sparse_shape;
  DType type = DType::kFloat32;
};

// Programs have ids with a sign, as their libraries do. Below the store they are only bits.
inline std::span<const std::uint64_t> as_unsigned(RowIds ids) {
  return {reinterpret_cast<const std::uint64_t*>(ids.data()), ids.size()};
}

inline RowIds as_signed(std::span<const std::uint64_t> ids) {
  return {reinterpret_cast<const std::int64_t*>(ids.data()), ids.size()};
}

}  // namespace paceline
