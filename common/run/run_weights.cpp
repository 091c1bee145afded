#include "common/run/run_weights.h"

#include <vector>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/program/checkpoint_options.h"
#include "common/run/checkpoint_folder.h"
#include "common/run/checkpoint_manifest.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

fs::path weights_of_newest(const std::vector<fs::path>& checkpoints) {
  const std::string newest = checkpoints.front();
  try {
    verify_checkpoint(newest);
  } catch (const DamagedCheckpoint& error) {
    fail("{} is damaged: {}{}", newest, error.what(),
         checkpoints.size() == 1 ? ""
                                 : fmt::format("\n  For the weights before it, pass --init-from {}",
                                               checkpoints[1].string()));
  } catch (const Error& error) {
    fail("cannot use {}: {}", newest, error.what());
  }
  return checkpoints.front() / kWeightsFile;
}

bool has_written_its_model(const fs::path& run) {
  const Json summary = read_json(find_run_file(run, kSummaryFile));
  return summary.is_object() &&
         (summary.value("status", Json()) == "ok" || summary.value("model", Json()).is_string());
}

}  // namespace

fs::path weights_of_run(const fs::path& folder) {
  if (is_checkpoint(folder)) return weights_of_newest(require_checkpoints(folder));
  fs::path model = find_run_file(folder, kWeightsFile);
  if (!fs::exists(model)) model = folder / kWeightsFile;
  const bool has_model = fs::exists(model);
  if (has_model && has_written_its_model(folder)) return model;

  // A run that has not finished may still have the model of the one that it replaces or extends.
  const CheckpointFolder checkpoints(folder);
  if (const std::vector<fs::path> kept = checkpoints.list(); !kept.empty())
    return weights_of_newest(kept);
  const fs::path given_up = checkpoints.newest_given_up();
  if (fs::exists(given_up) &&
      (!has_model || fs::last_write_time(given_up) > fs::last_write_time(model))) {
    return weights_of_newest({given_up});
  }
  if (has_model) return model;
  try {
    return weights_of_newest(require_checkpoints(folder));
  } catch (const CannotResume&) {
    fail("{} is a folder with neither {} nor a checkpoint", folder.string(), kWeightsFile);
  }
}

}  // namespace paceline
