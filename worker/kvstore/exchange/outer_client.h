#pragma once

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "common/protocol/chunk_layout.h"
#include "common/protocol/packet.h"
#include "proto/exchange.pb.h"

namespace paceline {

using OuterAnswer = Packet<wire::OuterReply::Chunk>;

// Hears what becomes of one schedule's requests, on the client's thread. It must not block.
class OuterListener {
 public:
  virtual ~OuterListener() = default;
  // All pushes of that batch have been given to the links.
  virtual void on_sent(std::uint64_t batch) = 0;
  virtual void on_answers(std::vector<OuterAnswer> answers) = 0;
  // Another worker has taken that turn.
  virtual void on_call(std::uint64_t turn) = 0;
};

// Requests of local steps, for chunks on any shards, with their frames.
struct OuterBatch {
  std::shared_ptr<OuterListener> listener;
  std::uint32_t schedule = 0;
  std::uint64_t number = 0;
  std::vector<Packet<wire::OuterRequest>> requests;
};

// The part of a Client that carries local steps. It does no arithmetic. Requests leave in the order
// made, and a push is kept until it has been answered, in case its shard fails over.
class OuterClient {
 public:
  explicit OuterClient(int shards) : shards_(shards) {}

  void start(OuterBatch batch, const ChunkLayout& layout);
  void begin_epoch(int shard);

  bool has_requests(int shard) const { return !shards_[shard].queue.empty(); }
  // Adds requests to a message that has no others: one frame, and more while they fit.
  void fill(int shard, std::uint64_t most_words, Packet<wire::ToServer>& packet);

  // Throws Error for a reply that makes no sense.
  void receive(int shard, const Packet<wire::ToWorker>& packet);

  bool idle() const;

 private:
  struct Origin {
    std::shared_ptr<OuterListener> listener;
    std::uint64_t batch = 0;
    std::size_t unsent = 0;  // pushes
  };
  struct Item {
    std::shared_ptr<Origin> origin;
    std::shared_ptr<const wire::OuterRequest> terms;  // without chunks
    wire::OuterRequest::Chunk chunk;
    Payload frame;
    bool repeats = false;
  };
  struct Awaited {
    Item item;
    std::optional<Item> urge;  // the latest about it
  };
  struct Shard {
    std::deque<Item> queue;
    std::map<std::pair<std::uint32_t, std::uint32_t>, Awaited> awaited;  // by key and chunk
  };

  // Returns whether the item is still worth sending.
  static bool note_sending(Shard& shard, const Item& item);

  std::vector<Shard> shards_;
  std::map<std::uint32_t, std::shared_ptr<OuterListener>> listeners_;  // by schedule
};

}  // namespace paceline
