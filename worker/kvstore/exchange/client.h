#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "common/base/priority_queue.h"
#include "common/protocol/chunk_layout.h"
#include "common/protocol/packet.h"
#include "proto/control.pb.h"
#include "proto/exchange.pb.h"
#include "worker/kvstore/exchange/chunk_work.h"
#include "worker/kvstore/exchange/outer_client.h"
#include "worker/kvstore/exchange/table_client.h"
#include "worker/kvstore/exchange/transfer.h"

namespace paceline {

// The core of a worker's side of the exchange: it cuts transfers into messages by priority, and
// puts replies in place. Each chunk is encoded as it leaves and decoded as it arrives, so no chunk
// waits for the coding of another. It touches no socket or clock. For one thread at a time. A
// `server` is whichever is the primary of the shard with that number.
class Client {
 public:
  explicit Client(const wire::ToMember& welcome);

  // Worker 0 also passes the keys on to the servers, unless it is joining a running job. So does
  // any other once it initialises a key, since worker 0 may have been lost.
  void declare(const wire::Declaration& declaration, bool joining = false);

  // Tells every server, ahead of later requests, to take checkpoint `number`.
  void mark_snapshot(std::uint64_t number);
  // Later messages say that this step has been marked. No transfer is under way that changes a key.
  void mark_step(std::uint64_t step) { mark_ = step + 1; }

  // The server has attached this worker's first `segments` segments.
  void set_reach(int server, std::uint32_t segments) { servers_[server].reach = segments; }

  // The shard has begun a new epoch, in which all that it has not answered is sent again. No
  // earlier primary may still write to this worker's memory, and none of their replies may be
  // passed on.
  void begin_epoch(int server, std::uint64_t epoch);

  // The slice exists, and has no transfer in flight.
  void start(const Transfer& transfer);
  // These go when no transfer waits.
  void start(OuterBatch batch) { outer_.start(std::move(batch), layout_); }
  // These go ahead of all transfers, since a step can do nothing without its rows.
  void start(TableBatch batch);

  // The most urgent chunks for `server`, as one message. Its payload is one chunk, or at most
  // `most_elements` 4-byte words, or at most the layout's `bulk`. Throws Error for a value that is
  // too large for its coding.
  std::optional<Packet<wire::ToServer>> next_request(
      int server, std::uint64_t most_elements = kMessageElements);

  // For any other message to `server`, which must then be sent next.
  void stamp(int server, wire::ToServer& header);

  // Takes every message. Returns the slices whose transfers this ends. Throws Error for a reply
  // that makes no sense.
  std::vector<SliceId> receive(int server, const Packet<wire::ToWorker>& packet);

  // Once this is shared among a team, those two only collect their arithmetic. It must be finished
  // before a request is sent, a slice counts as ended, or any other call is made.
  ChunkWork& work() { return work_; }

  std::size_t in_flight() const { return in_flight_; }  // keys
  bool idle() const { return in_flight_ == 0 && outer_.idle() && tables_.idle(); }

 private:
  struct Slice {
    std::optional<Transfer> transfer;  // the latest
    PushCount finished;
    std::uint32_t unanswered = 0;

    std::uint64_t step() const { return transfer->request.step.value_or(finished.pushes); }
  };
  enum class Stage : std::uint8_t { kUnsent, kAwaited, kToRepeat };
  struct Key {
    std::string name;
    std::vector<Slice> slices;
    std::vector<Stage> stages;  // by chunk
    // With backups, the 2bit frames that have had no answer: coding has changed the residual.
    std::map<std::uint32_t, Payload> coded;
    std::uint32_t in_flight = 0;  // slices
  };
  struct Cursor {
    SliceId slice;
    std::span<const std::uint32_t> chunks;  // that have yet to go to this server
  };
  struct Server {
    PriorityQueue<Cursor> queue;
    std::optional<wire::Declaration> declaration;  // not yet sent
    bool redeclares = false;                       // all keys are to be sent in its place
    std::uint64_t snapshot = 0;                    // likewise, unless zero
    std::uint64_t last_snapshot = 0;               // that was sent
    std::optional<wire::ShardStamp> stamp;         // in a job with backups
    bool resumes = false;                          // its next message is the first of an epoch
    std::uint32_t reach = 0;
    std::uint64_t sent = 0;
    std::uint64_t received = 0;
  };

  static void describe(const Slice& slice, const Server& server, wire::Request& request);
  void pass_on_keys();
  void queue_repeats(int server, std::uint32_t key, std::uint32_t index);
  void load(Key& key, const Slice& slice, std::uint32_t chunk, const Server& server,
            std::vector<Payload>& frames);

  std::uint32_t rank_;
  wire::Stamp stamp_;
  std::uint64_t mark_ = 0;
  wire::Declaration declared_;  // all keys
  int last_declared_ = 0;       // the first key of the latest declaration
  int keys_passed_on_ = 0;
  ChunkLayout layout_;
  std::vector<Key> keys_;
  std::vector<Server> servers_;
  std::size_t in_flight_ = 0;
  OuterClient outer_{layout_.servers()};
  TableClient tables_{layout_.servers()};
  ChunkWork work_;
};

}  // namespace paceline
