#include "launcher/commands/bench_command.h"

#include <algorithm>

#include "common/base/error.h"
#include "launcher/commands/bench_arguments.h"
#include "launcher/commands/bench_scaling.h"
#include "launcher/commands/launch.h"
#include "launcher/process/child.h"
#include "launcher/process/scratch_folder.h"

namespace paceline {
namespace {

int bench_exchange(const std::vector<std::string>& arguments) {
  constexpr const char* kProgram = "paceline-bench-exchange";
  if (std::ranges::any_of(arguments, asks_for_help)) become(kProgram, {"--help"});
  LaunchConfig config = launch_for_bench(kProgram, arguments, 2);
  std::optional<ScratchFolder> scratch;
  if (config.out.empty()) config.out = scratch.emplace("bench").path();
  return launch(config);
}

}  // namespace

int bench_command(const std::vector<std::string>& arguments) {
  const std::string name = arguments.empty() ? "" : arguments.front();
  if (name == "exchange") return bench_exchange({arguments.begin() + 1, arguments.end()});
  if (name == "scaling") return bench_scaling({arguments.begin() + 1, arguments.end()});
  fail<UsageError>("name a benchmark: paceline bench exchange|scaling [OPTIONS]");
}

}  // namespace paceline
