#include "server/collective_rounds.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <type_traits>

#include "common/base/error.h"
#include "common/protocol/byte_frames.h"

namespace paceline {
namespace {

bool makes_sense(const wire::Collective& request, std::span<const Payload> frames) {
  if (!wire::Collective::Kind_IsValid(request.kind())) return false;
  const std::uint64_t bytes = request.bytes();
  const bool opens = request.piece() == 0;
  const bool fits_opening = bytes <= kMostOpeningBytes && frames_hold(frames, bytes);
  if (request.kind() != wire::Collective::BROADCAST) {
    return opens && fits_opening && bytes % sizeof(double) == 0;
  }
  if (request.partial() || request.piece() > count_pieces(bytes)) return false;
  if (!request.from_root()) return frames.empty();
  if (opens) return frames.empty() || fits_opening;
  return frames_hold(frames, piece_extent(bytes, request.piece()).count);
}

bool calls_agree(const wire::Collective& one, const wire::Collective& other) {
  return one.kind() == other.kind() && one.floats() == other.floats() &&
         one.bytes() == other.bytes() && one.root() == other.root() &&
         one.partial() == other.partial();
}

// A sum of integers wraps, and a NaN wins any comparison.
template <typename Number>
Number combine(wire::Collective::Kind kind, Number left, Number right) {
  if constexpr (std::is_integral_v<Number>) {
    if (kind == wire::Collective::SUM) {
      return static_cast<Number>(static_cast<std::uint64_t>(left) +
                                 static_cast<std::uint64_t>(right));
    }
  } else {
    if (kind == wire::Collective::SUM) return left + right;
    if (std::isnan(right)) return right;
  }
  return kind == wire::Collective::MIN ? std::min(left, right) : std::max(left, right);
}

template <typename Number>
std::vector<Payload> reduce_terms(const wire::Collective& call,
                                  std::span<const std::span<const Payload>> terms) {
  std::vector<Number> result(call.bytes() / sizeof(Number));
  std::vector<Number> values(result.size());
  copy_from_frames(terms.front(), std::as_writable_bytes(std::span(result)));
  for (const std::span<const Payload> term : terms.subspan(1)) {
    copy_from_frames(term, std::as_writable_bytes(std::span(values)));
    std::ranges::transform(result, values, result.begin(), [&](Number left, Number right) {
      return combine(call.kind(), left, right);
    });
  }
  return to_frames(std::as_bytes(std::span(result)));
}

}  // namespace

void CollectiveRounds::receive(std::uint32_t rank, const wire::Collective& request,
                               std::vector<Payload> frames, int members) {
  if (!makes_sense(request, frames)) {
    fail("cannot serve worker {}: its request for {} is malformed", rank, name_of(request));
  }
  const auto place = rounds_.try_emplace({request.name(), request.piece()}).first;
  Round& round = place->second;
  if (!round.empty()) {
    const auto& [other_rank, other] = *round.begin();
    if (!calls_agree(other.request, request)) {
      fail("workers disagree on {}.\n  Worker {} {}, but\n  worker {} {}.", name_of(other.request),
           other_rank, describe(other.request), rank, describe(request));
    }
  }
  if (round.contains(rank) && !request.partial()) {
    fail("cannot serve worker {}: its request for {} is out of turn", rank, name_of(request));
  }
  round[rank] = {request, std::move(frames)};
  if (request.partial()) {
    const std::shared_ptr<Answer> answer = answer_to(request);
    answer->frames = reduce(round);
    push(*queue_of(rank), answer);
  }
  if (std::ssize(round) < members) return;
  close(round);
  rounds_.erase(place);
}

std::vector<Payload> CollectiveRounds::reduce(const Round& round) {
  std::vector<std::span<const Payload>> terms;
  for (const auto& [rank, entry] : round) terms.emplace_back(entry.frames);
  const wire::Collective& call = round.begin()->second.request;
  return call.floats() ? reduce_terms<double>(call, terms)
                       : reduce_terms<std::int64_t>(call, terms);
}

std::shared_ptr<CollectiveRounds::Answer> CollectiveRounds::answer_to(
    const wire::Collective& request) {
  auto answer = std::make_shared<Answer>();
  answer->header.set_name(request.name());
  answer->header.set_piece(request.piece());
  return answer;
}

void CollectiveRounds::close(Round& round) {
  const wire::Collective& call = round.begin()->second.request;
  if (call.partial()) return;
  const std::shared_ptr<Answer> answer = answer_to(call);
  const auto root =
      std::ranges::find_if(round, [](const auto& each) { return each.second.request.from_root(); });
  if (call.kind() != wire::Collective::BROADCAST) {
    answer->frames = reduce(round);
  } else if (root == round.end()) {
    answer->header.set_root_lost(true);
  } else if (!root->second.frames.empty() && round.size() > 1) {
    answer->frames = std::move(root->second.frames);
    answer->root = queue_of(root->first);
    round.erase(root);
  }
  for (const auto& [rank, entry] : round) push(*queue_of(rank), answer);
}

const std::shared_ptr<CollectiveRounds::Queue>& CollectiveRounds::queue_of(std::uint32_t rank) {
  std::shared_ptr<Queue>& queue = answers_[rank];
  if (!queue) queue = std::make_shared<Queue>();
  return queue;
}

void CollectiveRounds::push(Queue& queue, std::shared_ptr<Answer> answer) {
  ++answer->untaken;
  const int priority = answer->header.piece() == 0 ? 1 : 0;
  queue.push(priority, std::move(answer));
}

std::shared_ptr<CollectiveRounds::Answer> CollectiveRounds::take(Queue& queue) {
  std::shared_ptr<Answer> answer = std::move(queue.top());
  queue.pop();
  const std::shared_ptr<Queue> root = answer->root.lock();
  if (--answer->untaken == 0 && root) push(*root, answer_to(answer->header));
  return answer;
}

void CollectiveRounds::drop(std::uint32_t rank) {
  for (auto& [id, round] : rounds_) round.erase(rank);
  std::erase_if(rounds_, [](const auto& each) { return each.second.empty(); });
  for (Queue& queue = *queue_of(rank); !queue.empty();) take(queue);
  answers_.erase(rank);
}

void CollectiveRounds::close_complete(int members) {
  for (auto place = rounds_.begin(); place != rounds_.end();) {
    if (std::ssize(place->second) < members) {
      ++place;
    } else {
      close(place->second);
      place = rounds_.erase(place);
    }
  }
}

std::optional<Packet<wire::ToWorker>> CollectiveRounds::next_answer(std::uint32_t rank) {
  const auto found = answers_.find(rank);
  if (found == answers_.end() || found->second->empty()) return std::nullopt;
  const std::shared_ptr<const Answer> answer = take(*found->second);
  Packet<wire::ToWorker> packet{.payloads = answer->frames};
  *packet.header.mutable_collective() = answer->header;
  return packet;
}

const wire::Collective* CollectiveRounds::find_waiting() const {
  for (const auto& [id, round] : rounds_) {
    const wire::Collective& request = round.begin()->second.request;
    if (!request.partial()) return &request;
  }
  return nullptr;
}

}  // namespace paceline
