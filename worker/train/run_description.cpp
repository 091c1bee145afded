#include "worker/train/run_description.h"

#include <fmt/format.h>

#include <algorithm>

#include "common/base/json.h"
#include "common/base/units.h"
#include "worker/nn/describe.h"
#include "worker/train/config/initial_weights.h"
#include "worker/train/config/trainer_phrases.h"

namespace paceline {
namespace {

constexpr int kModelFormat = 1;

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

std::string describe_weights(const Flags& flags, const KVStore& store) {
  if (store.resumed()) return "from the checkpoint";
  if (flags.load_epoch)
    return "from " + params_path(flags.model_prefix, *flags.load_epoch).string();
  if (!flags.init_from.empty()) {
    return "from " + flags.init_from + (flags.new_classifier ? ", with a new classifier" : "");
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
                     settings.plan.batch * (store.type().async ? store.num_workers() : 1),
                     store.type().async ? " (each worker's is an update of its own)" : "");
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

std::string describe_optimizer(const Flags& flags, const Settings& settings) {
  const Optimizer& optimizer = settings.optimizer;
  std::string text = flags.optimizer;
  if (!text.starts_with("adam")) text += fmt::format(", momentum {}", optimizer.momentum);
  text += fmt::format(", weight decay {}", optimizer.weight_decay);
  if (!settings.decays_norms) text += " (none on batch norm)";
  if (flags.label_smoothing > 0) text += fmt::format(", label smoothing {}", flags.label_smoothing);
  return text;
}

// A float as the short decimal that it was written as.
std::vector<double> decimals(const std::vector<float>& values) {
  std::vector<double> out;
  for (const float value : values) out.push_back(parse_json(fmt::format("{}", value)));
  return out;
}

std::string class_order(bool named, int label_offset) {
  if (named) return "output i stands for class_names[i]";
  return fmt::format("output i stands for label i{} of the training data",
                     label_offset == 0 ? "" : fmt::format("{:+}", -label_offset));
}

std::string model_json(const Flags& flags, const Settings& settings, const Graph& graph,
                       std::vector<std::string> class_names) {
  const int depth = settings.network.num_layers;
  const ImageShape input = settings.network.input;
  const Preprocessing& preprocessing = settings.preprocessing;
  const int resize = preprocessing.validation.resize;
  class_names.resize(std::min<std::size_t>(class_names.size(), settings.network.classes));
  return to_text(Json{{"format", kModelFormat},
                      {"network", settings.network.name},
                      {"num_layers", depth > 0 ? Json(depth) : Json()},
                      {"num_classes", graph.classes()},
                      {"class_order", class_order(!class_names.empty(), flags.label_offset)},
                      {"class_names", class_names.empty() ? Json() : Json(class_names)},
                      {"input",
                       {{"channels", input.channels},
                        {"height", input.height},
                        {"width", input.width},
                        {"colour", input.channels == 1 ? "grey" : "RGB"}}},
                      {"preprocessing",
                       {{"resize_shorter_side", resize > 0 ? Json(resize) : Json()},
                        {"interpolation", "antialiased bilinear"},
                        {"crop", "centre"},
                        {"exif_orientation", "ignored"},
                        {"pixel_range", {0, 255}},
                        {"mean", decimals(preprocessing.mean)},
                        {"std", decimals(preprocessing.deviation)}}},
                      {"layers", parse_json(describe_json(graph))}},
                 2);
}

}  // namespace

RunDescription describe_run(const Flags& flags, const Settings& settings, const Graph& graph,
                            const KVStore& store, const Inputs& inputs,
                            std::span<Device* const> devices) {
  RunDescription run{.warnings = settings.warnings,
                     .total_steps = settings.plan.steps(),
                     .log_every = settings.log_every,
                     .model_json = model_json(flags, settings, graph, inputs.class_names()),
                     .phrases = trainer_phrases()};
  const auto shared = [&](const char* name, const std::string& value) {
    run.settings.push_back({name, value, false});
  };
  const auto local = [&](const char* name, const std::string& value) {
    run.settings.push_back({name, value, true});
  };
  shared("network", describe(graph, flags));
  local("weights", describe_weights(flags, store));
  for (const Setting& setting : inputs.describe(settings)) run.settings.push_back(setting);
  local("batch", describe_batch(flags, settings, store));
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
  if (flags.two_bit) {
    shared("wire", fmt::format("gradients in 2 bits with threshold {}, weights in {}",
                               flags.gc_threshold, name_of(flags.wire_dtype)));
  } else if (flags.wire_dtype != DType::kFloat32) {
    shared("wire", std::string(name_of(flags.wire_dtype)));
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
  return run;
}

}  // namespace paceline
