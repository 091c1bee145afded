#pragma once

#include <atomic>
#include <cstdint>
#include <filesystem>
#include <string>

#include "scheduler/checkpoint/checkpoint.h"

namespace paceline {

// As safetensors, with the keys' counters and the gist of `model_json`. Throws Error.
void write_weights(const std::vector<KeyState>& keys, const std::filesystem::path& path,
                   const std::string& model_json = "");

// Writes and syncs the files of a checkpoint in `folder`, and returns their size. Needs memory for
// twice the largest key. Throws Error, also soon after `abandoned` is set.
std::uint64_t write_checkpoint(const Checkpoint& checkpoint, const std::filesystem::path& folder,
                               const std::atomic<bool>& abandoned);

// Throws NewerFormat, DamagedCheckpoint, or Error if it cannot be read.
Checkpoint read_checkpoint(const std::filesystem::path& folder);

}  // namespace paceline
