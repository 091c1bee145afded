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

#include "common/protocol/chunk_layout.h"
#include "common/protocol/request_terms.h"
#include "proto/control.pb.h"
#include "worker/kvstore/exchange/transfer.h"

namespace paceline {

// The core of the reduction among the workers of one host. Every slice is cut into pieces, and one
// worker relays each: it is told where the others' values lie, pushes their sum in the name of all,
// and writes the reply into their memory. Slices do not wait for each other, so workers may push in
// any order. It touches no socket or clock. For one thread at a time.
class HostRounds {
 public:
  // `welcome` lists this worker among `host_peers`.
  explicit HostRounds(const wire::Welcome& welcome);

  void declare(const wire::Declaration& declaration);

  // The next segment of a peer's memory, or its last anew if another worker refused that. It
  // outlives the transfers.
  void attach(std::uint32_t rank, std::uint32_t segment, std::span<std::byte> memory);

  // These three throw Error if the workers disagree, or if one waits for another that has left.
  // As Client::start. A push has shared addresses, and a spare array.
  void start(const Transfer& transfer);
  void receive(const wire::ToHostPeer& message);
  // The client has finished this slice's transfer.
  void on_answered(SliceId id);

  // Nothing is in flight, and nothing more will be.
  void leave();

  // For the client.
  std::vector<Transfer> take_transfers() { return std::exchange(transfers_, {}); }
  // In order. Each takes at most kLongestMessage bytes.
  std::optional<wire::ToHostPeer> next_message(std::uint32_t rank);
  // The slices whose transfers have ended.
  std::vector<SliceId> take_finished() { return std::exchange(finished_, {}); }

  std::size_t in_flight() const { return pushing_.size(); }  // keys

  static constexpr std::size_t kLongestMessage = 16384;

 private:
  struct Peer {
    std::uint32_t rank = 0;
    std::vector<std::span<std::byte>> segments;
    std::deque<wire::ToHostPeer> messages;
    std::size_t items = 0;   // in the last of those
    std::uint64_t load = 0;  // the elements that it relays
    bool left = false;
  };
  struct Push {
    RequestTerms terms;
    const float* source = nullptr;
    float* target = nullptr;
  };
  struct Slice {
    std::string name;  // of its key
    SliceId id;
    std::uint64_t chunks = 0;
    std::vector<std::size_t> relayers;  // one peer for each piece
    PushCount finished;
    std::optional<Transfer> own;              // this worker's push, while it is under way
    std::vector<std::size_t> awaited;         // the relayers that have not finished it
    std::vector<std::optional<Push>> pushes;  // by peer, until our piece has them all
  };

  std::size_t index_of(std::uint32_t rank) const;
  Slice& slice_at(SliceId id);
  std::vector<std::size_t> assign_pieces(std::uint64_t elements, std::uint64_t chunks);
  wire::ToHostPeer& message_for(std::size_t peer, std::size_t items = 1);
  Push read_push(const wire::Request& request, const Peer& sender) const;
  void record(Slice& slice, std::size_t peer, const Push& push);
  // The first chunk of this worker's piece, and the one after its last.
  std::pair<std::uint32_t, std::uint32_t> own_piece(const Slice& slice) const;
  Transfer combine(const Slice& slice) const;
  void take_squares(const Slice& slice, const wire::ToHostPeer::Relayed& relayed) const;
  void on_relayed(Slice& slice, std::size_t peer);
  void require_round_can_end(const Slice& slice) const;

  std::vector<Peer> peers_;
  std::size_t self_ = 0;
  ChunkLayout layout_{1};                   // only for the sizes of keys
  std::vector<std::vector<Slice>> slices_;  // by key
  std::vector<Transfer> transfers_;
  std::vector<SliceId> finished_;
  std::map<std::uint32_t, int> pushing_;  // by key, how many of its slices are under way
};

}  // namespace paceline
