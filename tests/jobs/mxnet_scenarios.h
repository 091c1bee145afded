#pragma once

// The expectations of MXNet's distributed tests, as one worker of a job. Each throws Error at
// the first value that differs.

#include <span>

#include "worker/kvstore/kvstore.h"

namespace paceline::test {

// `devices` is empty for tensors on the host.
void expect_dense_rounds(KVStore& store, std::span<Device* const> devices, int rounds);
void expect_initial_values(KVStore& store, Device& device);
void expect_sums_without_optimizer(KVStore& store, std::span<Device* const> devices);
void expect_compressed_rounds(KVStore& store);
void expect_one_sgd_step(KVStore& store);

// In async mode a barrier ends each round.
void expect_row_sparse_rounds(KVStore& store, Device* device, int rounds);
void expect_one_row_sparse_sgd_step(KVStore& store);

}  // namespace paceline::test
