#include "worker/train/config/flag_effects.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <set>
#include <string_view>
#include <vector>

#include "common/base/error.h"
#include "common/base/units.h"

namespace paceline {
namespace {

// No image has a mean or a deviation of under one step in 255.
void require_pixel_scale(const char* flag, std::vector<double> values) {
  const auto is_fraction = [](double value) { return value > 0 && value < 1; };
  if (values.empty() || !std::ranges::all_of(values, is_fraction)) return;
  for (double& value : values) value *= 255;
  fail<UsageError>("{0} is on the 0-255 scale, and these values are on PyTorch's. Pass {0} {1:g}",
                   flag, fmt::join(values, ","));
}

void require_image_effects(const Flags& flags, const Settings& settings, const RunContext& data) {
  require_pixel_scale("--rgb-mean", flags.rgb_mean);
  require_pixel_scale("--rgb-std", flags.rgb_std);
  if (flags.benchmark) return;
  const ImageShape input = settings.network.input;
  const Augmentation& training = settings.preprocessing.training;
  const int side = std::min(input.height, input.width);
  if (const int resize = flags.resize.value_or(0); resize > 0 && resize + 2 * training.pad < side) {
    fail<UsageError>(
        "--resize {} is less than the input's {} pixels, so images would be enlarged again. For a "
        "smaller input, pass --image-shape.",
        resize, side);
  }
  if (flags.fill_value.value_or(0) != 0 && training.pad == 0) {
    fail<UsageError>("--fill-value is the value of padding, so it needs --pad-size");
  }
  if (flags.random_crop == true && training.pad == 0 && training.resize <= side &&
      data.native_shape == input) {
    fail<UsageError>(
        "--random-crop has no room to move, since the images have the input's size. Add --pad-size "
        "or a larger --resize.");
  }
  if (flags.saturation.value_or(0) > 0 && input.channels == 1) {
    fail<UsageError>("--saturation does nothing to grey images");
  }
}

void require_initializer_effects(const Flags& flags) {
  if (!flags.init_from.empty() &&
      (flags.zero_init_residual || (flags.initializer != "default" && !flags.new_classifier))) {
    fail<UsageError>("--init-from replaces the weights that {} would set, so drop one",
                     flags.zero_init_residual ? "--zero-init-residual" : "--initializer");
  }
}

void require_length_effects(const Flags& flags, const Settings& settings) {
  const std::uint64_t epochs = settings.plan.end_epoch;
  if (epochs == 0 || flags.test_io) return;
  if (flags.warmup_strategy != "linear" && !flags.warmup_epochs &&
      settings.schedule.warmup_epochs == 0) {
    fail<UsageError>("--warmup-strategy needs --warmup-epochs: a batch of {} gets none by default",
                     settings.plan.batch);
  }
  const std::uint64_t first = flags.load_epoch.value_or(0);
  if (first >= epochs) {
    fail<UsageError>(
        "--load-epoch is {} and the run ends at epoch {}, so nothing would be trained. Raise "
        "--num-epochs, or pass --num-epochs 0 to validate.",
        first, epochs);
  }
  if (const std::uint64_t period = flags.save_period.value_or(1);
      !flags.load_epoch && period > epochs) {
    fail<UsageError>("--save-period {} would save nothing in a run of {}", period,
                     format_count(epochs, "epoch"));
  }
}

void require_learned_answers(const Flags& flags, const Settings& settings) {
  if (flags.test_io || flags.benchmark || flags.paced_rate) return;
  if (flags.data_train.empty() && flags.init_from.empty() && !flags.load_epoch) {
    fail<UsageError>("this would validate random weights. Name the model with --init-from.");
  }
  if (flags.data_train.empty() && flags.new_classifier) {
    fail<UsageError>(
        "this would validate a random last layer. Drop --new-classifier, or train it with "
        "--data-train.");
  }
  if (settings.network.classes == 1 && !flags.num_classes && !flags.data_train.empty()) {
    fail(
        "{} has only one class, so every answer would be right.\n  Give the folder that holds a "
        "folder for each class, or labels that differ. If it is meant, pass --num-classes.",
        flags.data_train);
  }
}

}  // namespace

void require_effects(const Flags& flags, const Settings& settings, const RunContext& context) {
  // An earlier release may have started the run, and most of these can no longer be changed.
  if (context.resumed) return;
  require_initializer_effects(flags);
  require_image_effects(flags, settings, context);
  require_length_effects(flags, settings);
  require_learned_answers(flags, settings);
}

std::string describe_unused_flags(const Flags& flags) {
  using Names = std::vector<const char*>;
  std::vector<std::string> groups;
  std::set<std::string_view> listed;
  const auto add = [&](bool holds, const char* cause, const std::vector<Names>& lists) {
    if (!holds) return;
    Names unused;
    for (const Names& names : lists) {
      for (const char* name : names) {
        if (flags.given.contains(name) && listed.insert(name).second) unused.push_back(name);
      }
    }
    if (!unused.empty()) groups.push_back(fmt::format("{} ({})", fmt::join(unused, ", "), cause));
  };
  const Names augmentation(kAugmentationFlags.begin(), kAugmentationFlags.end());
  const Names updates{"--optimizer",
                      "--lr",
                      "--lr-schedule",
                      "--lr-step-epochs",
                      "--lr-factor",
                      "--mom",
                      "--warmup-epochs",
                      "--warmup-strategy",
                      "--wd",
                      "--no-wd-norm",
                      "--clip-grad-norm",
                      "--label-smoothing",
                      "--loss-scale",
                      "--max-staleness",
                      "--local-steps",
                      "--log-samples",
                      "--save-period",
                      "--balance"};
  const Names network{
      "--network",      "--num-layers",      "--dropout", "--initializer",   "--zero-init-residual",
      "--model-prefix", "--top-k",           "--loss",    "--gpus",          "--cpu-devices",
      "--paced-rate",   "--compute-threads", "--dtype",   "--deterministic", "--wire-dtype",
      "--gc-type",      "--gc-threshold"};
  add(flags.test_io, "with --test-io", {updates, network});
  add(flags.num_epochs == 0U, "with --num-epochs 0", {updates, augmentation, {"--max-steps"}});
  add(flags.benchmark, "with --benchmark",
      {augmentation,
       {"--resize", "--label-offset", "--label-index", "--max-bad-samples", "--data-nthreads",
        "--cache-gb", "--cache-side"}});
  add(flags.data_train.empty() && !flags.benchmark, "without --data-train", {{"--num-examples"}});
  add(flags.load_epoch.has_value(), "with --load-epoch",
      {{"--initializer", "--zero-init-residual"}});
  add(flags.paced_rate.has_value(), "with --paced-rate",
      {{"--compute-threads", "--top-k", "--loss"}});
  add(!flags.gpus.empty(), "on GPUs", {{"--compute-threads"}});
  add(flags.member.scheduler_host.empty(), "outside a job",
      {{"--transport", "--start-timeout", "--secret-file", "--balance"}});
  return fmt::format("{}", fmt::join(groups, "; "));
}

}  // namespace paceline
