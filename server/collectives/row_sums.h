#pragma once

// The arithmetic of one round of an all-reduce of rows.

#include <cstdint>
#include <span>
#include <vector>

#include "common/protocol/packet.h"
#include "proto/exchange.pb.h"

namespace paceline {

// One worker's request.
struct RowTerm {
  std::uint32_t rank = 0;
  const wire::SummedRows* rows = nullptr;
  std::span<const Payload> frames;
};

bool is_row_request(const wire::Collective& request, std::span<const Payload> frames);

// Of such requests, which agree on their width. Only rows below every worker's cut are summed.
Packet<wire::SummedRows> sum_row_terms(std::span<const RowTerm> terms);

// What a worker is sent of such a sum. Throws Error if that makes no sense.
Packet<wire::SummedRows> rows_for_worker(std::uint32_t rank, const wire::SummedRows& sum,
                                         std::span<const Payload> frames);

}  // namespace paceline
