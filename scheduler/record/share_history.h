#pragma once

#include <cstdint>
#include <map>
#include <nlohmann/json_fwd.hpp>
#include <set>
#include <string>

#include "proto/reports.pb.h"

namespace paceline {

// How the workers of a balanced job divide its batch.
class ShareHistory {
 public:
  enum class Change : std::uint8_t { kNone, kSlight, kLarge };

  // `report` has shares. Equal ones at the start are no change.
  Change add(const wire::InputReport& report);

  // Of the latest shares.
  std::string log_line() const;
  nlohmann::ordered_json to_json() const;  // null if there are none

 private:
  std::map<int, std::uint64_t> shares_;  // by rank
  std::set<int> capped_;
  std::uint64_t from_step_ = 0;
  int changes_ = 0;
};

}  // namespace paceline
