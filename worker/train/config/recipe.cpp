#include "worker/train/config/recipe.h"

#include <fmt/format.h>

#include <vector>

#include "common/base/units.h"

namespace paceline {

std::string describe_optimizer(const Flags& flags, const Settings& settings) {
  const Optimizer& optimizer = settings.optimizer;
  std::string text = flags.optimizer;
  if (!text.starts_with("adam")) text += fmt::format(", momentum {}", optimizer.momentum);
  text += fmt::format(", weight decay {}", optimizer.weight_decay);
  if (!settings.decays_norms) text += " (none on batch norm)";
  if (flags.label_smoothing > 0) text += fmt::format(", label smoothing {}", flags.label_smoothing);
  if (flags.clip_grad_norm) text += fmt::format(", clipped to a norm of {}", *flags.clip_grad_norm);
  return text;
}

std::string describe_wire(const Flags& flags) {
  if (flags.two_bit) {
    return fmt::format("gradients in 2 bits with threshold {}, weights in {}", flags.gc_threshold,
                       name_of(flags.wire_dtype));
  }
  if (flags.local_wire_type != Coding::kFloat32) return std::string(name_of(flags.local_wire_type));
  return flags.wire_dtype == DType::kFloat32 ? "" : std::string(name_of(flags.wire_dtype));
}

Recipe recipe_of(const Flags& flags, const Settings& settings) {
  Recipe recipe;
  const auto add = [&](const char* name, const std::string& setting,
                       const std::vector<const char*>& names) {
    RecipePart part{setting};
    for (const char* flag : names) {
      if (const auto given = flags.given.find(flag); given != flags.given.end()) {
        part.flags.insert(*given);
      }
    }
    recipe[name] = part;
  };
  add("optimizer", describe_optimizer(flags, settings),
      {"--optimizer", "--mom", "--wd", "--no-wd-norm", "--label-smoothing", "--clip-grad-norm"});
  add("learning rate", settings.schedule.describe(),
      {"--lr", "--lr-schedule", "--lr-step-epochs", "--lr-factor", "--warmup-strategy"});
  add("length", format_count(settings.plan.end_epoch, "epoch"), {"--num-epochs"});
  add("worker's batch", std::to_string(settings.batch), {"--batch-size"});
  add("augmentation", summarize(settings.preprocessing.training),
      {kAugmentationFlags.begin(), kAugmentationFlags.end()});
  add("validation", flags.data_val.empty() ? "none" : "after each epoch", {"--data-val"});
  const std::string wire = describe_wire(flags);
  add("wire", wire.empty() ? "float32" : wire, {"--wire-dtype", "--gc-type", "--gc-threshold"});
  add("exchange",
      flags.local_steps > 0 ? "every " + format_count(flags.local_steps, "step") : "in each step",
      {"--local-steps"});
  add("staleness",
      flags.max_staleness ? fmt::format("at most {}", *flags.max_staleness) : "unbounded",
      {"--max-staleness"});
  add("arithmetic",
      fmt::format("{}{}", name_of(flags.dtype), settings.loss_scale ? " with a loss scale" : ""),
      {"--dtype", "--loss-scale"});
  add("saving of .params",
      flags.model_prefix.empty() ? "none"
                                 : "every " + format_count(flags.save_period.value_or(1), "epoch"),
      {"--model-prefix", "--save-period"});
  return recipe;
}

std::string forgotten_flags(const Recipe& saved, const Recipe& now) {
  std::string lines;
  for (const auto& [name, before] : saved) {
    const auto after = now.find(name);
    if (after == now.end() || after->second.setting == before.setting) continue;
    std::string missing;
    for (const auto& [flag, value] : before.flags) {
      if (after->second.flags.contains(flag)) continue;
      missing += fmt::format(" {}{}{}", flag, value.empty() ? "" : " ", value);
    }
    if (missing.empty()) continue;
    lines += fmt::format("\n  It had{}, so the {} would change from \"{}\" to \"{}\".", missing,
                         name, before.setting, after->second.setting);
  }
  return lines;
}

}  // namespace paceline
