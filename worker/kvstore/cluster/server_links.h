#pragma once

#include <sys/types.h>

#include <functional>
#include <map>
#include <string>
#include <thread>
#include <vector>

#include "common/base/mailbox.h"
#include "common/link/scheduler_link.h"
#include "common/link/striped_link.h"
#include "common/net/stray_log.h"
#include "worker/kvstore/cluster/collective_calls.h"
#include "worker/kvstore/cluster/forked_children.h"
#include "worker/kvstore/exchange/client.h"
#include "worker/kvstore/exchange/shard_routes.h"

namespace paceline {

// A Client on a thread of its own, connected to every server over the worker's lanes. While it
// waits for replies, it probes quiet servers with an empty message, which they answer in kind. At a
// failure the thread tells the scheduler, and ends: that may know of a deeper cause, so its answer
// ends the store. In a job with backups it only tells of a broken link, and goes on, to follow the
// next map.
class ServerLinks final : public TransferSender {
 public:
  // The last three must outlive the links.
  ServerLinks(const wire::ToMember& welcome, const std::string& secret, bool shares_memory,
              TransferListener& listener, CollectiveCalls& collectives, SchedulerLink& scheduler);

  void start(std::vector<Transfer> transfers) override;

  // Runs `call` on the thread, after earlier ones.
  void post(std::function<void(Client&)> call) { calls_.post(std::move(call)); }

  // These two are posted likewise.
  void follow(const wire::ShardMap& map);
  // The server, which is `process` on this host, has taken the first `segments` segments.
  void set_reach(const wire::ShardMap::Server& server, std::uint32_t segments, pid_t process);

 private:
  struct Server {
    wire::ShardMap::Server listed;
    std::string name;  // such as "server 1 (gpu-07) at 192.0.2.7:9092"
    StripedLink flow;
    ForkRule fork_rule;
    Seconds last_message{0};  // or when we began to wait
    bool probed = false;      // since then
    bool connected = false;
    bool broken = false;
    std::vector<int> shards;  // that it serves
    std::size_t turn = 0;     // among those
    std::uint32_t reach = 0;
    pid_t process = 0;  // if it reaches any
  };

  void run(const std::stop_token& stop);
  LaneRange assign_lanes(const Endpoint& server);
  void dial(const wire::ShardMap::Server& listed);
  void adopt(const wire::ShardMap& map);
  void fence(const Server& server);
  void assign_shards();
  void receive();
  void take(Delivery delivery, std::vector<SliceId>& finished);
  std::optional<Packet<wire::ToServer>> next_request(Server& server, std::uint64_t words);
  Seconds longest_sleep() const;
  void send();
  void flush();
  void watch();
  void check_silence(Server& server, bool waiting);
  void report_broken(Server& server, const std::string& cause, bool silent);
  void send_account();

  TransferListener* listener_;
  CollectiveCalls* collectives_;
  SchedulerLink* scheduler_;
  std::uint64_t job_;
  std::string secret_;
  bool encrypted_;
  Seconds timeout_;
  Seconds awake_{0};
  Seconds account_period_;
  Time accounted_ = Clock::now();
  bool shares_memory_;
  Client client_;
  ShardRoutes routes_;
  Mailbox<std::function<void(Client&)>> calls_;
  LinkContext context_;
  std::map<int, Server> servers_;  // by rank
  Channel channel_;
  StripedChannel peers_{channel_};
  int stripes_;  // to a server that values travel to
  int next_lane_ = 0;
  StrayLog reconnections_;
  std::jthread thread_;
};

}  // namespace paceline
