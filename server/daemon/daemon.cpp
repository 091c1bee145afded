#include "server/daemon/daemon.h"

#include <algorithm>
#include <csignal>
#include <exception>
#include <memory>
#include <optional>
#include <utility>

#include "common/base/error.h"
#include "common/base/mapping.h"
#include "common/base/units.h"
#include "common/files/host_resources.h"
#include "common/link/congestion_control.h"
#include "common/link/encryption_account.h"
#include "common/link/scheduler_link.h"
#include "common/net/interfaces.h"
#include "common/net/memory_port.h"
#include "common/net/stray_log.h"
#include "common/program/console.h"
#include "common/program/program.h"
#include "server/daemon/backup_links.h"
#include "server/daemon/server_accounts.h"
#include "server/daemon/stop_signal.h"
#include "server/daemon/weights_window.h"
#include "server/daemon/worker_links.h"
#include "server/shard_set.h"
#include "server/table_memory_watch.h"

namespace paceline {
namespace {

constexpr Seconds kIdle{1};

bool is_local_trouble(const std::exception& error) {
  return dynamic_cast<const Interrupted*>(&error) != nullptr ||
         dynamic_cast<const std::bad_alloc*>(&error) != nullptr;
}

class Server {
 public:
  Server(const ServerConfig& config, FileDescriptor listener);

  // Returns the scheduler's last word.
  wire::Stop serve();

 private:
  wire::Join make_join();
  void wait(bool busy, bool failed);
  void on_signal(int signal);
  void on_order(const Packet<wire::ToMember>& order);
  void begin(const wire::ToMember& order);
  void forget_dropped_workers();
  bool exchange();
  void watch_memory();
  void make_room_for_snapshot(std::uint64_t number);
  bool send_checkpoint_part();
  void send_reports();
  void send_account();
  void receive(Delivery delivery);
  void receive_request(Packet<wire::ToServer> packet, const PeerId& peer);
  void warn_of_stray(const std::string& what);
  void attach(const std::string& header, const FileDescriptor& file);

