#include "scheduler/verdict/breakdown.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

namespace paceline::verdict {
namespace {

// One connection, in one step.
struct Flow {
  double up = 0;  // bytes to the server
  double down = 0;
  double busy = 0;
};

struct Gathered {
  LinkLoad load;
  std::set<int> workers;
  std::set<int> servers;
  std::map<int, double> busy;  // with each worker's traffic
  double bytes = 0;

  void add(const std::string& host, int worker, double sent, double received, double time) {
    load.host = host;
    load.sent += sent;
    load.received += received;
    // Connections that run at once share a link evenly, so they end together.
    busy[worker] = std::max(busy[worker], time);
    // Workers that reduce together each use only some of their connections.
    bytes += sent + received;
    if (bytes > 0) load.typical_busy += (time - load.typical_busy) * (sent + received) / bytes;
  }

  // In sync mode all workers' do. In async mode they meet only by chance.
  double busy_time(bool async, double step) const {
    double idle = 1;
    for (const auto& [worker, time] : busy) {
      idle = async ? idle * (1 - time / step) : std::min(idle, 1 - time / step);
    }
    return (1 - idle) * step;
  }
};

// The server's counts cover the same time as its count of steps. The worker's do not, and give only
// the time for each byte.
Flow flow_of(const LinkSums& at_server, double steps, const WorkerSums& worker, int server) {
  Flow flow{at_server.bytes_received / steps, at_server.bytes_sent / steps,
            at_server.limited / steps};
  const auto at_worker = worker.links.find(server);
  if (at_worker != worker.links.end() && at_worker->second.bytes_sent > 0) {
    const LinkSums& sums = at_worker->second;
    flow.busy = std::max(flow.busy, flow.up * sums.limited / sums.bytes_sent);
  }
  return flow;
}

// All connections over a slow link are slow, while the other links have only one that is. Of links
// that are alike in this, the one that carries the most is the limit.
void put_limit_first(std::vector<LinkLoad>& links) {
  constexpr double kAlike = 0.8;
  if (links.empty()) return;
  const double most = std::ranges::max(links, {}, &LinkLoad::typical_busy).typical_busy;
  const auto limit = std::ranges::max_element(links, {}, [&](const LinkLoad& link) {
    return link.typical_busy >= kAlike * most ? link.bytes() : -1;
  });
  std::rotate(links.begin(), limit, limit + 1);
}

using LinksByHost = std::map<std::pair<std::string, bool>, Gathered>;  // and whether loopback

// The log that a server sends to its backups shares the links of both hosts.
void add_backup_bytes(const ServerSums& sums, int rank, double steps, const JobOutline& job,
                      LinksByHost& links) {
  for (const auto& [backup, link] : sums.backups) {
    if (!job.servers.contains(backup)) continue;
    const auto from = links.find({job.servers.at(rank).network, false});
    const auto to = links.find({job.servers.at(backup).network, false});
    if (from == to) continue;
    if (from != links.end()) from->second.load.sent += link.bytes_sent / steps;
    if (to != links.end()) to->second.load.received += link.bytes_sent / steps;
  }
}

}  // namespace

void add_link_loads(const Period& period, const JobOutline& job, Breakdown& breakdown) {
  // Below this many bytes a step, a worker's connections carry only headers.
  const double headers =
      std::max(0.1 * static_cast<double>(job.elements), 32768.0) / job.exchange_period();
  const auto servers = static_cast<double>(job.servers.size());
  const auto workers = static_cast<double>(breakdown.workers.size());
  LinksByHost links;
  double connections = 0;  // in async mode, weighted by their workers' paces
  for (const ServerLoad& server : breakdown.servers) {
    const ServerSums& sums = period.servers.at(server.rank);
    const double steps = steps_served(sums, job, breakdown);
    breakdown.row_push_bytes += sums.row_bytes_received / steps / workers;
    breakdown.row_reply_bytes += sums.row_bytes_sent / steps / workers;
    for (const WorkerLoad& worker : breakdown.workers) {
      const auto counted = sums.links.find(worker.rank);
      const int sharers = job.workers.at(worker.rank).sharers;
      // A worker that reduces with others may have nothing for some server.
      const bool idle = counted == sums.links.end();
      if (idle && sharers == 1) continue;
      Flow flow = flow_of(idle ? LinkSums() : counted->second, steps,
                          period.workers.at(worker.rank), server.rank);
      // In a short period the count of steps is off by a part of one.
      if (const double excess = flow.busy / breakdown.step; excess > 1) {
        flow = {flow.up / excess, flow.down / excess, breakdown.step};
      }
      const double pace = breakdown.step / worker.step;
      const double rows_up = std::min(flow.up, pace * sums.row_bytes_received / steps / workers);
      const double rows_down = std::min(flow.down, pace * sums.row_bytes_sent / steps / workers);
      const std::string& near = job.workers.at(worker.rank).network;
      const std::string& far = job.servers.at(server.rank).network;
      const bool loopback = near == far;
      if (loopback && flow.down * servers < headers) continue;
      Gathered& workers_link = links[{near, loopback}];
      workers_link.add(worker.host, worker.rank, flow.up, flow.down, flow.busy);
      workers_link.workers.insert(worker.rank);
      Gathered& servers_link = links[{far, loopback}];
      if (!loopback) servers_link.add(server.host, worker.rank, flow.down, flow.up, flow.busy);
      servers_link.servers.insert(server.rank);
      workers_link.load.rows += rows_up + rows_down;
      if (!loopback) servers_link.load.rows += rows_up + rows_down;
      // Keys may go through shared memory, and workers differ a little in their rows.
      if (loopback && (flow.down - 1.25 * rows_down) * servers < headers) continue;
      breakdown.push_bytes += (flow.up - rows_up) * servers;
      breakdown.reply_bytes += (flow.down - rows_down) * servers;
      connections += pace / sharers;
    }
  }
  for (const ServerLoad& server : breakdown.servers) {
    const ServerSums& sums = period.servers.at(server.rank);
    add_backup_bytes(sums, server.rank, steps_served(sums, job, breakdown), job, links);
  }
  if (connections > 0) {
    breakdown.push_bytes /= connections;
    breakdown.reply_bytes /= connections;
  }
  for (auto& [key, link] : links) {
    link.load.busy = link.load.metered = link.busy_time(job.async, breakdown.step);
    link.load.loopback = key.second;
    link.load.workers.assign(link.workers.begin(), link.workers.end());
    link.load.servers.assign(link.servers.begin(), link.servers.end());
    breakdown.links.push_back(std::move(link.load));
  }
  put_limit_first(breakdown.links);
}

}  // namespace paceline::verdict
