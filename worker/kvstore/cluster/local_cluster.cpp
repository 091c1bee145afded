#include <limits>
#include <mutex>
#include <optional>
#include <utility>

#include "common/base/error.h"
#include "common/files/host_resources.h"
#include "common/net/endpoint.h"
#include "scheduler/checkpoint_keeper.h"
#include "scheduler/job/job.h"
#include "server/shard.h"
#include "worker/kvstore/cluster/cluster.h"
#include "worker/kvstore/exchange/client.h"
#include "worker/kvstore/kvstore.h"

namespace paceline {
namespace {

constexpr const char* kWorker = "worker";
constexpr const char* kServer = "server";

JobConfig job_config(const StoreConfig& config) { return {.trace = config.trace}; }

// Null for a store that writes no files.
std::unique_ptr<CheckpointKeeper> make_keeper(const StoreConfig& config) {
  validate(config.checkpoints);
  if (config.run_directory.empty()) {
    if (config.checkpoints.resume.empty()) return nullptr;
    fail<UsageError>("a store that runs alone needs a run directory to resume");
  }
  const RecorderConfig recorder{.directory = config.run_directory,
                                .progress = Console::natural_status(),
                                .alone = true,
                                .telemetry = {config.metrics_port, config.metrics_host}};
  return std::make_unique<CheckpointKeeper>(recorder, job_config(config), config.checkpoints);
}

// Every call runs the cores until they have nothing more to say.
class LocalCluster final : public Cluster {
 public:
  LocalCluster(const StoreConfig& config, ClusterEvents events)
      : events_(std::move(events)),
        keeper_(make_keeper(config)),
        job_(job_config(config), keeper_ ? keeper_->recorder() : unobserved_,
             keeper_ ? &keeper_->hooks() : nullptr) {
    for (const wire::Role role : {wire::SERVER, wire::WORKER}) {
      Packet<wire::ToScheduler> packet;
      packet.header.mutable_join()->set_protocol(kProtocolVersion);
      packet.header.mutable_join()->set_role(role);
      packet.header.mutable_join()->set_host(host_name());
      job_.receive(role == wire::WORKER ? kWorker : kServer, packet, Clock::now());
    }
    pass_orders();
  }

  void send(Packet<wire::ToScheduler> packet) override {
    const std::lock_guard lock(job_mutex_);
    if (job_.ended()) return;
    if (packet.header.has_failure()) {
      if (keeper_ && job_.stopping()) keeper_->abandon();
      job_.abort(packet.header.failure().cause());
    } else {
      job_.receive(kWorker, packet, Clock::now());
    }
    pass_orders();
  }

  void connect(const wire::ToMember& welcome) override {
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

  void mark_snapshot(std::uint64_t number) override {
    const std::lock_guard lock(job_mutex_);
    if (job_.ended()) return;
    {
      const std::lock_guard shard_lock(shard_mutex_);
      client_->mark_snapshot(number);
      exchange();
      while (const auto part = shard_->next_checkpoint_part())
        job_.receive(kServer, *part, Clock::now());
    }
    pass_orders();
  }

 private:
  void exchange() {
    while (auto request = client_->next_request(0)) shard_->receive(std::move(*request));
    shard_->work(std::numeric_limits<std::uint64_t>::max());
    while (const auto reply = shard_->next_reply(0)) events_.finished(client_->receive(0, *reply));
  }

  void serve(const Packet<wire::ToMember>& order) {
    const std::lock_guard lock(shard_mutex_);
    if (order.header.has_welcome())
      shard_ = std::make_unique<Shard>(order.header, available_memory());
    if (!shard_) return;
    for (const auto& packet : shard_->obey(order)) job_.receive(kServer, packet, Clock::now());
  }

  void pass_orders() {
    std::optional<wire::ToMember> stop;
    for (auto orders = job_.take_orders(); !orders.empty(); orders = job_.take_orders()) {
      for (Order& order : orders) {
        if (order.peer == kServer) {
          serve({std::move(order.message), std::move(order.payloads)});
        } else if (order.message.has_stop()) {
          stop = std::move(order.message);
        } else if (!order.message.has_heartbeat()) {
          const auto answer = events_.order({std::move(order.message), std::move(order.payloads)});
          if (answer) job_.receive(kWorker, {*answer, {}}, Clock::now());
        }
      }
    }
    if (keeper_) keeper_->follow(job_, Clock::now());
    // The worker hears of the end only once the files are written, since it may then exit.
    const std::string error = job_.ended() ? conclude() : "";
    if (!stop) return;
    stop->mutable_stop()->set_error(error);
    stop->mutable_stop()->set_own_fault(true);
    stop->mutable_stop()->set_cannot_resume(keeper_ && keeper_->refused());
    events_.order({std::move(*stop), {}});
  }

  std::string conclude() {
    try {
      if (keeper_) keeper_->conclude(job_, Clock::now(), [] { return true; });
      return job_.error();
    } catch (const std::exception& error) {
      return error.what();
    }
  }

  ClusterEvents events_;
  std::mutex job_mutex_;  // taken before shard_mutex_
  JobObserver unobserved_;
  std::unique_ptr<CheckpointKeeper> keeper_;
  Job job_;
  std::uint64_t job_id_ = 0;
  std::mutex shard_mutex_;
  std::unique_ptr<Shard> shard_;
  std::unique_ptr<Client> client_;
};

}  // namespace

std::unique_ptr<Cluster> make_local_cluster(const StoreConfig& config, ClusterEvents events) {
  return std::make_unique<LocalCluster>(config, std::move(events));
}

}  // namespace paceline
