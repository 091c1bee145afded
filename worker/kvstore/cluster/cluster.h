#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

#include "common/base/mapping.h"
#include "common/protocol/packet.h"
#include "proto/control.pb.h"
#include "worker/kvstore/exchange/transfer.h"

namespace paceline {

class CollectiveCalls;
struct OuterBatch;
struct StoreConfig;
struct StoreType;
struct TableBatch;

class OrderListener {
 public:
  virtual ~OrderListener() = default;
  // From the scheduler: a Welcome first and a Stop last. What it returns is sent back. It may run
  // on any thread, also inside a call to the cluster, and must not block.
  virtual std::optional<wire::ToScheduler> on_order(Packet<wire::ToMember> order) = 0;
};

// The scheduler and the servers, as a store sees them: a RemoteCluster or a LocalCluster. Its
// listeners must outlive it. Any thread may call.
class Cluster : public TransferSender {
 public:
  ~Cluster() override = default;

  virtual void send(Packet<wire::ToScheduler> packet) = 0;
  void tell(wire::ToScheduler message) { send({std::move(message), {}}); }

  // Reaches the servers. Comes before `start`, and any call below. A worker that runs alone
  // has nobody to make `collectives` with.
  virtual void connect(const wire::ToMember& welcome, TransferListener& listener,
                       CollectiveCalls& collectives) = 0;

  // Segment `number` of the store's memory, which servers on this host can reach. Segments are made
  // in order, one at a time, and must outlive the cluster.
  virtual Mapping map_segment(std::uint32_t number, std::size_t bytes) = 0;

  virtual void declare(const wire::Declaration& declaration) = 0;

  // Requests of local steps, which each worker sends for itself.
  virtual void start_outer(OuterBatch batch) = 0;
  // Likewise for tables.
  virtual void start_tables(TableBatch batch) = 0;

  // Has the servers take checkpoint `number`, before any transfer that is started later.
  virtual void mark_snapshot(std::uint64_t number) = 0;
  // Tells them, with those transfers, that this step is marked.
  virtual void mark_step(std::uint64_t step) = 0;
};

// Other processes, over sockets.
std::unique_ptr<Cluster> join_cluster(const StoreConfig& config, const StoreType& type,
                                      OrderListener& orders);

// The cores of a scheduler and one server, inside this process.
std::unique_ptr<Cluster> make_local_cluster(const StoreConfig& config, OrderListener& orders);

}  // namespace paceline
