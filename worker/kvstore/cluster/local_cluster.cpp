#include <atomic>
#include <limits>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "common/base/error.h"
#include "common/base/signal_free_thread.h"
#include "common/base/wakeup.h"
#include "common/files/host_resources.h"
#include "scheduler/local_scheduler.h"
#include "server/shard.h"
#include "worker/kvstore/cluster/cluster.h"
#include "worker/kvstore/exchange/client.h"
#include "worker/kvstore/kvstore.h"

namespace paceline {
namespace {

// Every call runs the cores until they have nothing more to say. A thread does so for what the
// disk and the time bring about.
class LocalCluster final : public Cluster {
 public:
  LocalCluster(const StoreConfig& config, OrderListener& orders)
      : orders_(&orders),
        scheduler_(LocalScheduler::create(
            {config.run_directory, config.checkpoints, config.trace, config.telemetry})) {
    pass_orders();
    if (scheduler_->descriptor() >= 0) thread_ = signal_free_thread([this] { run(); });
  }
  LocalCluster(const LocalCluster&) = delete;
  LocalCluster& operator=(const LocalCluster&) = delete;

  ~LocalCluster() override {
    closing_ = true;
    wakeup_.signal();
    if (thread_.joinable()) thread_.join();
  }

  void send(Packet<wire::ToScheduler> packet) override {
    // A thread that waits for the disk holds the lock.
    if (packet.header.has_stop_request()) scheduler_->hurry();
    const std::lock_guard lock(job_mutex_);
    scheduler_->receive(wire::WORKER, std::move(packet));
    pass_orders();
  }

  void connect(const wire::ToMember& welcome, TransferListener& listener,
               CollectiveCalls& /*collectives*/) override {
    listener_ = &listener;
    client_ = std::make_unique<Client>(welcome);
    job_id_ = welcome.stamp().job();
  }

  Mapping map_segment(std::uint32_t number, std::size_t bytes) override {
    Mapping mapping = Mapping::anonymous(bytes);
    wire::Attachment attachment;
    attachment.set_job(job_id_);
    attachment.set_segment(number);
    const std::lock_guard lock(shard_mutex_);
    shard_->attach(attachment, mapping.bytes());
    client_->set_reach(0, number + 1);
    return mapping;
  }

  void declare(const wire::Declaration& declaration) override {
    const std::lock_guard lock(shard_mutex_);
    client_->declare(declaration);
    exchange();
  }

  void start(std::vector<Transfer> transfers) override {
    const std::lock_guard lock(shard_mutex_);
    for (const Transfer& transfer : transfers) client_->start(transfer);
    exchange();
  }

  void start_outer(OuterBatch batch) override {
    const std::lock_guard lock(shard_mutex_);
    client_->start(std::move(batch));
    exchange();
  }

  void start_tables(TableBatch batch) override {
    std::unique_lock lock(shard_mutex_);
    client_->start(std::move(batch));
    exchange();
    const Time now = Clock::now();
    const auto shortage =
        memory_.due(now) ? memory_.review(shard_->table_sizes(), now) : std::nullopt;
    if (!shortage) return;
    lock.unlock();
    Packet<wire::ToScheduler> packet;
    *packet.header.mutable_memory_shortage() = *shortage;
    const std::lock_guard job_lock(job_mutex_);
    scheduler_->receive(wire::SERVER, std::move(packet));
    pass_orders();
  }

  void mark_snapshot(std::uint64_t number) override {
    const std::lock_guard lock(shard_mutex_);
    client_->mark_snapshot(number);
    exchange();
    wakeup_.signal();
  }

  // The shard would fail together with this worker.
  void mark_step(std::uint64_t /*step*/) override {}

 private:
  void run() {
    for (bool busy = false; !closing_;) {
      wait_readable(Seconds(busy ? 0 : 0.1), {wakeup_.fd(), scheduler_->descriptor()});
      wakeup_.clear();
      const std::lock_guard lock(job_mutex_);
      if (scheduler_->ended()) return;
      try {
        busy = send_checkpoint_part();
        pass_orders();
      } catch (const std::exception& error) {
        Packet<wire::ToScheduler> packet;
        packet.header.mutable_failure()->set_cause(explain(error));
        scheduler_->receive(wire::WORKER, std::move(packet));
        pass_orders();
      }
    }
  }

  // One at a time, so that training never waits for more than the copy of a few chunks.
  bool send_checkpoint_part() {
    std::unique_lock lock(shard_mutex_);
    std::optional<Packet<wire::ToScheduler>> part = shard_->next_checkpoint_part();
    lock.unlock();
    if (part) scheduler_->receive(wire::SERVER, std::move(*part));
    return part.has_value();
  }

  void exchange() {
    // An answer about a table may let the next request go.
    for (bool answered = true; std::exchange(answered, false);) {
      while (auto request = client_->next_request(0)) shard_->receive(std::move(*request));
      shard_->work(std::numeric_limits<std::uint64_t>::max());
      while (const auto reply = shard_->next_reply(0)) {
        answered = true;
        listener_->on_finished(client_->receive(0, *reply));
      }
    }
  }

  void serve(const Packet<wire::ToMember>& order) {
    const std::lock_guard lock(shard_mutex_);
    if (order.header.has_welcome())
      shard_ = std::make_unique<Shard>(order.header, available_memory());
    if (!shard_) return;
    if (order.header.has_checkpoint()) wakeup_.signal();
    for (const auto& packet : shard_->on_order(order.header, order.payloads))
      scheduler_->receive(wire::SERVER, packet);
  }

  void pass_orders() {
    while (auto order = scheduler_->next_order()) {
      if (order->to == wire::SERVER) {
        serve(order->packet);
      } else if (auto answer = orders_->on_order(std::move(order->packet))) {
        scheduler_->receive(wire::WORKER, {std::move(*answer), {}});
      }
    }
  }

  OrderListener* orders_;
  TransferListener* listener_ = nullptr;
  std::mutex job_mutex_;  // taken before shard_mutex_
  std::unique_ptr<LocalScheduler> scheduler_;
  std::uint64_t job_id_ = 0;
  std::mutex shard_mutex_;
  std::unique_ptr<Shard> shard_;
  std::unique_ptr<Client> client_;
  TableMemoryWatch memory_{1, [] { return available_memory(); }};
  Wakeup wakeup_;
  std::atomic<bool> closing_ = false;
  std::thread thread_;
};

}  // namespace

std::unique_ptr<Cluster> make_local_cluster(const StoreConfig& config, OrderListener& orders) {
  return std::make_unique<LocalCluster>(config, orders);
}

}  // namespace paceline
