#include <unistd.h>

#include <atomic>
#include <mutex>
#include <utility>

#include "common/base/error.h"
#include "common/link/scheduler_link.h"
#include "common/net/memory_port.h"
#include "common/program/console.h"
#include "worker/kvstore/cluster/cluster.h"
#include "worker/kvstore/cluster/forked_children.h"
#include "worker/kvstore/cluster/host_links.h"
#include "worker/kvstore/cluster/memory_offers.h"
#include "worker/kvstore/cluster/server_links.h"
#include "worker/kvstore/kvstore.h"

namespace paceline {
namespace {

// Whoever starts a script by hand tells it RANK, and the script acts on that before it has a store,
// as when rank 0 alone loads the weights.
MemberConfig with_rank(MemberConfig member) {
  if (member.rank < 0) member.rank = number_variable("RANK", -1, kMaxWorkers - 1, -1);
  return member;
}

class RemoteCluster final : public Cluster {
 public:
  RemoteCluster(const StoreConfig& config, wire::Join join, OrderListener& orders,
                std::optional<MemoryPort> port)
      : orders_(&orders),
        port_(std::move(port)),
        shared_memory_(config.shared_memory),
        secret_(config.member.secret),
        fork_rules_{
            withhold_connections({config.member.scheduler_host, config.member.scheduler_port})},
        scheduler_(with_rank(config.member), std::move(join),
                   SchedulerLink::PacketHandler(
                       [this](Packet<wire::ToMember> order) { on_order(std::move(order)); })) {}

  // Each of the two threads calls on the other.
  ~RemoteCluster() override {
    if (host_) host_->stop();
    const std::lock_guard lock(maps_mutex_);
    routing_ = false;
  }

  void send(Packet<wire::ToScheduler> packet) override {
    if (packet.header.has_leave() && host_) host_->leave();
    scheduler_.send(std::move(packet));
  }

  void connect(const wire::ToMember& welcome, TransferListener& listener,
               CollectiveCalls& collectives) override {
    welcome_ = welcome;
    if (port_ && !welcome.welcome().host_peers().empty()) {
      host_ =
          std::make_unique<HostLinks>(welcome, std::move(*port_), listener, scheduler_, stopped_);
    }
    port_.reset();
    servers_ = std::make_unique<ServerLinks>(welcome, secret_, shared_memory_,
                                             host_ ? *host_ : listener, collectives, scheduler_);
    if (shared_memory_) offers_.emplace(welcome, *servers_, stopped_);
    begin_routing();
    if (host_) host_->connect(*servers_);
  }

  Mapping map_segment(std::uint32_t number, std::size_t bytes) override {
    try {
      if (is_shared()) {
        FileDescriptor file = make_shared_file(bytes);
        Mapping mapping = Mapping::shared(file);
        // This may throw, and a server must not keep a segment whose number is then used again.
        if (host_) host_->share(number, file);
        offers_.value().add_segment(file);
        if (is_shared()) {
          fork_rules_.push_back(privatise_in_children(mapping.bytes(), std::move(file)));
          return mapping;
        }
      }
    } catch (const Error& error) {
      if (host_) throw;
      warn(fmt::format("no shared memory, so using TCP: {}", error.what()));
      shared_memory_ = false;
    }
    return Mapping::anonymous(bytes);
  }

  void declare(const wire::Declaration& declaration) override {
    servers_->post([declaration, joining = welcome_.welcome().joining()](Client& client) {
      client.declare(declaration, joining);
    });
    if (host_) host_->post([declaration](HostRounds& rounds) { rounds.declare(declaration); });
  }

  void start(std::vector<Transfer> transfers) override {
    if (host_) return host_->start(std::move(transfers));
    servers_->start(std::move(transfers));
  }

  void start_outer(OuterBatch batch) override {
    servers_->post([batch = std::move(batch)](Client& client) { client.start(batch); });
  }

  void start_tables(TableBatch batch) override {
    servers_->post(
        [batch = std::move(batch)](Client& client) mutable { client.start(std::move(batch)); });
  }

  void mark_snapshot(std::uint64_t number) override {
    servers_->post([number](Client& client) { client.mark_snapshot(number); });
  }

  void mark_step(std::uint64_t step) override {
    servers_->post([step](Client& client) { client.mark_step(step); });
  }

 private:
  void on_order(Packet<wire::ToMember> order) {
    if (order.header.has_shard_map()) return on_map(order.header.shard_map());
    if (order.header.has_stop()) stopped_ = true;
    if (auto answer = orders_->on_order(std::move(order)))
      scheduler_.send({std::move(*answer), {}});
  }

  bool is_shared() { return host_ || (shared_memory_ && offers_->wanted()); }

  void on_map(const wire::ShardMap& map) {
    const std::lock_guard lock(maps_mutex_);
    maps_.push_back(map);
    if (routing_) pass_maps();
  }

  void begin_routing() {
    const std::lock_guard lock(maps_mutex_);
    routing_ = true;
    pass_maps();
  }

  void pass_maps() {
    for (const wire::ShardMap& map : std::exchange(maps_, {})) {
      servers_->follow(map);
      if (offers_) offers_->follow(map);
    }
  }

  OrderListener* orders_;
  std::optional<MemoryPort> port_;  // for this host's other workers, until the welcome
  bool shared_memory_;
  std::string secret_;
  std::vector<ForkRule> fork_rules_;
  wire::ToMember welcome_;
  std::mutex maps_mutex_;
  std::vector<wire::ShardMap> maps_;  // that came before the links
  bool routing_ = false;
  std::atomic<bool> stopped_ = false;
  SchedulerLink scheduler_;
  std::unique_ptr<HostLinks> host_;  // null unless this worker reduces with others
  std::unique_ptr<ServerLinks> servers_;
  std::optional<MemoryOffers> offers_;
};

std::optional<MemoryPort> open_port_for_peers(const StoreConfig& config) {
  if (!config.host_reduction || !config.shared_memory) return std::nullopt;
  try {
    make_shared_file(1);
    return MemoryPort();
  } catch (const Error& error) {
    warn(fmt::format("no shared memory, so this worker pushes by itself: {}", error.what()));
    return std::nullopt;
  }
}

}  // namespace

std::unique_ptr<Cluster> join_cluster(const StoreConfig& config, const StoreType& type,
                                      OrderListener& orders) {
  await_route_to_scheduler(config.member);
  wire::Join join;
  join.set_mode(type.async ? wire::ASYNC : wire::SYNC);
  join.set_reduces_on_device(type.reduces_on_device);
  std::optional<MemoryPort> port = open_port_for_peers(config);
  if (port) join.set_memory_port(port->name());
  join.set_user(::getuid());
  return std::make_unique<RemoteCluster>(config, std::move(join), orders, std::move(port));
}

}  // namespace paceline
