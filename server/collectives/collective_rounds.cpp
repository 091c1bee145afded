#include "server/collectives/collective_rounds.h"

#include <algorithm>
#include <cmath>
#include <span>
#include <type_traits>

#include "common/base/error.h"
#include "common/protocol/byte_frames.h"
#include "server/collectives/row_sums.h"

namespace paceline {
namespace {

bool makes_sense(const wire::Collective& request, std::span<const Payload> frames) {
  if (!wire::Collective::Kind_IsValid(request.kind())) return false;
  if (request.kind() == wire::Collective::ROW_SUM) return is_row_request(request, frames);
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
         one.partial() == other.partial() && one.rows().width() == other.rows().width() &&
         one.rows().mean() == other.rows().mean();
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
  const bool complete = std::ssize(round) >= members;
  if (request.partial()) {
    LogEntry& record = add_record(request);
    add_caller(record, rank, request);
    record.payloads = reduce(round);
    record.header.mutable_collective()->set_ends_round(complete);
    if (!complete) set_addend(record, rank, round[rank]);
  } else if (complete) {
    close(round);
  }
  if (complete) rounds_.erase(place);
}

LogEntry& CollectiveRounds::add_record(const wire::Collective& call) {
  LogEntry& record = closed_.emplace_back();
  wire::Collective& answer = *record.header.mutable_collective()->mutable_answer();
  answer.set_name(call.name());
  answer.set_piece(call.piece());
  return record;
}

void CollectiveRounds::add_caller(LogEntry& closed, std::uint32_t rank,
                                  const wire::Collective& request) {
  wire::CollectiveAnswer::Caller& caller = *closed.header.mutable_collective()->add_callers();
  caller.set_worker(rank);
  caller.set_serial(request.serial());
  *caller.mutable_unanswered() = request.unanswered();
}

void CollectiveRounds::set_addend(LogEntry& entry, std::uint32_t rank, const Entry& addend) {
  wire::CollectiveAnswer& record = *entry.header.mutable_collective();
  *record.mutable_addend() = addend.request;
  record.set_addend_worker(rank);
  record.set_addend_frames(addend.frames.size());
  entry.payloads.insert(entry.payloads.end(), addend.frames.begin(), addend.frames.end());
}

std::vector<LogEntry> CollectiveRounds::list_addends() const {
  std::vector<LogEntry> addends;
  for (const auto& [id, round] : rounds_) {
    for (const auto& [rank, entry] : round) {
      if (entry.request.partial()) set_addend(addends.emplace_back(), rank, entry);
    }
  }
  return addends;
}

void CollectiveRounds::adopt_addend(const LogEntry& entry) {
  const wire::CollectiveAnswer& record = entry.header.collective();
  if (record.ends_round()) rounds_.erase({record.answer().name(), 0});
  if (!record.has_addend()) return;
  const auto frames = std::span(entry.payloads).last(record.addend_frames());
  if (!makes_sense(record.addend(), frames)) fail("a primary sent a malformed all-reduce");
  rounds_[{record.addend().name(), 0}][record.addend_worker()] = {record.addend(),
                                                                  {frames.begin(), frames.end()}};
}

void CollectiveRounds::forget_requests() {
  std::erase_if(rounds_,
                [](const auto& each) { return !each.second.begin()->second.request.partial(); });
  answers_.clear();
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
  LogEntry& closed = add_record(call);
  wire::CollectiveAnswer& record = *closed.header.mutable_collective();
  if (call.partial()) return record.set_ends_round(true);
  for (const auto& [rank, entry] : round) add_caller(closed, rank, entry.request);
  const auto root =
      std::ranges::find_if(round, [](const auto& each) { return each.second.request.from_root(); });
  if (call.kind() == wire::Collective::ROW_SUM) {
    std::vector<RowTerm> terms;
    for (const auto& [rank, entry] : round)
      terms.push_back({rank, &entry.request.rows(), entry.frames});
    Packet<wire::SummedRows> sum = sum_row_terms(terms);
    *record.mutable_answer()->mutable_rows() = std::move(sum.header);
    closed.payloads = std::move(sum.payloads);
  } else if (call.kind() != wire::Collective::BROADCAST) {
    closed.payloads = reduce(round);
  } else if (root == round.end()) {
    record.mutable_answer()->set_root_lost(true);
  } else {
    record.mutable_callers(static_cast<int>(std::distance(round.begin(), root)))->set_is_root(true);
    if (round.size() > 1) closed.payloads = std::move(root->second.frames);
  }
}

void CollectiveRounds::answer(const LogEntry& closed) {
  const wire::CollectiveAnswer& record = closed.header.collective();
  const auto answer = std::make_shared<Answer>(Answer{record.answer(), closed.payloads});
  answer->frames.resize(closed.payloads.size() - record.addend_frames());
  const bool root_waits = !answer->frames.empty() && record.callers_size() > 1;
  for (const wire::CollectiveAnswer::Caller& caller : record.callers()) {
    const std::shared_ptr<Queue>& queue = queue_of(caller.worker());
    if (!caller.is_root()) {
      push(*queue, answer);
    } else if (root_waits) {
      answer->root = queue;
    } else {
      push(*queue, answer_to(record.answer()));
    }
  }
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
  wire::Collective& header = *packet.header.mutable_collective() = answer->header;
  if (header.has_rows()) {
    Packet<wire::SummedRows> own = rows_for_worker(rank, header.rows(), answer->frames);
    *header.mutable_rows() = std::move(own.header);
    packet.payloads = std::move(own.payloads);
  }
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
