#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "common/base/mapping.h"
#include "common/protocol/packet.h"
#include "proto/control.pb.h"
#include "worker/kvstore/exchange/transfer.h"

namespace paceline {

struct StoreConfig;

// These may run on any thread, also inside a call to the cluster, and must not block.
struct ClusterEvents {
  // From the scheduler: a Welcome first and a Stop last. What it returns is sent back.
  std::function<std::optional<wire::ToScheduler>(Packet<wire::ToMember>)> order;
  std::function<void(std::vector<SliceId>)> finished;
};

// The scheduler and the servers, as a store sees them. Any thread may call.
class Cluster {
 public:
  virtual ~Cluster() = default;

  virtual void send(Packet<wire::ToScheduler> packet) = 0;
  void tell(wire::ToScheduler message) { send({std::move(message), {}}); }

  // Reaches the servers. Comes before any call below.
  virtual void connect(const wire::ToMember& welcome) = 0;

  // Segment `number` of the store's memory, which servers on this host can reach. Segments are made
  // in order, one at a time, and must outlive the cluster.
  virtual Mapping map_segment(std::uint32_t number, std::size_t bytes) = 0;

  virtual void declare(const wire::Declaration& declaration) = 0;
  virtual void start(std::vector<Transfer> transfers) = 0;

  // Has the servers take checkpoint `number`, before any transfer that is started later.
  virtual void mark_snapshot(std::uint64_t number) = 0;
};

// Other processes, over sockets.
std::unique_ptr<Cluster> join_cluster(const StoreConfig& config, wire::Join join,
                                      ClusterEvents events);

// The cores of a scheduler and one server, inside this process.
std::unique_ptr<Cluster> make_local_cluster(const StoreConfig& config, ClusterEvents events);

}  // namespace paceline