  SignalQueue signals_{SIGINT, SIGTERM, SIGHUP, SIGUSR1};
  StopSignal stop_signal_;
  Endpoint endpoint_;
  FileDescriptor listener_;
  std::string secret_;
  int threads_;
  std::uint64_t local_servers_ = 1;
  std::uint64_t snapshot_ = 0;       // the last that a worker marked
  std::uint64_t snapshot_room_ = 0;  // bytes
  bool warned_of_room_ = false;
  std::optional<MemoryPort> memory_port_;
  std::optional<ShardSet> shards_;
  std::optional<ServerAccounts> accounts_;  // until the last account
  std::optional<TableMemoryWatch> memory_;
  WeightsWindow window_;
  StrayLog strays_;
  Mailbox<Packet<wire::ToMember>> orders_;
  std::optional<Channel> channel_;       // from the welcome on, which says how to protect it
  std::optional<StripedChannel> peers_;  // of that
  LinkContext context_;
  std::optional<WorkerLinks> workers_;
  std::optional<BackupLinks> backups_;  // in a job that has them
  SchedulerLink link_;
};

Server::Server(const ServerConfig& config, FileDescriptor listener)
    : endpoint_(bound_endpoint(listener)),
      listener_(std::move(listener)),
      secret_(config.member.secret),
      threads_(config.threads),
      link_(
          config.member, make_join(),
          [this](Packet<wire::ToMember> order) { orders_.post(std::move(order)); },
          orders_.wakeup()) {}

wire::Join Server::make_join() {
  wire::Join join;
  join.set_role(wire::SERVER);
  join.mutable_address()->set_host(endpoint_.host);
  join.mutable_address()->set_port(endpoint_.port);
  try {
    join.mutable_address()->set_memory_port(memory_port_.emplace().name());
  } catch (const Error& error) {
    warn(fmt::format("no shared memory, so workers on this host will use TCP: {}", error.what()));
  }
  return join;
}

wire::Stop Server::serve() {
  std::exception_ptr failure;
  for (bool busy = false;;) {
    wait(busy, failure != nullptr);
    const int signal = signals_.take();
    if (signal != 0 && (!shards_ || failure)) throw Interrupted(signal);
    const auto orders = orders_.take();
    if (!orders.empty() && orders.back().header.has_stop()) {
      const wire::Stop& stop = orders.back().header.stop();
      if (failure) std::rethrow_exception(failure);
      const bool cut_short = !stop.error().empty() || stop.signal() != 0;
      if (stop_signal_.first() != 0 && cut_short) throw Interrupted(stop_signal_.first());
      return stop;
    }
    if (failure) continue;
    try {
      on_signal(signal);
      for (const auto& order : orders) on_order(order);
      busy = shards_ && exchange();
    } catch (const std::exception& error) {
      // What is this server's own trouble need not end a job that can do without it.
      if (backups_ && is_local_trouble(error)) throw;
      failure = std::current_exception();
      Packet<wire::ToScheduler> report;
      report.header.mutable_failure()->set_cause(explain(error));
      link_.send(std::move(report));
    }
  }
}

void Server::wait(bool busy, bool failed) {
  // Before the welcome, and after a failure, only the scheduler is heard.
  if (!shards_ || failed) {
    wait_readable(kIdle, {orders_.wakeup()->fd(), signals_.fd()});
    return;
  }
  if (accounts_) accounts_->pause();
  const Seconds idle = backups_ ? std::min(kIdle, backups_->next_check()) : kIdle;
  peers_->wait(
      busy ? Seconds(0) : std::min(idle, workers_->next_check()),
      {orders_.wakeup()->fd(), signals_.fd(), memory_port_ ? memory_port_->fd() : signals_.fd()});
  if (accounts_) accounts_->resume();
}

void Server::on_signal(int signal) {
  const StopSignal::Action action = stop_signal_.advance(signal, Clock::now());
  if (action == StopSignal::Action::kGiveUp) throw Interrupted(stop_signal_.first());
  if (action == StopSignal::Action::kServe) return;
  Packet<wire::ToScheduler> request;
  request.header.mutable_stop_request()->set_signal(signal);
  link_.send(std::move(request));
}

void Server::on_order(const Packet<wire::ToMember>& order) {
  if (order.header.has_welcome()) return begin(order.header);
  if (!shards_) return;
  if ((order.header.has_finish() || order.header.has_read_rows()) && accounts_) {
    send_account();
    accounts_.reset();
  }
  window_.on_order(order.header);
  shards_->on_order(order.header, order.payloads);
  if (order.header.has_shard_map() && backups_) backups_->follow_map();
  if (order.header.has_membership()) forget_dropped_workers();
}

void Server::begin(const wire::ToMember& order) {
  const wire::Welcome& welcome = order.welcome();
  local_servers_ = std::max(welcome.local_servers(), 1U);
  Lanes lanes = server_lanes({available_cores(), static_cast<int>(welcome.local_workers()),
                              static_cast<int>(welcome.local_servers())});
  if (threads_ > 0) lanes.count = threads_;
  threads_ = lanes.count;
  print_to_log(fmt::format("Updating on {}", format_count(threads_, "thread")));
  channel_.emplace(
      std::move(listener_),
      Protection::of_server(secret_, order.stamp().job(), welcome.rank(), welcome.encrypted()),
      welcome.workers() + welcome.shard_map().shards_size(), threads_);
  // The scheduler tells who is lost, so there is no hurry to guess.
  channel_->set_patience(silence_limit(Seconds(welcome.timeout_seconds())));
  context_ = {&peers_.emplace(*channel_), orders_.wakeup(), lanes};
  workers_.emplace(context_);
  shards_.emplace(order, available_memory(), threads_);
  memory_.emplace(static_cast<int>(local_servers_), [] { return available_memory(); });
  if (welcome.has_shard_map()) backups_.emplace(order, secret_, *shards_, context_);
  accounts_.emplace(welcome.workers(), welcome.servers_size(), welcome.trace());
  // The scheduler keeps the time. This limit matters only if it fails to.
  stop_signal_.allow(Seconds(welcome.checkpoints().stop_seconds() + welcome.timeout_seconds()));
}

void Server::forget_dropped_workers() {
  for (int rank = 0; rank < kMaxWorkers; ++rank) {
    const PeerId* peer = workers_->peer_of(rank);
    if (peer == nullptr || shards_->has_received_from(rank)) continue;
    peers_->hang_up(*peer);
    workers_->remove(rank);
  }
}

bool Server::exchange() {
  if (memory_port_) {
    memory_port_->serve([this](const auto& header, const auto& file) { attach(header, file); });
  }
  while (auto delivery = peers_->receive()) receive(std::move(*delivery));
  // The scheduler tells whether a worker left or was lost.
  for (const StripeEvent& event : peers_->take_events()) {
    if (backups_ && backups_->on_event(event)) continue;
    if (event.kind == LinkEvent::Kind::kRefused) warn_of_stray(describe_stranger(event.peer));
    if (event.kind == LinkEvent::Kind::kUp) workers_->connected(event.peer, event.stripe);
  }
  const bool busy = shards_->work(kServerSliceElements * threads_);
  if (backups_) backups_->send();
  workers_->send_replies(*shards_);
  send_reports();
  watch_memory();
  if (accounts_ && accounts_->due()) send_account();
  return send_checkpoint_part() || busy;
}

void Server::watch_memory() {
  const Time now = Clock::now();
  if (!memory_->due(now)) return;
  const std::optional<wire::MemoryShortage> shortage = memory_->review(shards_->table_sizes(), now);
  if (!shortage) return;
  Packet<wire::ToScheduler> packet;
  *packet.header.mutable_memory_shortage() = *shortage;
  link_.send(std::move(packet));
}

// Workers on this host took their memory after the welcome, so what is free is measured each time.
// Half of it is left to them and to the scheduler.
void Server::make_room_for_snapshot(std::uint64_t number) {
  if (number <= snapshot_) return;
  snapshot_ = number;
  snapshot_room_ = available_memory() / 2 / local_servers_;
  shards_->limit_snapshot(snapshot_room_);
}

// One at a turn, so that training never waits for more than the copy of a few chunks.
bool Server::send_checkpoint_part() {
  if (shards_->waits_for_snapshot() && !std::exchange(warned_of_room_, true)) {
    warn(fmt::format(
        "training waits for a checkpoint to reach the scheduler, because this server has only {} "
        "of memory to keep it in.",
        format_bytes(snapshot_room_)));
  }
  if (!link_.has_room()) return false;
  auto part = shards_->next_checkpoint_part();
  if (part) link_.send(std::move(*part));
  return part.has_value();
}

void Server::send_reports() {
  for (auto& packet : shards_->take_reports()) window_.add(std::move(packet));
  while (auto packet = window_.next()) link_.send(std::move(*packet));
  if (!backups_) return;
  for (wire::Unreachable& link : backups_->take_broken()) {
    Packet<wire::ToScheduler> packet;
    *packet.header.mutable_unreachable() = std::move(link);
    link_.send(std::move(packet));
  }
}

void Server::send_account() {
  Packet<wire::ToScheduler> packet;
  wire::Account& account = *packet.header.mutable_account() = accounts_->take();
  shards_->account(*account.mutable_server());
  accounts_->set_unused(account.server().pushes() == 0 && account.server().row_bytes_sent() == 0);
  account_for_encryption(account);
  workers_->add_to(account);
  if (backups_) backups_->add_to(account);
  link_.send(std::move(packet));
}

void Server::receive(Delivery delivery) {
  if (backups_ && backups_->receive(delivery)) return;
  if (delivery.header.empty()) {
    peers_->send(delivery.peer, "");  // the answer to a worker's probe
    return;
  }
  try {
    Packet<wire::ToServer> packet{.payloads = std::move(delivery.payloads)};
    if (!packet.header.ParseFromString(delivery.header)) fail<StrayMessage>("it is malformed");
    context_.uplink.hear_of(packet.header.link_rate());
    if (packet.header.log().empty()) {
      return receive_request(std::move(packet), delivery.peer);
    }
    if (!backups_) fail<StrayMessage>("this job has no backups");
    const wire::ShardStamp pairing = packet.header.shard();
    shards_->receive(std::move(packet));
    backups_->note_primary(pairing, delivery.peer);
  } catch (const StrayMessage& stray) {
    warn_of_stray(fmt::format("dropped a message: {}", stray.what()));
  }
}

void Server::receive_request(Packet<wire::ToServer> packet, const PeerId& peer) {
  const std::uint32_t rank = packet.header.worker();
  // A rank belongs to the peer that sent its first message.
  const bool first = packet.header.stamp().sequence() == 0;
  const PeerId* known = workers_->peer_of(rank);
  if (known == nullptr ? !first : *known != peer) {
    fail<StrayMessage>("it does not come from worker {}", rank);
  }
  const std::uint64_t marker = packet.header.snapshot();
  shards_->receive(std::move(packet));
  make_room_for_snapshot(marker);
  if (known == nullptr) workers_->add(rank, peer);
}

void Server::warn_of_stray(const std::string& what) {
  if (const std::string line = strays_.note(what); !line.empty()) warn(line);
}

void Server::attach(const std::string& header, const FileDescriptor& file) {
  wire::Attachment attachment;
  if (!attachment.ParseFromString(header)) fail("the offer is malformed");
  const auto mapping = std::make_shared<Mapping>(Mapping::shared(file));
  shards_->attach(attachment, mapping->bytes(), mapping);
}

}  // namespace

int run_server(const ServerConfig& config) {
  const MemberConfig& member = config.member;
  await_route_to_scheduler(member);
  Endpoint endpoint{config.host, config.port};
  if (!config.interface.empty()) {
    endpoint.host = address_of(local_interfaces(), config.interface, "this host");
  } else if (endpoint.host.empty() || endpoint.host == "0.0.0.0" || endpoint.host == "::") {
    endpoint.host = local_address_towards({member.scheduler_host, member.scheduler_port});
  }
  require_consent_to_listen(endpoint, config.no_auth || !member.secret.empty());
  FileDescriptor listener = listen_within(endpoint, endpoint.port == 0 ? 0 : config.last_port);
  CongestionControl::prepare_listener(listener.get());
  print_to_log(fmt::format("Listening on {}", bound_endpoint(listener).text()));
  throw_if_failed(Server(config, std::move(listener)).serve());
  return 0;
}

}  // namespace paceline
