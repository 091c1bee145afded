#include "worker/kvstore/local/shared_weights.h"

#include <algorithm>
#include <array>
#include <utility>

#include "common/base/error.h"
#include "common/protocol/outer_frames.h"
#include "common/tensor/update_kernels.h"

namespace paceline {

SharedWeights::SharedWeights(const Fragments& fragments, Keys keys, std::span<float> values,
                             const LocalOptions& options, bool has_quorum)
    : fragments_(&fragments),
      keys_(std::move(keys)),
      values_(values),
      options_(options),
      has_quorum_(has_quorum),
      merging_(options, has_quorum),
      copies_(fragments.chunks().size()) {}

std::span<float> SharedWeights::tensor(std::size_t number) const {
  const Extent extent = fragments_->tensors()[number];
  return values_.subspan(extent.offset, extent.count);
}

std::span<float> SharedWeights::values_of(std::uint32_t chunk) const {
  const Fragments::Chunk& place = fragments_->chunks()[chunk];
  return tensor(place.tensor).subspan(place.extent.offset, place.extent.count);
}

wire::OuterRequest::Chunk SharedWeights::name(std::uint32_t chunk) const {
  wire::OuterRequest::Chunk named;
  named.set_key(keys_.first + fragments_->chunks()[chunk].tensor);
  named.set_chunk(fragments_->chunks()[chunk].number);
  return named;
}

std::uint32_t SharedWeights::chunk_of(const OuterAnswer& answer) const {
  return fragments_->find(answer.header.key() - keys_.first, answer.header.chunk());
}

wire::OuterRequest SharedWeights::terms_of(const Trip& trip, const Trip::Leg& leg) const {
  wire::OuterRequest request;
  if (trip.kind == Trip::Kind::kFetch) {
    request.set_kind(wire::OuterRequest::FETCH);
    return request;
  }
  request.set_weight(leg.weight);
  request.set_fraction(leg.fraction);
  if (has_quorum_ && trip.kind == Trip::Kind::kTurn) {
    request.mutable_turn()->set_schedule(keys_.first);
    request.mutable_turn()->set_number(trip.turn);
  }
  wire::OuterRule& rule = *request.mutable_rule();
  if (trip.kind == Trip::Kind::kRestart) {
    rule.set_kind(wire::OuterRule::RESTART);
  } else if (fragments_->chunks()[leg.chunk].averaged) {
    rule.set_kind(wire::OuterRule::AVERAGE);
  } else {
    rule.set_coding(static_cast<wire::Coding>(options_.wire_type));
    rule.set_rate(options_.outer_rate);
    rule.set_momentum(options_.outer_momentum.value());
    rule.set_warms_up(options_.warms_up.value());
  }
  return request;
}

// With r what the frame lacks of the difference, it leaves own + r in the leg if all own progress
// is kept, and otherwise r. The frame is empty if the leg has no weight.
std::optional<Payload> SharedWeights::code_difference(const Trip& trip, const Trip::Leg& leg) {
  const std::span<float> rest = std::span(scratch_).first(leg.values.size());
  if (!subtract(values_of(leg.chunk), leg.values, rest)) return std::nullopt;
  std::optional<Payload> frame = leg.weight > 0 ? code_frame(rest, options_.wire_type) : Payload();
  if (!frame || trip.kind != Trip::Kind::kTurn) return frame;
  if (frame->owner) {
    const std::span<float> spare = std::span(spare_).first(rest.size());
    subtract(rest, frame_values(*frame, options_.wire_type, spare), rest);
  }
  const std::array terms{Term{rest.data(), 1}, Term{leg.values.data(), 1}};
  weighted_sum(std::span(terms).first(merging_.keep(false) == 1 ? 2 : 1), leg.values);
  return frame;
}

std::vector<Packet<wire::OuterRequest>> SharedWeights::code(const Trip& trip) {
  std::vector<Packet<wire::OuterRequest>> requests;
  std::string last_terms;
  for (const Trip::Leg& leg : trip.legs) {
    wire::OuterRequest terms = terms_of(trip, leg);
    const bool differs = terms.rule().kind() == wire::OuterRule::NESTEROV;
    if (std::string spelled = terms.SerializeAsString();
        requests.empty() || spelled != last_terms) {
      last_terms = std::move(spelled);
      requests.push_back({std::move(terms), {}});
    }
    wire::OuterRequest::Chunk& named = *requests.back().header.add_chunks() = name(leg.chunk);
    Copy& copy = copies_[leg.chunk];
    if (copy.version) named.set_version(*copy.version);
    if (trip.kind == Trip::Kind::kFetch) {
      named.set_checksum(checksum_of(values_of(leg.chunk)));
      continue;
    }
    named.set_pushes(copy.pushes++);
    if (!differs && leg.weight == 0) continue;
    std::optional<Payload> frame =
        differs ? code_difference(trip, leg) : code_frame(leg.values, Coding::kFloat32);
    if (!frame) {
      fail(
          "'{}' has a NaN, an infinity or a change too large for the wire type after {} local "
          "steps, and was not sent.\n  If training diverged, lower the learning rate or lengthen "
          "the warm-up.",
          keys_.names[fragments_->chunks()[leg.chunk].tensor], trip.step);
    }
    if (frame->owner) requests.back().payloads.push_back(std::move(*frame));
  }
  return requests;
}

Packet<wire::OuterRequest> SharedWeights::urge(std::span<const std::uint32_t> chunks,
                                               bool insists) const {
  Packet<wire::OuterRequest> request;
  request.header.set_kind(insists ? wire::OuterRequest::INSIST : wire::OuterRequest::DUE);
  for (const std::uint32_t chunk : chunks) *request.header.add_chunks() = name(chunk);
  return request;
}

void SharedWeights::take(const OuterAnswer& answer, Trip::Kind kind, const Trip::Leg& leg) {
  const Fragments::Chunk& chunk = fragments_->chunks()[leg.chunk];
  const std::span<float> shared = values_of(leg.chunk);
  const Coding coding = answer.header.whole() ? Coding::kFloat32 : options_.wire_type;
  for (const Payload& frame : answer.payloads) {
    if (frame.values.size() != coded_words(coding, shared.size()))
      fail("a server sent values that do not fit key '{}'", keys_.names[chunk.tensor]);
    if (answer.header.whole()) {
      std::ranges::copy(frame.values, shared.begin());
    } else {
      subtract(shared, frame_values(frame, coding, std::span(spare_).first(shared.size())), shared);
    }
  }
  if (checksum_of(shared) != answer.header.checksum()) {
    fail(
        "this worker's copy of key '{}' differs from the servers'.\n  A key that takes local steps "
        "must not be pushed or overwritten.",
        keys_.names[chunk.tensor]);
  }
  copies_[leg.chunk].version = answer.header.version();
  if (kind != Trip::Kind::kTurn) return;
  const float keep = merging_.keep(chunk.averaged);
  const float share = keep == 1 ? 1 : 1 - keep;
  const std::array terms{Term{shared.data(), share}, Term{leg.values.data(), -share}};
  weighted_sum(std::span(terms).first(chunk.averaged ? 1 : 2), leg.values);
}

}  // namespace paceline
