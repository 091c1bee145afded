#include "worker/train/model/memory_check.h"

#include <algorithm>
#include <map>

#include "common/base/error.h"
#include "common/base/units.h"
#include "worker/nn/memory_plan.h"
#include "worker/nn/replica.h"

namespace paceline {
namespace {

// Bytes on this host, in doubles, which cannot overflow.
struct Needs {
  double parameters = 0;   // weights, gradients and optimizer state, while training
  double activations = 0;  // and batches
  double saving = 0;       // everything, while the model is saved
};

std::string format_size(double bytes) {
  return format_bytes(static_cast<std::uint64_t>(std::min(bytes, 1e19)));
}

// Whether steps take several passes from the start, which needs a second copy of the gradients.
bool accumulates(const Settings& settings, const RunContext& job) {
  const std::uint64_t sharers = settings.leases_steps ? 1 : job.workers;
  return settings.plan.steps() > 0 && settings.plan.batch > settings.batch * sharers;
}

// Whether the sums of a step are held until all of them are known.
bool holds_sums(const Flags& flags, const Settings& settings) {
  return settings.plan.steps() > 0 && (flags.clip_grad_norm || settings.loss_scale);
}

Needs estimate(const Graph& graph, const Flags& flags, const Settings& settings,
               const RunContext& job, double feeds) {
  const bool trains = settings.plan.steps() > 0;
  const int devices = flags.devices();
  const double here = job.local_workers;
  const double model = static_cast<double>(graph.parameter_floats()) * sizeof(float);
  const double largest =
      static_cast<double>(std::ranges::max(graph.parameters(), {}, &Parameter::count).count) *
      sizeof(float);

  // In copies of the model. Several devices' gradients are summed into one more.
  const double on_cpus =
      trains ? (accumulates(settings, job) ? 3 : 2) * devices + (devices > 1 ? 1 : 0) : devices;
  // GPUs need a pinned copy to exchange through, and a sum on the host needs one for each of them.
  const double for_gpus = 1 + (trains && devices > 1 && !job.reduces_on_device ? devices : 0);
  const double residuals = trains && flags.two_bit ? (holds_sums(flags, settings) ? 2 : 1) : 0;
  // With local steps a worker has the shared weights, and its own with their state, which it copies
  // for a checkpoint. The servers have the outer momentum and a residual instead.
  const double state = trains ? state_arrays(settings.optimizer) : 0;
  const double local = settings.local_steps ? 1 + (flags.gpus.empty() ? 2 : 1) * (1 + state) : 0;
  const double replicas = here * (residuals + local + (flags.gpus.empty() ? on_cpus : for_gpus));
  // Servers are taken to be spread as the workers are.
  const double shards = here / job.workers * (1 + (settings.local_steps ? 2 : state));
  // Over TCP a server keeps each worker's gradient until the round is complete.
  const bool tcp = flags.transport == "tcp" || job.local_workers < job.workers;
  const double received = trains && tcp && !job.alone && !settings.local_steps ? here : 0;
  const bool shards_hold =
      holds_sums(flags, settings) && !job.updates_on_device && !settings.local_steps;
  const double held = !shards_hold ? 0 : job.async ? here : here / job.workers;
  // A worker's two arrays in the store outlast its training. Weights that lived on a device pass
  // through the store to a shard, and a scheduler gathers a copy of its own.
  const double saving = !job.alone ? shards + 1 : job.reduces_on_device ? 5 : 2 + shards;

  const int device_batch = (settings.batch + devices - 1) / devices;
  // A paced device never touches its activations.
  const auto replica = static_cast<double>(
      flags.paced_rate ? 0 : Replica::memory_needed(graph, device_batch, trains));
  // Two batches on the devices.
  const double images = static_cast<double>(graph.input().size()) * settings.batch * 2;
  return {.parameters = model * (replicas + shards + received + held),
          .activations = here * (feeds + (flags.gpus.empty() ? devices * replica + images : 0)),
          .saving = model * saving + 2 * largest};
}

double device_bytes_per_sample(const Graph& graph, const Flags& flags, const Settings& settings) {
  const double element = size_of(flags.dtype);
  return static_cast<double>(plan_memory(graph, settings.plan.steps() > 0).size) * element +
         2 * static_cast<double>(graph.input().size());
}

struct DeviceRoom {
  Needs needs;
  std::uint64_t free = 0;
};

// Of the devices with memory of their own, by name, as a GPU may be given twice.
std::map<std::string, DeviceRoom> estimate_devices(const Graph& graph, const Flags& flags,
                                                   const Settings& settings, const RunContext& job,
                                                   std::span<Device* const> devices) {
  const bool trains = settings.plan.steps() > 0;
  const double sample = device_bytes_per_sample(graph, flags, settings);
  const double model = static_cast<double>(graph.parameter_floats()) * sizeof(float);
  // In copies of the model: weights, gradients, and weights rounded to 16 bits.
  const double copies = (trains ? 2 : 1) + (accumulates(settings, job) ? 1 : 0) +
                        (flags.dtype == DType::kFloat32 ? 0 : 0.5);
  std::map<std::string, DeviceRoom> rooms;
  for (std::size_t index = 0; index < devices.size(); ++index) {
    const std::optional<std::uint64_t> free = devices[index]->free_bytes();
    if (!free) continue;
    const Range share =
        slice_of({0, static_cast<std::uint64_t>(settings.batch)}, flags.devices(), index);
    DeviceRoom& room = rooms[devices[index]->name()];
    room.free = *free;
    room.needs.activations += sample * static_cast<double>(share.size());
    room.needs.parameters += model * copies;
    if (index == 0 && (job.updates_on_device || settings.local_steps)) {
      room.needs.parameters += model * (1 + state_arrays(settings.optimizer));
      if (devices.size() > 1 && holds_sums(flags, settings)) room.needs.parameters += model;
    }
  }
  return rooms;
}

}  // namespace

void require_room(const Graph& graph, const Flags& flags, const Settings& settings,
                  const RunContext& job, double feeds, std::uint64_t available) {
  const Needs needs = estimate(graph, flags, settings, job, feeds);
  const double total = std::max(needs.parameters + needs.activations, needs.saving);
  const auto room = static_cast<double>(available);
  if (total <= room) return;

  const double least_activations = needs.activations * flags.devices() / settings.batch;
  const bool batch_helps = std::max(needs.parameters + least_activations, needs.saving) < room;
  fail(
      "{} with a batch of {} does not fit in memory: {} on this host would need about {}, and {} "
      "is free.\n  Activations take {}, weights with their gradients and state {}, and saving "
      "them {}. {}",
      graph.name(), settings.batch, format_count(job.local_workers, "worker"), format_size(total),
      format_bytes(available), format_size(needs.activations), format_size(needs.parameters),
      format_size(needs.saving),
      batch_helps ? "Lower --batch-size."
                  : "Choose a smaller --network, --image-shape or --num-classes.");
}

void require_device_room(const Graph& graph, const Flags& flags, const Settings& settings,
                         const RunContext& job, std::span<Device* const> devices) {
  const double sample = device_bytes_per_sample(graph, flags, settings);
  for (const auto& [name, device] : estimate_devices(graph, flags, settings, job, devices)) {
    const auto& [need, free] = device;
    const auto room = static_cast<double>(free);
    if (need.activations + need.parameters <= room) continue;
    fail(
        "{} with a batch of {} does not fit in the memory of {}: it needs at least {}, and {} is "
        "free.\n  Activations take {}, and weights with their gradients and state {}. {}{}",
        graph.name(), settings.batch, name, format_size(need.activations + need.parameters),
        format_bytes(free), format_size(need.activations), format_size(need.parameters),
        need.parameters + sample > room  ? "Choose a smaller --network, or free the GPU."
        : flags.dtype == DType::kFloat32 ? "Lower --batch-size, or use a 16-bit --dtype."
                                         : "Lower --batch-size.",
        job.updates_on_device && !job.alone
            ? " With --kv-store dist_device_sync the servers keep the optimizer's state."
            : "");
  }
}

int largest_batch(const Graph& graph, const Flags& flags, const Settings& settings,
                  const RunContext& job, double feeds, double feed_per_sample,
                  std::uint64_t available, std::span<Device* const> devices) {
  constexpr double kMostGrowth = 4;
  const double model = static_cast<double>(graph.parameter_floats()) * sizeof(float);
  // The estimates leave out what libraries take, so half of what is spare stays so. After a loss
  // there may be one more copy of the gradients.
  const auto growth = [](const Needs& needs, double besides, std::uint64_t free) {
    const double spare = static_cast<double>(free) - needs.parameters - needs.activations - besides;
    return 1 + std::max(spare, 0.0) / 2 / needs.activations;
  };
  const double batches = feed_per_sample * settings.batch;
  const double cache = feeds - batches;
  double factor = std::min(kMostGrowth, growth(estimate(graph, flags, settings, job, batches),
                                               (model + cache) * job.local_workers, available));
  for (const auto& [name, room] : estimate_devices(graph, flags, settings, job, devices)) {
    factor = std::min(factor, growth(room.needs, model, room.free));
  }
  const double most = std::min(factor * settings.batch, static_cast<double>(settings.plan.batch));
  return std::max(static_cast<int>(most) / flags.devices() * flags.devices(), settings.batch);
}

}  // namespace paceline
