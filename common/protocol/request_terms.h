#pragma once

// Reading a worker's request, as a server does, or a peer that pushes in that worker's name.
// No number in it is trusted.

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>
#include <string_view>

#include "common/tensor/codec.h"
#include "common/tensor/optimizer.h"

namespace paceline {

namespace wire {
class SharedAddress;
class Request;
}  // namespace wire

// A push in a step that commits as a whole takes two rounds: kHold, and then one of the last two.
enum class Phase : std::uint8_t { kAtOnce, kHold, kApply, kDiscard };

constexpr bool ends_hold(Phase phase) { return phase == Phase::kApply || phase == Phase::kDiscard; }

// What all chunks of one worker's request have in common.
struct RequestTerms {
  int worker = 0;
  int contributors = 1;  // the workers whose pushes it includes
  int priority = 0;
  std::uint64_t step = 0;
  bool initialises = false;
  bool pushes = false;
  bool pulls = false;
  KeyArray array = KeyArray::kValues;  // that it pulls or initialises
  bool mean = false;
  double weight = 0;
  Optimizer optimizer;
  Coding coding = Coding::kFloat32;
  float threshold = 0;
  DType reply_type = DType::kFloat32;
  bool shared_source = false;  // the pushed values lie in shared memory, yet to be rounded
  // Of the chunks in shared memory; see stored_chunk.h.
  DType source_type = DType::kFloat32;
  DType target_type = DType::kFloat32;
  bool per_worker = false;  // the sum is divided by the round's contributors
  Phase phase = Phase::kAtOnce;
  float factor = 0;  // for kApply
};

// Throws Error for terms that make no sense.
RequestTerms read_terms(const wire::Request& request, int worker);

// Where a key of `elements` lies in its worker's shared memory. Throws Error unless all of it does.
float* locate(const wire::SharedAddress& address, std::uint64_t elements,
              std::span<const std::span<std::byte>> segments);

// Throws Error if the two pushes cannot be in one round.
void require_agreement(const RequestTerms& first, const RequestTerms& other, std::string_view key);

// For a round that waits for a worker that has left. Pushes are numbered from 1.
std::string missing_push_message(std::uint32_t worker, std::string_view key, std::uint64_t number);

}  // namespace paceline
