#pragma once

#include <string>
#include <string_view>

#include "common/program/member_config.h"

namespace paceline {

struct StoreType {
  std::string name;                // as given, in lower case
  bool distributed = false;        // uses servers
  bool async = false;              // each push is an update of its own
  bool reduces_on_device = false;  // otherwise on the host

  // Takes MXNet's spellings, in any case. Throws UsageError for any other.
  static StoreType parse(std::string_view name);

  // The same for a store of `member`, whose job it must suit. No name means dist_device_sync in a
  // job, and otherwise device.
  static StoreType choose(std::string_view name, const MemberConfig& member);
};

}  // namespace paceline
