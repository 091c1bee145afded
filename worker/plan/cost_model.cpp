#include "worker/plan/cost_model.h"

#include <algorithm>
#include <array>
#include <cmath>

#include "common/base/error.h"
#include "common/link/local_period.h"
#include "common/protocol/chunk_layout.h"

namespace paceline {
namespace {

constexpr double kBackwardShare = 2.0 / 3;
constexpr double kNegligible = 0.05;
// What a connection holds that an urgent chunk cannot overtake: two messages, and the kernel's
// part.
constexpr double kQueuedBytes = 2.5 * kChunkElements * sizeof(float);

double seconds_for(double amount, double rate) { return rate > 0 ? amount / rate : 0; }

void validate(const ModelledJob& job) {
  std::vector<double> figures{job.batch,
                              job.compute_seconds,
                              job.link_bytes_per_second,
                              job.round_trip_seconds,
                              job.server_elements_per_second,
                              job.cipher_bytes_per_second,
                              job.input_samples_per_second};
  for (const LayerCost& layer : job.layers)
    figures.insert(figures.end(), {layer.elements, layer.work});
  if (!std::ranges::all_of(figures, [](double x) { return std::isfinite(x) && x >= 0; })) {
    fail("the cost model takes no negative or infinite figure");
  }
  if (job.workers < 1 || job.workers_per_host < 1 || job.compute_seconds == 0 ||
      std::min(job.shared_servers, job.dedicated_servers) < 0 ||
      job.shared_servers + job.dedicated_servers == 0) {
    fail("the cost model needs a worker, a server and a step that takes time");
  }
}

// On a link, that is: copies between the servers of one host cross none.
bool backs_up(const ModelledJob& job) {
  return job.backups &&
         std::min(job.shared_servers, job.worker_hosts()) + job.dedicated_servers > 1;
}

// A primary answers only once its backup has.
double latency_of(const ModelledJob& job) {
  return job.round_trip_seconds * (backs_up(job) ? 2 : 1);
}

double elements_of(const ModelledJob& job) {
  double elements = 0;
  for (const LayerCost& layer : job.layers) elements += layer.elements;
  return elements;
}

// What the exchange costs the busiest link.
struct Traffic {
  double bytes = 0;        // one way, for each element of the model
  double chunk_bytes = 0;  // in and then out, for each element of one chunk on its server
  double peers = 0;        // connections that share the link
};

Traffic traffic_of(const ModelledJob& job) {
  const double reply = bytes_per_element(job.wire_type);
  const double push = job.two_bit ? 0.25 : reply;
  const double servers = job.shared_servers + job.dedicated_servers;
  const int hosts = job.worker_hosts();
  // A backup gets a round's sum in float32, or with local steps the pushes if those are smaller.
  const double logged = job.local_steps > 0 ? std::min(job.workers * push, 4.0) : 4;
  Traffic most;
  const auto add_host = [&](int own_workers, int own_servers) {
    const double others = job.workers - own_workers;
    const double as_worker = own_workers * (1 - own_servers / servers);
    const double as_server = others * own_servers / servers;
    // Each server sends its own shard's, and gets another's.
    const double as_backup = backs_up(job) ? logged * own_servers / servers : 0;
    most.bytes = std::max(most.bytes, as_backup + std::max(as_worker * push + as_server * reply,
                                                           as_worker * reply + as_server * push));
    most.chunk_bytes = std::max(most.chunk_bytes, own_servers > 0 ? others * (push + reply) : 0);
    most.peers = std::max(most.peers, own_workers * (servers - own_servers) + others * own_servers);
  };
  const int per_host = std::min(job.workers, job.workers_per_host);
  const int fewest = job.shared_servers / hosts;
  add_host(per_host, (job.shared_servers + hosts - 1) / hosts);
  add_host(per_host, fewest);
  if (hosts > 1) add_host(job.workers - (hosts - 1) * per_host, fewest);
  if (job.dedicated_servers > 0) add_host(0, 1);
  return most;
}

// A link or a server, which serves the first layers first.
struct Stage {
  double seconds_per_element = 0;
  double queued_seconds = 0;  // the most that a layer waits behind less urgent ones
  double chunk_seconds = 0;   // for each element of a chunk, which no other server can share
  double latency_seconds = 0;
};

// Backward leaves a layer, and all layers up to it then go through the stage. Only then can forward
// pass it, and backward come back to it. The longest such cycle is the step.
double longest_cycle(const ModelledJob& job, const Stage& stage) {
  double elements = 0;
  double work = 0;
  for (const LayerCost& layer : job.layers) {
    elements += layer.elements;
    work += layer.work;
  }
  double longest = job.compute_seconds;
  double computing = 0;  // of this layer and those after it
  double backlog = 0;    // of those after it, as backward leaves it
  for (auto layer = job.layers.rbegin(); layer != job.layers.rend(); ++layer) {
    const double share =
        work > 0 ? layer->work / work : 1.0 / static_cast<double>(job.layers.size());
    computing += share * job.compute_seconds;
    backlog = std::max(0.0, backlog - kBackwardShare * share * job.compute_seconds);
    if (layer->elements == 0) continue;
    const double one_chunk =
        std::min<double>(layer->elements, kChunkElements) * stage.chunk_seconds;
    const double exchange = std::max(
        one_chunk, elements * stage.seconds_per_element + std::min(backlog, stage.queued_seconds));
    longest = std::max(longest, computing + exchange + stage.latency_seconds);
    backlog += layer->elements * stage.seconds_per_element;
    elements -= layer->elements;
  }
  return longest;
}

// Fragments take turns, and no layer waits for its own. Training waits only for a fragment that is
// not back within its delay.
double streamed_step(const ModelledJob& job, const Stage& stage) {
  const std::uint64_t fragments = usual_fragments(job.local_steps);
  const auto count = static_cast<double>(fragments);
  const double trip = elements_of(job) * stage.seconds_per_element / count + stage.latency_seconds;
  const auto delay = static_cast<double>(usual_delay(job.local_steps, fragments));
  return job.compute_seconds +
         std::max(trip - delay * job.compute_seconds, 0.0) * count / job.period();
}

}  // namespace

double exchange_seconds(const ModelledJob& job) {
  constexpr double kTypicalFragments = 6;
  const double bytes = elements_of(job) * traffic_of(job).bytes;
  return bytes > 0
             ? seconds_for(bytes, job.link_bytes_per_second) + kTypicalFragments * latency_of(job)
             : 0;
}

std::vector<LayerCost> even_layers(double elements) {
  constexpr std::size_t kLayers = 100;
  return std::vector(kLayers, LayerCost{elements / kLayers, 1});
}

// A full frame of 1,514 bytes carries 1,448.
double payload_rate(double bits_per_second) { return bits_per_second / 8 * 1448 / 1514; }

std::string_view name_of(Limit limit) {
  constexpr std::array kNames{"compute", "input", "network", "server", "cipher"};
  return kNames.at(static_cast<std::size_t>(limit));
}

Prediction predict(const ModelledJob& job) {
  validate(job);
  const Traffic traffic = traffic_of(job);
  const double per_byte = seconds_for(1, job.link_bytes_per_second);
  const Stage link{traffic.bytes * per_byte, traffic.peers * kQueuedBytes * per_byte,
                   traffic.chunk_bytes * per_byte, traffic.bytes > 0 ? latency_of(job) : 0};
  const double per_round = seconds_for(job.pushes_served(), job.server_elements_per_second);
  const Stage server{per_round / (job.shared_servers + job.dedicated_servers), 0, per_round};

  // A link carries as much each way.
  const Stage cipher{seconds_for(2 * traffic.bytes, job.cipher_bytes_per_second)};
  const auto step_with = job.local_steps > 0 ? streamed_step : longest_cycle;
  // In the order of Limit.
  const std::array steps{job.compute_seconds, seconds_for(job.batch, job.input_samples_per_second),
                         step_with(job, link), step_with(job, server), step_with(job, cipher)};
  const auto* longest = std::ranges::max_element(steps);
  Prediction prediction{*longest, job.workers * job.batch / *longest,
                        job.compute_seconds / *longest};
  if (prediction.efficiency < 1 - kNegligible) {
    prediction.limit = static_cast<Limit>(longest - steps.begin());
  }
  prediction.link_bytes = elements_of(job) * traffic.bytes / job.period();
  return prediction;
}

}  // namespace paceline
