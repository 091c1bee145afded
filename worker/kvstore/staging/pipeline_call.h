#pragma once

#include <cstddef>
#include <future>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "worker/kvstore/staging/key_call.h"
#include "worker/kvstore/ticket.h"

namespace paceline {

struct PendingStep;

// One call of a store, from Pipeline::submit until its ticket is done.
struct PipelineCall {
  // Slices that are gathered and scattered together: as many as one full slice has elements.
  struct Group {
    std::vector<KeySlice> slices;
    std::size_t in_flight = 0;
    bool sent = false;
    std::vector<Transfer> held;  // in a whole step: the pushes, until their second round
  };
  struct Place {
    std::size_t group = 0;
    bool pushes = false;
  };

  std::vector<KeyCall> key_calls;  // those for the exchange first
  std::size_t exchanged = 0;
  std::vector<Group> groups;
  std::map<SliceId, Place> awaited;  // slices without a reply
  int priority = 0;
  std::size_t blocked = 0;            // keys with an earlier call
  std::size_t unsent = 0;             // groups
  std::size_t unanswered = 0;         // groups
  std::size_t branches = 0;           // unfinished: the groups, and the resident keys as one
  std::shared_ptr<PendingStep> step;  // until that is decided
  bool skipped = false;
  bool finished = false;
  std::shared_ptr<CallTimes> times;
  std::promise<bool> promise;
  // Only if nothing is exchanged, and until it is fulfilled.
  std::optional<std::promise<std::weak_ptr<const DeviceEvents>>> queued;
  std::shared_ptr<const DeviceEvents> events;

  std::span<KeyCall> exchanged_keys() { return std::span(key_calls).first(exchanged); }
  std::span<KeyCall> resident_keys() { return std::span(key_calls).subspan(exchanged); }
  void form_groups();
  void await_group(std::size_t number);
};

using PipelineCallPtr = std::shared_ptr<PipelineCall>;

}  // namespace paceline
