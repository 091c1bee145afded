#include "worker/train/config/settings.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/base/units.h"
#include "worker/train/config/flag_effects.h"
#include "worker/train/config/loss_scale.h"
#include "worker/train/config/preprocessing_choice.h"
#include "worker/train/config/rate_choice.h"

namespace paceline {
namespace {

constexpr std::uint64_t kBenchmarkSteps = 50;
constexpr std::uint64_t kMostSamples = StepPlan::kMostSamples;

struct FamilyDefaults {
  ImageShape shape;  // without data
  int classes = 0;
  std::uint64_t samples = 0;
  int batch = 0;
  std::uint64_t epochs = 0;
  std::uint64_t log_every = 0;
};

constexpr FamilyDefaults kSmall{{1, 28, 28}, 10, 60'000, 64, 10, 100};
constexpr FamilyDefaults kLarge{{3, 224, 224}, 1000, 1'281'167, 128, 90, 20};

const FamilyDefaults& defaults_for(const std::string& network) {
  return is_small_network(network) ? kSmall : kLarge;
}

NetworkOptions choose_network(const Flags& flags, const RunContext& data) {
  NetworkOptions network{.name = flags.network, .dropout = flags.dropout};
  const Inheritance& inherited = data.inheritance;
  if (network.name.empty()) network.name = inherited.network;
  if (network.name.empty()) {
    network.name = flags.num_layers ? "resnet" : data.native_shape ? "convnet" : "resnet50";
  }
  const FamilyDefaults& defaults = defaults_for(network.name);
  network.input = data.native_shape.value_or(flags.benchmark ? defaults.shape : kLarge.shape);
  network.input = inherited.input.value_or(network.input);
  if (const auto& sides = flags.image_shape; !sides.empty()) {
    network.input = {static_cast<int>(sides[0]), static_cast<int>(sides[1]),
                     static_cast<int>(sides[2])};
  }
  int classes = flags.benchmark ? defaults.classes : data.classes;
  // Training data with more is then told of --new-classifier, and other data of its label.
  if (inherited.classes > 0 && flags.class_names.empty()) {
    classes = std::max(inherited.classes, flags.data_train.empty() ? 0 : classes);
  }
  network.classes = flags.num_classes.value_or(classes);
  int depth = network.input.height <= 28 ? 110 : 50;
  if (inherited.num_layers > 0) depth = inherited.num_layers;
  network.num_layers = flags.num_layers.value_or(network.name == "resnet" ? depth : 0);
  if (flags.top_k > network.classes) {
    fail<UsageError>("--top-k {} is more than the {}", flags.top_k,
                     format_count(network.classes, "class"));
  }
  return network;
}

// The schedule spans the plan's epochs, which --max-steps does not shorten.
void choose_plan(const Flags& flags, const RunContext& job, Settings& settings) {
  const FamilyDefaults& defaults = defaults_for(settings.network.name);
  settings.most_batch = settings.batch = flags.batch_size.value_or(defaults.batch);
  if (settings.batch < flags.devices()) {
    fail<UsageError>("--batch-size {} leaves some of the {} devices without a sample",
                     settings.batch, flags.devices());
  }
  StepPlan& plan = settings.plan;
  plan.batch =
      static_cast<std::uint64_t>(settings.batch) * (settings.leases_steps ? 1 : job.workers);
  if (job.global_batch && *job.global_batch != plan.batch) {
    settings.warnings.push_back(
        fmt::format("a step takes {} samples, as before the checkpoint, and not {}. --batch-size "
                    "only limits how many a worker takes at once.",
                    *job.global_batch, plan.batch));
    plan.batch = *job.global_batch;
  }
  plan.samples = std::max<std::uint64_t>(job.samples, 1);
  if (flags.benchmark) {
    const std::uint64_t whole = flags.num_examples.value_or(defaults.samples) / plan.batch;
    plan.samples = std::max<std::uint64_t>(whole, 1) * plan.batch;
  } else if (flags.num_examples && job.samples > 0 && *flags.num_examples != job.samples) {
    fail<UsageError>("--num-examples is {}, but {} holds {}. Drop the flag to use them all.",
                     *flags.num_examples, flags.data_train, job.samples);
  }
  std::optional<std::uint64_t> limit = flags.max_steps;
  if (flags.benchmark && !limit && !flags.num_epochs) limit = kBenchmarkSteps;
  const std::uint64_t entered =
      (limit.value_or(0) + plan.steps_per_epoch() - 1) / plan.steps_per_epoch();
  const std::uint64_t epochs = flags.num_epochs.value_or(std::max(defaults.epochs, entered));
  if (epochs > kMostSamples / plan.samples) {
    fail<UsageError>("a run takes at most {} samples, not {} epochs of {}", kMostSamples, epochs,
                     plan.samples);
  }
  plan.end_epoch = epochs;
  plan.most_steps = limit.value_or(kMostSamples);
}

bool takes_local_steps(const Flags& flags) {
  return flags.local_steps > 0 && !flags.test_io && flags.num_epochs != 0U && flags.max_steps != 0U;
}

RateBasis basis_of(const Flags& flags, const Settings& settings, const RunContext& job) {
  RateBasis basis{settings.network.name, settings.plan.batch, job.async ? job.workers : 1,
                  flags.two_bit};
  if (settings.local_steps) {
    basis.local_workers = job.workers;
    if (!settings.leases_steps) basis.batch = std::max<std::uint64_t>(basis.batch / job.workers, 1);
  }
  return basis;
}

Optimizer choose_optimizer(const Flags& flags, const RateBasis& basis) {
  Optimizer optimizer{.weight_decay = flags.weight_decay.value_or(1e-4F)};
  if (flags.optimizer == "adamw") {
    optimizer.rule = UpdateRule::kAdamW;
    optimizer.weight_decay = flags.weight_decay.value_or(0.01F);
  } else if (flags.optimizer == "adam") {
    optimizer.rule = UpdateRule::kAdam;
  } else {
    optimizer.rule = flags.optimizer == "nag" ? UpdateRule::kNag : UpdateRule::kSgd;
    optimizer.momentum = flags.momentum.value_or(usual_momentum(basis));
  }
  return optimizer;
}

}  // namespace

bool leases_steps(const Flags& flags, const RunContext& context) {
  return context.async || (context.elastic && takes_local_steps(flags));
}

Settings choose_settings(const Flags& flags, const RunContext& context) {
  Settings settings;
  settings.network = choose_network(flags, context);
  const std::string& network = settings.network.name;
  settings.preprocessing = choose_preprocessing(flags, settings.network, context);
  settings.leases_steps = leases_steps(flags, context);
  if (takes_local_steps(flags)) {
    settings.local_steps = {.period = static_cast<std::uint64_t>(flags.local_steps),
                            .wire_type = flags.local_wire_type};
  }
  choose_plan(flags, context, settings);
  const RateBasis basis = basis_of(flags, settings, context);
  settings.optimizer = choose_optimizer(flags, basis);
  settings.optimizer.compensates_staleness = context.async;
  if (auto& local = settings.local_steps) {
    const Optimizer& own = settings.optimizer;
    local->inner_momentum = is_adam(own.rule) ? own.beta1 : own.momentum;
    local = completed(*local);
  }
  settings.schedule = choose_schedule(flags, basis, settings.plan);
  if (context.warmup_epochs && !flags.warmup_epochs) {
    settings.schedule.warmup_epochs = *context.warmup_epochs;
  }
  for (const auto& warning : {rate_warning(flags, basis), compression_warning(flags)}) {
    if (warning) settings.warnings.push_back(*warning);
  }
  if (const DType before = context.dtype.value_or(flags.dtype); before != flags.dtype) {
    settings.warnings.push_back(fmt::format("--dtype was {} before the checkpoint, and is now {}.",
                                            name_of(before), name_of(flags.dtype)));
  }
  if (flags.paced_rate && !flags.data_val.empty()) {
    settings.warnings.emplace_back(
        "a paced device computes nothing, so --data-val is not validated.");
  }
  settings.loss_scale = flags.loss_scale;
  if (flags.dtype == DType::kFloat16 && !flags.loss_scale) settings.loss_scale = LossScale::kUsual;
  settings.decays_biases = is_torchvision(network);
  settings.decays_norms = !flags.no_wd_norm;
  settings.log_every = flags.disp_batches.value_or(defaults_for(network).log_every);
  const int cores = std::max(context.cores / context.local_workers, 1);
  settings.compute_threads = flags.compute_threads.value_or(std::max(cores / flags.devices(), 1));
  require_effects(flags, settings, context);
  return settings;
}

}  // namespace paceline
