#pragma once

// A key's arrays as the parts of a checkpoint.

#include <cstddef>
#include <cstdint>
#include <functional>
#include <span>
#include <vector>

#include "common/protocol/chunk_layout.h"
#include "common/protocol/packet.h"
#include "proto/checkpoint.pb.h"
#include "worker/kvstore/staging/key_call.h"

namespace paceline {

using States = Packet<wire::ChunkStates>;

// Cuts `arrays`, which are whole copies of `key`'s arrays, into packets that own them. Each header
// starts as `header`, whose update counts, if it has one of each, are repeated for every chunk.
void append_states(const KeyInfo& key, const wire::ChunkStates& header,
                   std::span<const Payload> arrays, std::vector<States>& packets);

// Calls `take` for each frame. Throws Error first, unless all of them fit `key`.
void for_each_frame(const KeyInfo& key, const States& states,
                    const std::function<void(std::size_t array, std::uint64_t first,
                                             std::span<const float>)>& take);

}  // namespace paceline
