#include "launcher/nodes/torchrun_options.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "common/program/member_config.h"

namespace paceline {
namespace {

struct TorchrunOption {
  const char* name;
  const char* help = "";  // empty: it is not honoured, and so not listed
  const char* letter = "";
  bool takes_value = true;
};

// But for --max-restarts, which `launch` has too.
constexpr auto kTorchrunOptions = std::to_array<TorchrunOption>({
    {"--nnodes", "how many nodes run this command, or MIN:MAX to start with those that come (1)"},
    {"--nproc-per-node", "workers on this node: a number, gpu, cpu or auto (1)"},
    {"--node-rank", "this node's, from 0. Node 0 runs the scheduler and has the run directory"},
    {"--master-addr", "node 0's name or address (127.0.0.1)"},
    {"--master-port", "the port at which the nodes meet (29500)"},
    {"--standalone", "one node, on free ports", "", false},
    {"--rdzv-backend", "static, or c10d, with which the host of the endpoint is node 0"},
    {"--rdzv-endpoint", "HOST:PORT, in place of --master-addr and --master-port"},
    {"--rdzv-id", "the job's name, the same on every node"},
    {"--rdzv-conf", "join_timeout=SECONDS (600), last_call_timeout=SECONDS (30), is_host=0|1"},
    {"--local-addr", "this node's address (the one that faces node 0)"},
    {"--module", "SCRIPT is a module, as for python -m", "-m", false},
    {"--no-python", "SCRIPT is a program", "", false},
    {"--run-path", "SCRIPT is a Python file, even with --no-python", "", false},
    {"--role", "the workers' ROLE_NAME (default)"},
    {"--log-dir", "without --out, the run directory is a new one under this"},
    {"--redirects", "only log these streams: 1, 2 or 3, or by local rank, as in 0:1,1:3", "-r"},
    {"--tee", "show these all the same", "-t"},
    {"--local-ranks-filter", "show only these workers' output, as in 0,1"},
    {"--shutdown-timeout", "the same as --stop-timeout"},
    {"--signals-to-handle"},
    {"--monitor-interval"},
    {"--start-method"},
    {"--event-log-handler"},
    {"--duplicate-stdout-filters"},
    {"--duplicate-stderr-filters"},
    {"--logs-specs"},
    {"--numa-binding"},
    {"--virtual-local-rank", "", "", false},
});

// Such as PET_NODE_RANK for --node-rank.
std::string pet_variable(const std::string& option) {
  std::string name = "PET" + option.substr(1);
  for (char& letter : name) letter = letter == '-' ? '_' : static_cast<char>(std::toupper(letter));
  return name;
}

}  // namespace

std::string spell_out(const std::string& word) {
  if (!word.starts_with("--") || word.size() < 3) return word;
  const std::size_t sign = std::min(word.find('='), word.size());
  std::string name = word.substr(0, sign);
  std::ranges::replace(name, '_', '-');
  std::vector<std::string> meant;
  if (std::string_view("--max-restarts").starts_with(name)) meant.emplace_back("--max-restarts");
  for (const TorchrunOption& option : kTorchrunOptions) {
    if (std::string_view(option.name).starts_with(name)) meant.emplace_back(option.name);
  }
  return (meant.size() == 1 ? meant.front() : name) + word.substr(sign);
}

// Each word that is no option is the value of the one before it.
Variables job_options_in(std::span<const std::string> words) {
  constexpr std::array kOwn{"--env",         "--env-worker",    "--out",
                            "--secret-file", "--start-timeout", "--"};
  Variables options;
  std::string name;
  for (const std::string& word : words) {
    if (word.starts_with('-')) {
      const std::size_t sign = word.find('=');
      name = word.substr(0, word.starts_with("--") ? sign : 2);
      options[name] =
          word.substr(std::min(name.size() + (sign == name.size() ? 1 : 0), word.size()));
    } else {
      options[name] = word;
    }
  }
  for (const char* own : kOwn) options.erase(own);
  for (const TorchrunOption& option : kTorchrunOptions) {
    options.erase(option.name);
    options.erase(option.letter);
  }
  return options;
}

TorchrunValues::TorchrunValues(CommandLine& flags) {
  for (const TorchrunOption& option : kTorchrunOptions) {
    const std::string variable = pet_variable(option.name);
    const std::string names =
        fmt::format("{}{}{}", option.letter, *option.letter != '\0' ? "," : "", option.name);
    if (option.takes_value) {
      flags.text(names, texts_[option.name] = environment_variable(variable.c_str()), option.help);
    } else {
      flags.toggle(names, toggles_[option.name] = number_variable(variable.c_str(), 0, 1, 0) != 0,
                   option.help);
    }
  }
}

std::string TorchrunValues::text(const char* option, const std::string& otherwise) const {
  const std::string& given = texts_.at(option);
  return given.find_first_not_of(' ') == std::string::npos ? otherwise : given;
}

int TorchrunValues::number(const char* option, Bounds bounds, int otherwise) const {
  return static_cast<int>(
      parse_number(source(option), text(option, std::to_string(otherwise)), true, bounds));
}

std::string TorchrunValues::source(const char* option) const {
  const std::string variable = pet_variable(option);
  return text(option, " ") == environment_variable(variable.c_str()) ? variable : option;
}

}  // namespace paceline
