#include <algorithm>
#include <set>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/program/command_line.h"
#include "common/program/console.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"
#include "launcher/commands/commands.h"
#include "launcher/plan/launch_flags.h"
#include "launcher/process/scratch_folder.h"
#include "launcher/remote/launchers.h"

namespace paceline {
namespace {

constexpr int kUntimedSteps = 3;
constexpr int kLocalWorkers = 4;

// Without a value that is joined to it, as in -n4 or --port=9000.
std::string_view flag_name(std::string_view word) {
  return word.substr(0, word.starts_with("--") ? word.find('=') : 2);
}

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, flag_name(word)) != names.end();
}

bool has_flag(const std::vector<std::string>& words,
              std::initializer_list<std::string_view> names) {
  return std::ranges::any_of(words, [&](const auto& word) { return is_one_of(word, names); });
}

// Moves those flags, with their values, out of `words`.
std::vector<std::string> take_flags(std::vector<std::string>& words,
                                    std::initializer_list<std::string_view> with_value,
                                    std::initializer_list<std::string_view> without_value) {
  std::vector<std::string> taken;
  std::vector<std::string> left;
  for (auto word = words.begin(); word != words.end(); ++word) {
    const bool valued = is_one_of(*word, with_value);
    (valued || is_one_of(*word, without_value) ? taken : left).push_back(*word);
    if (!valued || flag_name(*word) != *word) continue;
    if (word + 1 == words.end()) fail<UsageError>("{} needs a value", *word);
    taken.push_back(*++word);
  }
  words = std::move(left);
  return taken;
}

// A job of `program`, which gets the flags that are not the launcher's: they come in any order. It
// has `workers` unless the flags say otherwise.
LaunchConfig launch_for_bench(const std::string& program, std::vector<std::string> words,
                              int workers) {
  std::vector<std::string> line =
      take_flags(words,
                 {"-n", "--num-workers", "-s", "--num-servers", "-H", "--hostfile", "--launcher",
                  "--ssh-command", "--sync-dst-dir", "--interface", "--port", "--secret-file",
                  "--env", "--env-worker", "--env-server", "--out", "--timeout", "--start-timeout"},
                 {"--encrypt", "--no-encrypt", "--overwrite"});
  line.insert(line.begin(), fmt::format("--num-workers={}", workers));
  line.push_back(program);
  line.insert(line.end(), words.begin(), words.end());
  LaunchConfig config = parse_launch_flags(line).value();
  config.bare = true;
  config.start_timeout = config.time_to_start();  // these programs join at once
  return config;
}

struct ScalingOptions {
  std::vector<double> sizes;
  int steps = 10;
  bool json = false;
};

// Returns false if it printed the help.
bool take_options(std::vector<std::string>& words, ScalingOptions& options) {
  CommandLine flags(
      "paceline bench scaling",
      "Trains for a few steps with 1, 2, 4... workers, up to -n, and prints the efficiency: the\n"
      "job's samples/sec over workers x the rate of one. -n defaults to the hosts of -H, or to 4.\n"
      "It also takes the flags of `paceline launch` that choose hosts, and those of\n"
      "paceline-worker, such as --network (resnet50), --batch-size, and --gpus or --paced-rate.\n"
      "Without --data-train the data is synthetic. --out keeps the runs, for `paceline report`.");
  flags.numbers("--sizes", options.sizes, true, {1, kMaxWorkers}, "worker counts, such as 3,6");
  flags.number("--steps", options.steps, {1, 1e5}, "to time at each size, after three others (10)");
  flags.toggle("--json", options.json, "print a line of JSON for each size");
  return flags.parse(take_flags(words, {"--sizes", "--steps"}, {"--json", "-h", "--help"}));
}

std::set<int> choose_sizes(const ScalingOptions& options, int most) {
  std::set<int> sizes{1};
  for (const double size : options.sizes) sizes.insert(static_cast<int>(size));
  if (!options.sizes.empty()) return sizes;
  for (int size = 2; size < most; size *= 2) sizes.insert(size);
  sizes.insert(most);
  return sizes;
}

