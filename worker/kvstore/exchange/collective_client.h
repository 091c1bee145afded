#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "common/base/priority_queue.h"
#include "common/protocol/collective.h"
#include "common/protocol/packet.h"
#include "worker/kvstore/exchange/row_sum_call.h"

namespace paceline {

// The core of a worker's side of all-reduces and broadcasts. Calls under one name take turns, which
// is all that matches them between workers. It touches no socket or clock, and the callers' memory
// only in `next_request` and `receive`. For one thread at a time.
class CollectiveClient {
 public:
  // All that a root has on its way at once, in opening rounds, and as much again in pieces. That
  // bounds the memory of the servers too.
  static constexpr std::uint64_t kWindowBytes = std::uint64_t{16} << 20;

  struct Finished {
    std::uint64_t number = 0;
    bool root_lost = false;  // the buffer may then hold some of the root's pieces
  };

  // Only in a job `with_backups` can a request be sent again.
  explicit CollectiveClient(int servers, bool with_backups = false)
      : servers_(servers), with_backups_(with_backups) {}

  // As in Client.
  void begin_epoch(int server);

  // `call` lacks only the size, which is the buffer's. Returns its number, from 0.
  std::uint64_t start(wire::Collective call, std::span<std::byte> buffer);
  // Likewise for a ROW_SUM, which lacks only the ids.
  std::uint64_t start(wire::Collective call, RowsToSum rows);

  // Without its stamp. Opening rounds come before pieces.
  std::optional<Packet<wire::ToServer>> next_request(int server);

  // Returns the call that the answer ends. Throws Error for an answer that makes no sense.
  std::optional<Finished> receive(int server, const Packet<wire::ToWorker>& packet);

 private:
  struct Call {
    std::uint64_t number = 0;
    wire::Collective request;
    std::span<std::byte> buffer;
    bool opens_with_values = false;
    std::uint64_t pieces = 0;  // known once it has opened
    std::uint64_t queued = 0;  // of those
    std::uint64_t answered = 0;
    // The serials of the rounds that have been sent, by server and piece.
    std::map<std::pair<int, std::uint64_t>, std::uint64_t> awaited;
    bool root_lost = false;
    std::optional<RowSumCall> rows;  // in place of the buffer and its pieces

    bool is_root() const { return request.from_root(); }
    bool sends() const { return is_root() || request.kind() != wire::Collective::BROADCAST; }
  };
  struct Round {
    Call* call = nullptr;
    std::uint64_t piece = 0;
    std::uint64_t serial = 0;  // from 1, once it has been sent
  };
  struct Server {
    PriorityQueue<Round> queue;
    std::uint64_t serials = 0;
    std::map<std::uint64_t, Round> unanswered;  // by serial
  };

  static void push(Server& server, const Round& round);
  std::uint64_t add(Call call);
  // These two return whether the call has ended.
  bool take_bytes(Call& call, int server, const Packet<wire::ToWorker>& packet);
  bool take_rows(Call& call, int server, const Packet<wire::ToWorker>& packet);
  void open(Call& call);
  void on_opened(Call& call, bool had_values);
  void queue(Call& call, std::uint64_t piece);
  void queue_pieces(Call& call);

  std::map<std::string, std::deque<Call>> calls_;  // by name; the first of each is under way
  std::vector<Server> servers_;
  bool with_backups_;
  std::uint64_t started_ = 0;
  // As a root.
  std::uint64_t opening_bytes_ = 0;
  std::uint64_t pieces_out_ = 0;
  std::deque<Call*> streaming_;  // with pieces that are not yet queued
};

}  // namespace paceline
