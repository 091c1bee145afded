#include "worker/kvstore/local/local_state.h"

#include <algorithm>
#include <array>
#include <functional>
#include <span>
#include <utility>
#include <vector>

#include "common/base/error.h"
#include "common/protocol/checkpoint_part.h"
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

// Reads a state from its start. It reads ahead, since each request costs a round trip to the
// scheduler, and a model has hundreds of small tensors.
class SavedStateReader {
 public:
  SavedStateReader(KVStore& store, const Resumed& resumed, std::string name)
      : store_(&store), name_(std::move(name)) {
    if (const auto state = resumed.states.find(name_); state != resumed.states.end())
      size_ = state->second;
  }

  // Throws Error unless the state has so many more.
  template <typename Element>
  void require(std::uint64_t count) const {
    if (count > (size_ - fetched_ + ahead_.size()) / sizeof(Element))
      fail("the checkpoint's state '{}' is missing or malformed", name_);
  }

  template <typename Element>
  void fill(std::span<Element> elements) {
    require<Element>(elements.size());
    for (std::span<std::byte> rest = std::as_writable_bytes(elements); !rest.empty();) {
      if (ahead_.empty()) fetch();
      const std::size_t count = std::min(rest.size(), ahead_.size());
      std::ranges::copy(ahead_.first(count), rest.begin());
      ahead_ = ahead_.subspan(count);
      rest = rest.subspan(count);
    }
  }

 private:
  void fetch() {
    buffer_.resize(std::min(size_ - fetched_, kMostStateBytesAsked));
    store_->read_state(name_, fetched_, buffer_);
    fetched_ += buffer_.size();
    ahead_ = buffer_;
  }

  KVStore* store_;
  std::string name_;
  std::uint64_t size_ = 0;  // bytes
  std::uint64_t fetched_ = 0;
  std::vector<std::byte> buffer_;
  std::span<const std::byte> ahead_;  // of the buffer
};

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

  SavedStateReader reader(store, *resumed, fmt::format("{}-{}", name, store.rank()));
  reader.fill<std::uint64_t>(head);
  reader.require<std::uint64_t>(head[1]);
  std::vector<std::uint64_t> place(head[1]);
  reader.fill<std::uint64_t>(place);
  calls.with_schedule([&](TurnSchedule& schedule) { schedule.load(place); });
  for_each_own_piece(calls.fragments(), [&](const WeightsPiece& piece) {
    reader.fill(piece.values);
    own.merge({&piece, 1});
  });
  for (const WeightsPiece& piece : calls.with_schedule(unmerged_pieces)) reader.fill(piece.values);
  return true;
}

}  // namespace paceline
