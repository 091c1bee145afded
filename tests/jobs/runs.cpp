#include "tests/jobs/runs.h"

#include <cmath>
#include <fstream>
#include <sstream>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/tensor/safetensors.h"

namespace paceline::test {
namespace {

Json summary_at(const std::filesystem::path& directory, const std::string& pointer) {
  return Json::parse(std::ifstream(directory / "summary.json")).at(Json::json_pointer(pointer));
}

}  // namespace

double Run::number(const std::string& pointer) const { return summary_at(directory, pointer); }

std::string Run::text(const std::string& pointer) const { return summary_at(directory, pointer); }

std::vector<double> Run::series(const std::string& event, const std::string& field) const {
  std::vector<double> values;
  std::ifstream lines(directory / "metrics.jsonl");
  for (std::string line; std::getline(lines, line);) {
    const Json record = Json::parse(line);
    if (record.at("event") == event) values.push_back(record.at(field));
  }
  return values;
}

std::string Run::model_bytes() const {
  std::ostringstream bytes;
  if (!(bytes << std::ifstream(directory / "model.safetensors").rdbuf())) fail("there is no model");
  return bytes.str();
}

std::vector<float> Run::weights() const {
  const SafetensorsReader file(directory / "model.safetensors");
  std::vector<float> all;
  for (const TensorHeader& tensor : file.tensors()) {
    if (tensor.dtype != "F32") continue;
    const std::vector<float> values = file.read_floats(tensor.name);
    all.insert(all.end(), values.begin(), values.end());
  }
  return all;
}

const std::filesystem::path& Runs::fresh_directory() {
  return latest_ = folder_ / fmt::format("run {}", count_++);
}

Words Runs::launch_command(const std::string& options, const Words& command) {
  Words all = words("launch " + options, {"--out", fresh_directory()});
  all.insert(all.begin(), program("paceline"));
  all.insert(all.end(), command.begin(), command.end());
  return all;
}

Words Runs::train_command(const std::string& options, const std::filesystem::path& data,
                          const Words& flags) {
  Words command{"paceline-worker", "--compute-threads", "1", "--data-train", data};
  command.insert(command.end(), flags.begin(), flags.end());
  if (!options.empty()) return launch_command(options, command);
  command.front() = program(command.front());
  command.insert(command.end(), {"--out", fresh_directory()});
  return command;
}

Run Runs::train(const std::string& options, const std::filesystem::path& data, const Words& flags) {
  Run run = collect(Process(train_command(options, data, flags)).finish());
  if (run.status != 0) fail("the job exited with status {}:\n{}", run.status, run.output);
  return run;
}

void await_growth(const std::filesystem::path& directory, const std::string& field, double more) {
  std::optional<double> first;
  for (const Time end = Clock::now() + Seconds(100); Clock::now() < end;) {
    if (const Json status = read_json(directory / "status.json"); status.contains(field)) {
      const double now = status.at(field);
      if (!first) first = now;
      if (now >= *first + more) return;
    }
    std::this_thread::sleep_for(std::chrono::milliseconds(20));
  }
  fail("\"{}\" in the job's status does not grow by {}", field, more);
}

double relative_error(const std::vector<float>& got, const std::vector<float>& expected) {
  if (got.size() != expected.size()) fail("the sizes differ");
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    error += std::pow(double{got[i]} - expected[i], 2);
    size += std::pow(double{expected[i]}, 2);
  }
  return std::sqrt(error / size);
}

}  // namespace paceline::test
