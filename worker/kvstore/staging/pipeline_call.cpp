#include "worker/kvstore/staging/pipeline_call.h"

namespace paceline {

void PipelineCall::form_groups() {
  std::uint64_t room = 0;
  for (const KeyCall& key_call : exchanged_keys()) {
    for (std::uint32_t index = 0; index < count_slices(key_call.key->count); ++index) {
      const KeySlice slice{&key_call, index};
      if (slice.extent().count > room) {
        groups.emplace_back();
        room = kSliceElements;
      }
      room -= slice.extent().count;
      groups.back().slices.push_back(slice);
    }
  }
  for (std::size_t number = 0; number < groups.size(); ++number) await_group(number);
  unsent = unanswered = groups.size();
  branches = groups.size() + (exchanged < key_calls.size() ? 1 : 0);
}

void PipelineCall::await_group(std::size_t number) {
  Group& group = groups[number];
  group.sent = false;
  group.in_flight = group.slices.size();
  for (const KeySlice& slice : group.slices) {
    awaited[{slice.call->key->number, slice.index}] = {number, slice.call->request.pushes()};
  }
}

}  // namespace paceline
