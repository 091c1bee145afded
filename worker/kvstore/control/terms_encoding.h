#pragma once

#include "proto/control.pb.h"
#include "worker/kvstore/terms.h"

namespace paceline {

inline Terms decode(const wire::Terms& terms) {
  Terms decoded{.generation = terms.generation(),
                .step = terms.step(),
                .members = static_cast<int>(terms.members()),
                .place = static_cast<int>(terms.place()),
                .members_before = static_cast<int>(terms.members_before()),
                .joined = terms.joined(),
                .state = terms.program_state(),
                .checkpoint = terms.stop(),
                .stop = terms.stop(),
                .repeat_validation = terms.repeat_validation(),
                .next_lease = terms.next_lease(),
                .open_leases = {terms.open_leases().begin(), terms.open_leases().end()}};
  for (const wire::Terms::Debt& debt : terms.lost()) {
    decoded.lost.push_back(
        {static_cast<int>(debt.rank()), static_cast<int>(debt.place()), debt.first_step()});
  }
  return decoded;
}

}  // namespace paceline
