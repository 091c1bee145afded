#include "worker/train/run_description.h"

#include <fmt/format.h>

#include "common/base/units.h"
#include "worker/train/config/flag_effects.h"
#include "worker/train/config/recipe.h"
#include "worker/train/config/trainer_phrases.h"
#include "worker/train/weights/model_json.h"

namespace paceline {
namespace {

std::string describe(const Graph& graph, const Flags& flags) {
  std::uint64_t count = 0;
  for (const Parameter& parameter : graph.parameters()) {
    if (!is_running_statistic(parameter.kind)) count += parameter.count;
  }
  const ImageShape input = graph.input();
  return fmt::format("{}, {} parameters, input {}x{}x{}, {}{}", graph.name(), count, input.channels,
                     input.height, input.width, format_count(graph.classes(), "class"),
                     flags.dropout ? fmt::format(", dropout {}", *flags.dropout) : "");
}

const char* describe_origin(Inheritance::Origin origin) {
  if (origin == Inheritance::Origin::kDescribed) return "its description gives defaults";
  if (origin == Inheritance::Origin::kMxnet) return "MXNet's, so with its default pixels";
  return "it has no description, so flags and defaults must fit it";
}

std::string describe_weights(const Flags& flags, const Inheritance& inherited,
                             const KVStore& store) {
  if (store.resumed()) return "from the checkpoint";
  if (!inherited.file.empty()) {
    return fmt::format("from {}{}; {}", inherited.file,
                       flags.new_classifier ? ", with a new classifier" : "",
                       describe_origin(inherited.origin));
  }
  return fmt::format("{} initializer{}", flags.initializer,
                     flags.zero_init_residual ? ", residual branches zero" : "");
}

std::string describe_batch(const Flags& flags, const Settings& settings, const KVStore& store) {
  const Range batch{0, static_cast<std::uint64_t>(settings.batch)};
  const std::uint64_t most = slice_of(batch, flags.devices(), 0).size();
  const std::uint64_t least = slice_of(batch, flags.devices(), flags.devices() - 1).size();
  return fmt::format("{}{} per device, {} per worker, {} over the job{}",
                     most == least ? "" : fmt::format("{} or ", least), most, settings.batch,
                     settings.plan.batch * (settings.leases_steps ? store.num_workers() : 1),
                     settings.leases_steps ? " (each worker's is an update of its own)" : "");
}

std::string describe_devices(const Flags& flags, const Settings& settings,
                             std::span<Device* const> devices) {
  if (flags.paced_rate) {
    return fmt::format("a paced device, which computes nothing, at {:g} images/s",
                       *flags.paced_rate);
  }
  if (flags.gpus.empty()) {
    return fmt::format("{} with {}", format_count(devices.size(), "CPU device"),
                       format_count(settings.compute_threads, "thread"));
  }
  return fmt::format("{}, led by {}", format_count(devices.size(), "GPU"),
                     devices.front()->description());
}

}  // namespace

RunDescription describe_run(const Flags& flags, const Settings& settings, const Graph& graph,
                            const KVStore& store, const Inputs& inputs,
                            const Inheritance& inherited, std::span<Device* const> devices) {
  RunDescription run{
      .warnings = settings.warnings,
      .total_steps = settings.plan.steps(),
      .log_every = settings.log_every,
      .model_json = format_model_json(settings, graph, inputs.class_names(), inputs.label_offset()),
      .phrases = trainer_phrases()};
  const auto shared = [&](const char* name, const std::string& value) {
    run.settings.push_back({name, value, false});
  };
  const auto local = [&](const char* name, const std::string& value) {
    run.settings.push_back({name, value, true});
  };
  shared("network", describe(graph, flags));
  local("weights", describe_weights(flags, inherited, store));
  for (const Setting& setting : inputs.describe(settings)) run.settings.push_back(setting);
  local("batch", describe_batch(flags, settings, store));
  if (flags.balance && store.num_servers() > 0) {
    shared("shares", "follow the workers' speeds, from equal ones");
    local("largest share", format_count(settings.most_batch, "sample") + " at once");
  }
  shared("length", fmt::format("{} of {}, {} to an epoch; seed {}",
                               format_count(settings.plan.steps(), "step"),
                               format_count(settings.plan.batch, "sample"),
                               settings.plan.steps_per_epoch(), flags.seed));
  shared("optimizer", describe_optimizer(flags, settings));
  shared("learning rate", settings.schedule.describe());
  if (flags.top_k > 0) shared("top-k", std::to_string(flags.top_k));
  local("store", store.updates_on_device() && store.num_servers() > 0
                     ? "device, on the only worker's GPU; the servers just save the model"
                     : store.type().name);
  if (const std::string wire = describe_wire(flags); !wire.empty()) shared("wire", wire);
  if (const std::optional<LocalOptions>& options = settings.local_steps) {
    run.local_steps = {options->period, std::string(name_of(options->wire_type)),
                       settings.leases_steps};
    shared("local steps", paceline::describe(*options));
  }
  if (flags.max_staleness) shared("staleness", fmt::format("at most {}", *flags.max_staleness));
  local("each worker", describe_devices(flags, settings, devices));
  if (flags.paced_rate) {
    local("paced-rate", fmt::format("{:g}", *flags.paced_rate));
    // Rates may differ, but a paced worker must not get into a job that learns.
    shared("gradients", "made up, because of --paced-rate");
  }
  if (!flags.gpus.empty()) {
    local("arithmetic",
          fmt::format("{}{}", name_of(flags.dtype), flags.deterministic ? ", deterministic" : ""));
  }
  if (settings.loss_scale)
    shared("loss scale", fmt::format("dynamic, from {}", *settings.loss_scale));
  if (!flags.model_prefix.empty() && store.min_workers() > 0) {
    // Any worker may come to be the first.
    shared(".params", "every " + format_count(flags.save_period.value_or(1), "epoch"));
  }
  if (const std::string unused = describe_unused_flags(flags); !unused.empty()) {
    local("unused flags", unused);
  }
  return run;
}

}  // namespace paceline
