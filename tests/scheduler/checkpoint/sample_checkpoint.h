#pragma once

// Checkpoints of random values, in memory and in a run directory.

#include <set>
#include <string>

#include "common/base/error.h"
#include "common/base/random.h"
#include "common/program/checkpoint_options.h"
#include "common/run/checkpoint_folder.h"
#include "common/run/run_directory.h"
#include "scheduler/checkpoint/checkpoint_files.h"
#include "scheduler/resumption.h"
#include "tests/support/catch.h"

namespace paceline::test {

inline const std::atomic<bool> kGoOn = false;

inline ChunkedArray random_array(const TensorLayout& layout, Random& random) {
  std::vector<float> values(element_count(layout.shape));
  for (float& value : values) value = static_cast<float>(random.below(1 << 20));
  return split_into_chunks(std::move(values), layout);
}

// With sides up to `longest`. Some keys are empty, and some have chunks with unequal counts.
inline Checkpoint random_checkpoint(std::uint64_t seed, std::uint64_t longest, int workers = 2) {
  Random random(seed);
  Checkpoint checkpoint{.step = seed, .program_state = fmt::format("{{\"seed\": {}}}", seed)};
  for (int number = 0; number < 4; ++number) {
    KeyState key{.name = fmt::format("key/{}", number), .counter_name = number == 1 ? "count" : ""};
    for (std::uint64_t axis = random.below(4); axis > 0; --axis) {
      key.layout.shape.push_back(random.below(longest + 1));
    }
    if (number == 0) key.layout = {{longest, 3, longest}, {2, 0, 1}};
    for (std::uint64_t count = 1 + (seed + number + 1) % 3; count > 0; --count) {
      key.arrays.push_back(random_array(key.layout, random));
    }
    for (int worker = 0; worker < workers && number % 2 == 0 && !key.arrays[0].empty(); ++worker) {
      key.residuals[worker] = random_array(key.layout, random);
    }
    if (key.arrays[0].empty()) key.arrays.resize(1);
    while (key.counts.size() < key.arrays[0].size()) {
      const bool skipped = random.below(3) == 0;
      key.counts.push_back(
          {skipped ? UpdateRule::kSgd : UpdateRule::kAdam, seed, skipped ? 1 : seed});
    }
    checkpoint.keys.push_back(std::move(key));
  }
  return checkpoint;
}

inline std::vector<float> values_of(const KeyState& key, const ChunkedArray& array) {
  std::vector<float> values(element_count(key.layout.shape));
  std::vector<float> scratch;
  flatten(array, key.layout, values, scratch);
  return values;
}

inline void require_equal(const Checkpoint& got, const Checkpoint& expected) {
  REQUIRE(got.step == expected.step);
  REQUIRE(got.program_state == expected.program_state);
  REQUIRE(got.keys.size() == expected.keys.size());
  for (std::size_t number = 0; number < got.keys.size(); ++number) {
    const KeyState& ours = got.keys[number];
    const KeyState& theirs = expected.keys[number];
    REQUIRE((ours.name == theirs.name && ours.counts == theirs.counts &&
             ours.arrays.size() == theirs.arrays.size() &&
             ours.residuals.size() == theirs.residuals.size()));
    for (std::size_t array = 0; array < ours.arrays.size(); ++array) {
      REQUIRE((values_of(ours, ours.arrays[array]) == values_of(theirs, theirs.arrays[array])));
    }
    for (const auto& [worker, array] : ours.residuals) {
      REQUIRE((values_of(ours, array) == values_of(theirs, theirs.residuals.at(worker))));
    }
  }
}

inline std::filesystem::path publish(const std::filesystem::path& run, std::uint64_t step,
                                     int keep = 3) {
  return CheckpointFolder(run).publish(step, keep, [&](const std::filesystem::path& draft) {
    write_checkpoint(random_checkpoint(step, 2), draft, kGoOn);
  });
}

// Files as a run writes them.
inline constexpr const char* kSampleLine = "{\"event\":\"train\",\"seconds\":1.0,\"step\":10}\n";

inline std::string summary_with(const std::string& fields) {
  return R"({"workers": 1, "servers": 1, "step_ms": null, )" + fields + "}";
}

inline void write_model(const std::filesystem::path& path, std::uint64_t seed = 1) {
  write_weights(random_checkpoint(seed, 2).keys, path);
}

// All that is in the run's checkpoints/, hidden names too.
inline std::string names_in(const std::filesystem::path& run) {
  std::set<std::string> names;
  for (const auto& entry : std::filesystem::directory_iterator(run / kCheckpointFolder)) {
    names.insert(entry.path().filename());
  }
  std::string text;
  for (const std::string& name : names) text += (text.empty() ? "" : " ") + name;
  return text;
}

inline std::uint64_t resumed_step(const std::filesystem::path& run,
                                  const std::string& resume = kResumeAuto, bool restarted = false) {
  const auto resumption = prepare_resumption(run, resume, restarted);
  return resumption ? resumption->checkpoint.step : 0;
}

}  // namespace paceline::test
