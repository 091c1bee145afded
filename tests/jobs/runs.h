#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "tests/jobs/process.h"
#include "tests/support/temp_dir.h"

namespace paceline::test {

// A job that has ended, and its run directory.
struct Run : Finished {
  std::filesystem::path directory;

  // From summary.json, by a JSON pointer such as "/steps".
  double number(const std::string& pointer) const;
  std::string text(const std::string& pointer) const;

  // One field from each line of metrics.jsonl with that event.
  std::vector<double> series(const std::string& event, const std::string& field) const;

  std::string model_bytes() const;
  // All float tensors of the model, one after another.
  std::vector<float> weights() const;
};

// Gives each job a run directory of its own.
class Runs {
 public:
  const std::filesystem::path& folder() const { return folder_.path(); }

  // `paceline launch OPTIONS --out NEW COMMAND`.
  Words launch_command(const std::string& options, const Words& command);
  // Of the latest command.
  Run collect(const Finished& finished) const { return {finished, latest_}; }

  Run launch(const std::string& options, const Words& command) {
    return collect(Process(launch_command(options, command)).finish());
  }

  // paceline-worker on `data` with one compute thread; without `options` it runs alone.
  Words train_command(const std::string& options, const std::filesystem::path& data,
                      const Words& flags);
  // The same, and throws with the output unless the job succeeds.
  Run train(const std::string& options, const std::filesystem::path& data, const Words& flags);

  // Not yet made, and from now on the latest.
  const std::filesystem::path& fresh_directory();

 private:
  TempDir folder_;
  std::filesystem::path latest_;
  int count_ = 0;
};

// Waits until a number in the status.json of a running job has grown by `more`.
void await_growth(const std::filesystem::path& directory, const std::string& field, double more);

double relative_error(const std::vector<float>& got, const std::vector<float>& expected);

}  // namespace paceline::test
