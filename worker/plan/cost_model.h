#pragma once

// A model of how long a step takes. It assumes equal workers, equal full-duplex links and a switch
// that is never the limit. The formulas are in docs/reference/formulas.md.

#include <cstdint>
#include <string_view>
#include <vector>

#include "common/tensor/codec.h"

namespace paceline {

struct LayerCost {
  double elements = 0;  // of its parameters
  double work = 0;      // in any unit, such as FLOPs; only the shares count
};

// For a network of which only the total is known: parameters and work are spread evenly.
std::vector<LayerCost> even_layers(double elements);

// A rate of zero is no limit.
struct ModelledJob {
  std::vector<LayerCost> layers;  // in forward order
  double batch = 1;               // of one worker
  double compute_seconds = 0;     // of one worker's step, when it waits for nothing
  int workers = 1;
  int workers_per_host = 1;
  int shared_servers = 1;     // on the workers' hosts, spread evenly
  int dedicated_servers = 0;  // each on a host with no worker
  bool backups = false;       // of each shard, on another host
  Coding wire_type = Coding::kFloat32;
  bool two_bit = false;
  std::uint64_t local_steps = 0;          // zero: every step is exchanged
  double link_bytes_per_second = 0;       // of payload, each way, for each host
  double round_trip_seconds = 0;          // of an idle link
  double server_elements_per_second = 0;  // pushed elements that one server sums and answers
  double cipher_bytes_per_second = 0;     // that one host encrypts or decrypts, on all its cores
  double input_samples_per_second = 0;    // that one worker can read and decode

  int worker_hosts() const { return (workers + workers_per_host - 1) / workers_per_host; }
  double period() const { return local_steps > 0 ? static_cast<double>(local_steps) : 1; }
  // The servers' work in a round, in pushes. A backup's is taken to be that of one.
  int pushes_served() const {
    return workers + (backups && shared_servers + dedicated_servers > 1 ? 1 : 0);
  }
};

// The payload that TCP carries on an Ethernet link of this nominal rate, in bytes a second.
double payload_rate(double bits_per_second);

enum class Limit : std::uint8_t { kCompute, kInput, kNetwork, kServer, kCipher };

// "compute", "input", "network", "server" or "cipher".
std::string_view name_of(Limit limit);

struct Prediction {
  double step_seconds = 0;
  double samples_per_second = 0;  // of the whole job
  double efficiency = 0;          // compute_seconds over step_seconds
  Limit limit = Limit::kCompute;  // unless something else costs more than 5%
  double link_bytes = 0;          // in a step, one way, on the busiest link
};

// How long the busiest link needs for one exchange of the whole model, in fragments that each add
// their latency.
double exchange_seconds(const ModelledJob& job);

// Throws Error for a job with no worker, server or time, or with a negative or infinite figure.
Prediction predict(const ModelledJob& job);

}  // namespace paceline
