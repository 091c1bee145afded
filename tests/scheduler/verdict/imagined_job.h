#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "common/link/local_period.h"
#include "scheduler/verdict/watch.h"
#include "worker/train/config/trainer_phrases.h"

namespace paceline::test {

// Writes the accounts of a job whose stages overlap perfectly. Each worker has a host of its own,
// and server i is on worker i's. Durations are seconds for one step.
struct ImaginedJob {
  static constexpr std::uint64_t kBatch = 100;
  static constexpr std::uint64_t kElements = 10'000'000;
  static constexpr double kPackedShare = 0.4;

  struct Worker {
    double compute = 0.1;
    double decode = 0.01;
    double read = 0;
    double copies = 0;
    double link_rate = 1e10;  // bytes a second
    double checkpoint = 0;
    std::uint64_t batch = kBatch;
    double encryption = 0;  // processor time, on one of two cores
  };
  struct Server {
    double busy = 0.01;
    double working = 0.01;
  };

  ImaginedJob(int worker_count, int server_count, bool async = false)
      : workers(worker_count),
        servers(server_count),
        outline{.async = async, .elements = kElements, .phrases = trainer_phrases()},
        accounts(async) {
    for (int rank = 0; rank < worker_count; ++rank) {
      const std::string host = "gpu-" + std::to_string(rank);
      outline.workers[rank] = {host, host, host};
      if (rank < server_count) outline.servers[rank] = outline.workers[rank];
      accounts.worker_entered(rank);
    }
    trial.set_side(256);
    trial.set_cached_bytes(250'000);
    trial.set_free_bytes(64'000'000'000);
  }

  void take_local_steps(double period, Coding wire_type) {
    outline.local_steps.set_period(static_cast<std::uint64_t>(period));
    outline.local_steps.set_wire_type(std::string(name_of(wire_type)));
    outline.local_steps.set_leased(outline.async);
    element_bytes = bytes_per_element(wire_type) / period;
  }

  double shard_bytes() const {
    return (element_bytes * static_cast<double>(outline.elements) + row_bytes) /
           static_cast<double>(servers.size());
  }

  double link_time(std::size_t host) const {
    const std::size_t connections =
        host < servers.size() ? servers.size() + workers.size() - 2 : servers.size();
    return static_cast<double>(connections) * shard_bytes() / workers[host].link_rate;
  }

  double connection_time(std::size_t worker, std::size_t server) const {
    return worker == server ? 0 : std::max(link_time(worker), link_time(server));
  }

  static double own_time(const Worker& worker) {
    return std::max({worker.compute + worker.copies, worker.decode, worker.read}) +
           worker.checkpoint;
  }

  double step_time(std::size_t rank) const {
    double time = own_time(workers[rank]);
    for (std::size_t other = 0; other < workers.size(); ++other) {
      time = std::max({time, link_time(other), outline.async ? 0 : own_time(workers[other])});
    }
    for (const Server& server : servers) time = std::max(time, server.busy);
    return time;
  }

  double rate() const {
    double sum = 0;
    for (std::size_t rank = 0; rank < workers.size(); ++rank)
      sum += workers[rank].batch / step_time(rank);
    return sum;
  }

  void add_link(wire::Account& account, std::size_t worker, std::size_t server,
                bool at_server) const {
    if (worker == server) return;
    wire::LinkAccount& link = *account.add_links();
    link.set_peer(at_server ? worker : server);
    link.set_bytes_sent(static_cast<std::uint64_t>(shard_bytes()));
    link.set_bytes_received(link.bytes_sent());
    link.set_limited(link_metered * connection_time(worker, server));
  }

  wire::Account worker_account(std::size_t rank) const {
    constexpr int kThreads = 8;
    const Worker& worker = workers[rank];
    wire::Account account;
    wire::StepTimes& times = *account.add_steps();
    times.set_step(step);
    times.set_samples(worker.batch);
    times.set_seconds(static_cast<float>(step_time(rank)));
    times.set_copies(static_cast<float>(worker.copies));
    times.set_input(
        static_cast<float>(own_time(worker) - worker.compute - worker.copies - worker.checkpoint));
    times.set_checkpoint(static_cast<float>(worker.checkpoint));
    times.set_exchange(static_cast<float>(step_time(rank) - own_time(worker)));
    account.mutable_encryption()->set_working(worker.encryption);
    account.mutable_encryption()->set_cores(2);
    wire::InputAccount& input = *account.mutable_input();
    input.set_samples(kBatch);
    input.set_bytes(kBatch * 100'000);
    input.set_active(std::max(worker.decode, worker.read));
    input.set_working(worker.decode);
    input.set_blocked(std::max(kThreads * worker.read - worker.decode, 0.0));
    input.set_occupied(input.working() + input.blocked());
    input.set_cores(1);
    input.set_threads(kThreads);
    input.set_data_samples(data_samples);
    *input.mutable_trial() = trial;
    input.mutable_trial()->set_packed_cost(kPackedShare * worker.decode / kBatch);
    input.mutable_trial()->set_cached_cost(0.1 * worker.decode / kBatch);
    for (std::size_t server = 0; server < servers.size(); ++server) {
      add_link(account, rank, server, false);
    }
    return account;
  }

  // Returns the verdicts that were news.
  std::vector<verdict::Verdict> run(int steps) {
    std::vector<verdict::Verdict> news;
    for (int i = 0; i < steps; ++i, ++step) {
      if (outline.elements > 0 || outline.has_tables)
        pushes += static_cast<double>(workers.size()) / outline.exchange_period();
      rows_served += static_cast<std::uint64_t>(row_bytes) * workers.size() / servers.size();
      for (std::size_t rank = 0; rank < servers.size(); ++rank) {
        wire::Account account;
        account.set_seconds(static_cast<double>(workers.size() * kBatch) / rate());
        account.mutable_server()->set_busy(servers[rank].busy);
        account.mutable_server()->set_working(servers[rank].working);
        account.mutable_server()->set_pushes(pushes);
        account.mutable_server()->set_row_bytes_received(rows_served);
        account.mutable_server()->set_row_bytes_sent(rows_served);
        for (std::size_t worker = 0; worker < workers.size(); ++worker) {
          add_link(account, worker, rank, true);
        }
        accounts.add_server(static_cast<int>(rank), account);
      }
      for (std::size_t rank = 0; rank < workers.size(); ++rank) {
        accounts.add_worker(static_cast<int>(rank), worker_account(rank));
        if (auto verdict = watch.review(accounts, outline)) news.push_back(*verdict);
      }
    }
    return news;
  }

  verdict::Verdict judge() {
    run(12);
    return verdict::judge(break_down(accounts.stretch(), outline), outline).value();
  }

  std::vector<Worker> workers;
  std::vector<Server> servers;
  std::uint64_t data_samples = 10'000;
  double element_bytes = 4;  // in a step
  double row_bytes = 0;      // of a worker in a step, each way
  double link_metered = 1;   // the share of a link's time that its meter sees
  wire::InputTrial trial;
  verdict::JobOutline outline;
  verdict::JobAccounts accounts;
  verdict::VerdictWatch watch;
  std::uint64_t step = 0;
  double pushes = 0;
  std::uint64_t rows_served = 0;  // bytes
};

}  // namespace paceline::test
