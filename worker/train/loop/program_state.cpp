#include "worker/train/loop/program_state.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <stdexcept>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/base/units.h"
#include "common/program/checkpoint_options.h"

namespace paceline {
namespace {

constexpr const char* kProgram = "paceline-worker";
constexpr std::uint64_t kFormat = 1;
constexpr std::array<std::string_view, 3> kPhases{"training", "validating", "validated"};

void expect(bool holds, const char* field) {
  if (!holds) throw std::invalid_argument(fmt::format("'{}' has an impossible value", field));
}

std::uint64_t count_in(const Json& value, const char* field,
                       std::uint64_t most = StepPlan::kMostSamples) {
  expect(value.is_number_unsigned() && value.get<std::uint64_t>() <= most, field);
  return value.get<std::uint64_t>();
}

std::uint64_t count_at(const Json& json, const char* field,
                       std::uint64_t most = StepPlan::kMostSamples) {
  return count_in(json.at(field), field, most);
}

Position read_position(const Json& json, std::uint64_t samples) {
  Position position{.step = count_at(json, "step"),
                    .epoch = count_at(json, "epoch"),
                    .cursor = count_at(json, "cursor", samples)};
  for (const Json& pair : json.at("owed")) {
    const Range range{count_in(pair.at(0), "owed"), count_in(pair.at(1), "owed", position.cursor)};
    expect(range.begin < range.end, "owed");
    expect(position.owed.empty() || position.owed.back().end < range.begin, "owed");
    position.owed.push_back(range);
  }
  return position;
}

Json hash_json(std::optional<std::uint64_t> hash) {
  return hash ? Json(fmt::format("{:016x}", *hash)) : Json();
}

std::optional<std::uint64_t> read_hash(const Json& json) {
  if (json.is_null()) return std::nullopt;
  return std::stoull(json.get<std::string>(), nullptr, 16);
}

// A program's state has at most 1 MiB. Without the names a resume takes those of the data, and is
// refused if they differ from the checkpoint's.
Json inheritance_json(Inheritance inheritance) {
  constexpr std::size_t kLongest = std::size_t{768} << 10;
  if (inheritance.file.empty()) return {};
  if (encode(inheritance).size() > kLongest) inheritance.class_names.clear();
  return parse_json(encode(inheritance));
}

ProgramState read(const Json& json) {
  expect(json.at("program") == kProgram, "program");
  if (const std::uint64_t format = count_at(json, "format"); format != kFormat) {
    throw std::invalid_argument(
        fmt::format("it has format {}, and this release reads {}", format, kFormat));
  }
  ProgramState state{.identity = {.seed = count_at(json, "seed"),
                                  .async = json.at("async"),
                                  .samples = count_at(json, "samples"),
                                  .paced = json.value("paced", false)},
                     .global_batch = count_at(json, "global_batch"),
                     .warmup_epochs = json.at("warmup_epochs"),
                     .saved_step = count_at(json, "saved_step")};
  state.leases_steps = json.value("leases_steps", state.identity.async);
  expect(state.global_batch > 0, "global_batch");
  expect(state.warmup_epochs >= 0, "warmup_epochs");
  state.identity.labels = read_hash(json.at("labels"));
  state.identity.images = read_hash(json.value("images", Json()));
  if (const Json inherited = json.value("inheritance", Json()); !inherited.is_null()) {
    state.inheritance = decode_inheritance(to_line(inherited));
  }
  for (const Json& part : json.value("recipe", Json::array())) {
    state.recipe[part.at("name").get<std::string>()] = {part.at("setting"), part.at("flags")};
  }
  state.run = json.value("run", "");
  state.shares = json.value("shares", ShareRecord());
  if (const Json dtype = json.value("dtype", Json()); !dtype.is_null()) {
    state.dtype = parse_dtype(dtype.get<std::string>());
  }
  state.position = read_position(json, state.identity.samples);
  const auto* phase = std::ranges::find(kPhases, json.at("phase").get<std::string>());
  expect(phase != kPhases.end(), "phase");
  state.phase = static_cast<Phase>(phase - kPhases.begin());
  if (const Json& scale = json.at("loss_scale"); !scale.is_null()) {
    const float value = scale.at("value");
    expect(value >= 1 && value <= LossScale::kLargest, "loss_scale");
    state.loss_scale.emplace(
        value, static_cast<int>(count_at(scale, "clean_steps", LossScale::kStepsToGrow)));
  }
  return state;
}

std::string describe_data(const RunIdentity& run) {
  if (!run.labels) return fmt::format("synthetic, with {} to an epoch", run.samples);
  return fmt::format("{} with labels {:08x}", format_count(run.samples, "image"),
                     *run.labels >> 32);
}

// An indented line for each; or "".
std::string firm_differences(const RunIdentity& saved, const RunIdentity& now) {
  std::string differences;
  if (saved.seed != now.seed) {
    differences += fmt::format("\n  It has --seed {}, and this run has {}.", saved.seed, now.seed);
  }
  if (saved.async != now.async) {
    differences += saved.async ? "\n  Its --kv-store was async, and this run's is sync."
                               : "\n  Its --kv-store was sync, and this run's is async.";
  }
  if (saved.samples != now.samples || saved.labels != now.labels) {
    differences += fmt::format("\n  Its training set was {}, and this run's is {}.",
                               describe_data(saved), describe_data(now));
  }
  if (saved.paced != now.paced) {
    differences += saved.paced ? "\n  It had --paced-rate, so its weights are made up."
                               : "\n  --paced-rate would put made-up updates into its weights.";
  }
  return differences;
}

}  // namespace

std::string encode_lasting_part(const ProgramState& state) {
  const auto& [seed, async, samples, labels, paced, images] = state.identity;
  Json recipe = Json::array();
  for (const auto& [name, part] : state.recipe) {
    recipe.push_back({{"name", name}, {"setting", part.setting}, {"flags", part.flags}});
  }
  return to_line(Json{{"program", kProgram},
                      {"format", kFormat},
                      {"seed", seed},
                      {"async", async},
                      {"samples", samples},
                      {"labels", hash_json(labels)},
                      {"images", hash_json(images)},
                      {"paced", paced},
                      {"global_batch", state.global_batch},
                      {"warmup_epochs", state.warmup_epochs},
                      {"leases_steps", state.leases_steps},
                      {"dtype", state.dtype ? Json(name_of(*state.dtype)) : Json()},
                      {"inheritance", inheritance_json(state.inheritance)},
                      {"recipe", recipe},
                      {"run", state.run}});
}

std::string encode(const ProgramState& state, std::string lasting_part) {
  Json owed = Json::array();
  for (const Range& range : state.position.owed) owed.push_back({range.begin, range.end});
  Json scale;
  if (state.loss_scale) {
    scale = {{"value", state.loss_scale->value()},
             {"clean_steps", state.loss_scale->clean_steps()}};
  }
  const std::string rest =
      to_line(Json{{"step", state.position.step},
                   {"epoch", state.position.epoch},
                   {"cursor", state.position.cursor},
                   {"owed", owed},
                   {"phase", kPhases.at(static_cast<std::size_t>(state.phase))},
                   {"loss_scale", scale},
                   {"saved_step", state.saved_step}});
  lasting_part.back() = ',';
  return lasting_part.append(rest, 1);
}

std::string encode(const ProgramState& state) {
  std::string text = encode(state, encode_lasting_part(state));
  if (state.shares.empty()) return text;
  text.back() = ',';
  return text.append(to_line(Json{{"shares", state.shares}}), 1);
}

ProgramState decode_program_state(const std::string& text) {
  try {
    return read(parse_json(text));
  } catch (const std::exception& error) {
    fail<CannotResume>(
        "the checkpoint holds no position that paceline-worker can go on from: {}.\n  --init-from "
        "takes its weights alone.",
        error.what());
  }
}

void require_same_run(const ProgramState& saved, const ProgramState& now, bool allow_changes) {
  if (const std::string firm = firm_differences(saved.identity, now.identity); !firm.empty()) {
    fail<CannotResume>(
        "this run cannot go on from the checkpoint.{}\n  Give the flags that it had, or start a "
        "new run from its weights with --init-from.",
        firm);
  }
  std::string changes = forgotten_flags(saved.recipe, now.recipe);
  if (saved.identity.images && saved.identity.images != now.identity.images) {
    changes += "\n  Its training set had other images, though as many and with the same labels.";
  }
  if (changes.empty() || allow_changes) return;
  fail<CannotResume>(
      "this run would not go on as the checkpoint's did.{}\n  Give the flags and the data that it "
      "had. If the change is meant, pass --allow-changes to paceline-worker.",
      changes);
}

}  // namespace paceline
