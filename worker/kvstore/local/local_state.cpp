#include "worker/kvstore/local/local_state.h"

#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <vector>

#include "common/base/error.h"
#include "worker/kvstore/kvstore.h"
#include "worker/kvstore/local/outer_calls.h"

namespace paceline {
namespace {

// Visits all tensors in order, in pieces that share one array.
void for_each_own_piece(const Fragments& fragments,
                        const std::function<void(const WeightsPiece&)>& visit) {
  constexpr std::uint64_t kMostElements = std::uint64_t{1} << 22;
  std::vector<float> room;
  for (std::size_t tensor = 0; tensor < fragments.tensors().size(); ++tensor) {
    const std::uint64_t count = fragments.tensors()[tensor].count;
    for (std::uint64_t offset = 0; offset < count; offset += kMostElements) {
      room.resize(std::min(kMostElements, count - offset));
      visit({tensor, offset, room});
    }
  }
}

std::vector<WeightsPiece> unmerged_pieces(const TurnSchedule& schedule) {
  std::vector<WeightsPiece> pieces;
  for (const TurnSchedule::TripPtr& trip : schedule.trips())
    std::ranges::copy(schedule.pieces_of(*trip), std::back_inserter(pieces));
  return pieces;
}

}  // namespace

void LocalState::write(KVStore& store, OuterCalls& calls, OwnWeights& own) const {
  const auto append = [&, own_name = fmt::format("{}-{}", name, store.rank())](const auto& array) {
    store.write_state(own_name, std::as_bytes(std::span(array)));
  };
  const std::vector<std::uint64_t> place = calls.with_schedule(std::mem_fn(&TurnSchedule::save));
  append(std::array<std::uint64_t, 2>{signature, place.size()});
  append(place);
  for_each_own_piece(calls.fragments(), [&](const WeightsPiece& piece) {
    own.read({&piece, 1});
    append(piece.values);
  });
  for (const WeightsPiece& piece : calls.with_schedule(unmerged_pieces)) append(piece.values);
}

bool LocalState::read(KVStore& store, OuterCalls& calls, OwnWeights& own) const {
  const std::optional<Resumed> resumed = store.resumed();
  // All look at the first worker's, so that they agree.
  if (!resumed || !resumed->states.contains(name + "-0")) return false;
  std::array<std::uint64_t, 2> head{};
  store.read_state(name + "-0", 0, std::as_writable_bytes(std::span(head)));
  if (head[0] != signature) return false;

  const std::string own_name = fmt::format("{}-{}", name, store.rank());
  std::uint64_t offset = 0;
  const auto fill = [&](auto& array) {
    const std::span<std::byte> bytes = std::as_writable_bytes(std::span(array));
    store.read_state(own_name, offset, bytes);
    offset += bytes.size();
  };
  fill(head);
  if (head[1] > resumed->states.at(own_name) / sizeof(std::uint64_t))
    fail("the checkpoint's state '{}' is malformed", own_name);
  std::vector<std::uint64_t> place(head[1]);
  fill(place);
  calls.with_schedule([&](TurnSchedule& schedule) { schedule.load(place); });
  for_each_own_piece(calls.fragments(), [&](const WeightsPiece& piece) {
    fill(piece.values);
    own.merge({&piece, 1});
  });
  for (const WeightsPiece& piece : calls.with_schedule(unmerged_pieces)) fill(piece.values);
  return true;
}

}  // namespace paceline
