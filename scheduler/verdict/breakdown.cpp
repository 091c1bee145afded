#include "scheduler/verdict/breakdown.h"

#include <algorithm>

namespace paceline::verdict {
namespace {

// Shares `wait` between two stages that run side by side, by how far each outlasts `hidden`.
// Returns the first one's part.
double first_part(double wait, double first, double second, double hidden) {
  if (std::max(first, second) > hidden) {
    first = std::max(first - hidden, 0.0);
    second = std::max(second - hidden, 0.0);
  }
  return first + second > 0 ? wait * first / (first + second) : 0;
}

std::optional<InputLoad> load_of_input(const WorkerSums& sums) {
  // With a smaller share of waiting, the pool may be resting, and its pace is not its best.
  constexpr double kSaturated = 0.05;
  const wire::InputAccount& loader = sums.loader;
  if (loader.samples() == 0 || loader.active() <= 0 || sums.samples == 0) return std::nullopt;
  const double batches = static_cast<double>(loader.samples()) / (sums.samples / sums.steps);
  const double blocked = std::min(loader.blocked(), loader.occupied());
  const double runnable = loader.occupied() - blocked;
  const double threads = std::max(loader.threads(), 1U);
  const double cores = std::clamp<double>(loader.cores(), 1, threads);
  InputLoad load{.decode = std::min(runnable / cores, loader.active()) / batches,
                 .working = std::min(loader.working(), loader.occupied()) / batches,
                 .blocked = blocked / batches,
                 .bytes = static_cast<double>(loader.bytes()) / batches,
                 .loader = loader};
  if (sums.input > kSaturated * sums.seconds && loader.occupied() > 0) {
    load.whole = loader.active() / batches;
    load.read = load.whole * blocked / loader.occupied();
  } else {
    load.whole = std::max(load.decode, loader.occupied() / threads / batches);
    load.read = load.blocked / threads;
  }
  return load;
}

// The wait for the exchange is left under kNetwork.
WorkerLoad load_of_worker(int rank, const WorkerSums& sums) {
  WorkerLoad load{.rank = rank,
                  .steps = sums.steps,
                  .batch = sums.samples / sums.steps,
                  .step = sums.seconds / sums.steps,
                  .input = load_of_input(sums)};
  // Replies come to some workers before others, and that alone makes nobody a straggler.
  const double for_others =
      std::clamp(std::min(sums.longer_wait, sums.shorter_work), 0.0, sums.exchange);
  ByBottleneck& parts = load.parts;
  parts[kCompute] = std::max(
      sums.seconds - sums.input - sums.copies - sums.exchange - sums.peers - sums.checkpoint, 0.0);
  parts[kCopies] = sums.copies;
  parts[kCheckpoint] = sums.checkpoint;
  parts[kNetwork] = sums.exchange - for_others;
  parts[kStraggler] = sums.peers + for_others;
  for (const Bottleneck cause : kBottlenecks) parts[cause] /= sums.steps;
  const double input = sums.input / sums.steps;
  if (load.input) {
    parts[kRead] = first_part(input, load.input->read, load.input->decode, load.devices());
  }
  parts[kDecode] = std::max(input - parts[kRead], 0.0);
  return load;
}

void split_exchange(WorkerLoad& worker, const Breakdown& job, bool crosses_hosts) {
  const double wait = worker.parts[kNetwork];
  const double server = job.server_time();
  const double link = job.link_time();
  // What neither explains is latency.
  const double latency = std::max(wait - link - server, 0.0);
  double for_server = crosses_hosts ? 0 : latency;
  for_server +=
      first_part(wait - latency, server, link, std::max(std::max(server, link) - wait, 0.0));
  worker.parts[kServer] = for_server;
  worker.parts[kNetwork] = std::max(wait - for_server, 0.0);
}

EncryptionLoad load_of_encryption(const Period& period, const JobOutline& job,
                                  const Breakdown& breakdown) {
  std::map<std::string, EncryptionLoad> loads;
  const auto add = [&](const Location& place, const wire::EncryptionAccount& sums, double steps) {
    EncryptionLoad& load = loads[place.network];
    load = {place.host, load.working + sums.working() / steps,
            std::max<double>(load.cores, sums.cores()), load.outdated || sums.outdated()};
  };
  for (const WorkerLoad& worker : breakdown.workers)
    add(job.workers.at(worker.rank), period.workers.at(worker.rank).encryption, worker.steps);
  for (const ServerLoad& server : breakdown.servers) {
    const ServerSums& sums = period.servers.at(server.rank);
    add(job.servers.at(server.rank), sums.encryption, steps_served(sums, job, breakdown));
  }
  EncryptionLoad most;
  for (const auto& [network, load] : loads) {
    if (load.least_time() > most.least_time()) most = load;
  }
  return most;
}

bool crosses_hosts(const JobOutline& job) {
  return std::ranges::any_of(job.workers, [&](const auto& worker) {
    return std::ranges::any_of(job.servers, [&](const auto& server) {
      return server.second.network != worker.second.network;
    });
  });
}

}  // namespace

double Breakdown::link_time() const {
  return links.empty() ? 0 : std::ranges::max(links, {}, &LinkLoad::busy).busy;
}

double Breakdown::server_time() const {
  return servers.empty() ? 0 : std::ranges::max(servers, {}, &ServerLoad::busy).busy;
}

double Breakdown::typical_compute() const {
  std::vector<double> times;
  for (const WorkerLoad& worker : workers) times.push_back(worker.parts[kCompute]);
  std::ranges::sort(times);
  return times.empty() ? 0 : times[(times.size() - 1) / 2];
}

// With local steps a push stands for many steps, and not always for as many. Sparse gradients are
// summed without any push.
double steps_served(const ServerSums& sums, const JobOutline& job, const Breakdown& breakdown) {
  const bool by_time = job.takes_local_steps() || (sums.pushes == 0 && sums.row_bytes_sent > 0);
  return by_time ? sums.seconds / breakdown.step
                 : sums.pushes / static_cast<double>(breakdown.workers.size());
}

Breakdown break_down(const Period& period, const JobOutline& job) {
  Breakdown result;
  double steps_per_second = 0;
  for (const auto& [rank, sums] : period.workers) {
    if (sums.seconds <= 0 || !job.workers.contains(rank)) continue;
    WorkerLoad& worker = result.workers.emplace_back(load_of_worker(rank, sums));
    worker.host = job.workers.at(rank).host;
    result.counts_samples = result.counts_samples || worker.batch > 0;
    steps_per_second += 1 / worker.step;
  }
  if (result.workers.empty()) return result;
  const auto workers = static_cast<double>(result.workers.size());
  result.step = workers / steps_per_second;
  for (WorkerLoad& worker : result.workers) {
    if (!result.counts_samples) worker.batch = job.async ? 1 : 1 / workers;
    result.rate += worker.batch / worker.step;
  }

  for (const auto& [rank, sums] : period.servers) {
    const double steps = steps_served(sums, job, result);
    if (steps <= 0 || !job.servers.contains(rank)) continue;
    // It is also kept busy between steps, as by a validation on its host.
    const double busy = std::min(sums.busy / steps, result.step);
    result.servers.push_back(
        {rank, job.servers.at(rank).host, busy, std::min(sums.working / steps, busy), sums.cores});
  }
  add_link_loads(period, job, result);

  const bool remote = crosses_hosts(job);
  if (remote) result.encryption = load_of_encryption(period, job, result);
  double network_wait = result.step;
  for (WorkerLoad& worker : result.workers) {
    if (!job.reduces_itself()) split_exchange(worker, result, remote);
    network_wait = std::min(network_wait, worker.parts[kNetwork]);
  }
  // A small model's messages fit in the kernel's buffers, where no meter sees them wait.
  if (!result.links.empty()) {
    result.links.front().busy = std::max(result.links.front().busy, network_wait);
  }
  return result;
}

}  // namespace paceline::verdict