Json read_timed_summary(const std::filesystem::path& directory) {
  Json summary = read_json(find_run_file(directory, kSummaryFile));
  if (!summary.is_object() || !summary.value("samples_per_sec", Json()).is_number()) {
    fail("the run was too short to be timed. It needs more than {} steps of data.", kUntimedSteps);
  }
  return summary;
}

std::string line_of(const Json& summary, double rate_of_one, bool paced, bool json) {
  const int workers = summary.at("workers");
  const int servers = summary.at("servers");
  const double speed = summary.at("samples_per_sec");
  const double step_ms = summary.at("step_ms");
  const double efficiency = speed / (workers * rate_of_one);
  const Json& named = summary.at("bottleneck");
  const std::string bottleneck = named.is_string() ? named.get<std::string>() : "";
  if (!json) {
    return fmt::format("{:7}  {:7}  {:11.1f}  {:9.1f}  {:9.1f}%  {}", workers, servers, speed,
                       step_ms, 100 * efficiency, bottleneck);
  }
  return to_line(Json{{"workers", workers},
                      {"servers", servers},
                      {"samples_per_sec", speed},
                      {"step_ms", step_ms},
                      {"efficiency", efficiency},
                      {"bottleneck", bottleneck},
                      {"paced", paced}});
}

// Trains briefly with more and more workers, and prints the efficiency.
int bench_scaling(std::vector<std::string> arguments) {
  ScalingOptions options;
  if (!take_options(arguments, options)) return 0;
  if (has_flag(arguments, {"--max-steps"})) fail<UsageError>("use --steps, not --max-steps");
  if (!has_flag(arguments, {"--network"})) arguments.emplace_back("--network=resnet50");
  if (!has_flag(arguments, {"--data-train"})) arguments.emplace_back("--benchmark=1");
  const bool paced = has_flag(arguments, {"--paced-rate"});
  LaunchConfig config = launch_for_bench("paceline-worker", arguments, kLocalWorkers);
  if (!config.is_local() && !has_flag(arguments, {"-n", "--num-workers"})) {
    config.workers = static_cast<int>(find_hosts(config).entries.size());
  }
  std::optional<ScratchFolder> scratch;
  if (config.out.empty()) config.out = scratch.emplace("bench").path();
  const bool async = std::ranges::any_of(
      arguments, [](const std::string& word) { return word.find("_async") != std::string::npos; });

  double rate_of_one = 0;
  for (const int workers : choose_sizes(options, config.workers)) {
    LaunchConfig run = config;
    run.workers = workers;
    // The yardstick must not pay for a network.
    if (workers == 1) run.servers = 0;
    run.out = std::filesystem::path(config.out) / fmt::format("workers-{}", workers);
    run.command.push_back(
        fmt::format("--max-steps={}", (kUntimedSteps + options.steps) * (async ? workers : 1)));
    if (const int status = launch(run).status; status != 0) return status;
    const Json summary = read_timed_summary(run.out);
    if (workers == 1) rate_of_one = summary.at("samples_per_sec");
    std::string text;
    if (workers == 1 && !options.json) {
      if (paced) text = "Devices are paced: they take the time, and do no arithmetic.\n";
      text += "Workers  Servers  Samples/sec  ms a step  Efficiency  Limit\n";
    }
    write_output(text + line_of(summary, rate_of_one, paced, options.json) + "\n");
  }
  return 0;
}

int bench_exchange(const std::vector<std::string>& arguments) {
  constexpr const char* kProgram = "paceline-bench-exchange";
  if (has_flag(arguments, {"-h", "--help"})) exec_program(kProgram, {"--help"});
  LaunchConfig config = launch_for_bench(kProgram, arguments, 2);
  std::optional<ScratchFolder> scratch;
  if (config.out.empty()) config.out = scratch.emplace("bench").path();
  return launch(config).status;
}

}  // namespace

int bench_command(const std::vector<std::string>& arguments) {
  const std::string name = arguments.empty() ? "" : arguments.front();
  if (name == "exchange") return bench_exchange({arguments.begin() + 1, arguments.end()});
  if (name == "scaling") return bench_scaling({arguments.begin() + 1, arguments.end()});
  fail<UsageError>("name a benchmark: paceline bench exchange|scaling [OPTIONS]");
}

}  // namespace paceline
