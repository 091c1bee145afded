#include "common/program/command_line.h"

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <CLI/CLI.hpp>
#include <algorithm>
#include <charconv>
#include <cmath>
#include <numeric>

#include "common/base/error.h"
#include "common/base/version.h"
#include "common/program/secret.h"

namespace paceline {
namespace {

std::size_t edit_distance(const std::string& a, const std::string& b) {
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : a) {
    std::size_t diagonal = row[0]++;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      const std::size_t replaced = diagonal + (letter == b[j - 1] ? 0 : 1);
      diagonal = std::exchange(row[j], std::min({row[j] + 1, row[j - 1] + 1, replaced}));
    }
  }
  return row.back();
}

// The candidate that is fewest edits from `word`, or "" if none is close.
std::string nearest_word(const std::string& word, const std::vector<std::string>& candidates) {
  std::string best;
  std::size_t fewest = std::max<std::size_t>(2, word.size() / 3) + 1;
  for (const std::string& candidate : candidates) {
    const bool begun = word.size() > 4 && candidate.starts_with(word);
    const std::size_t edits = begun ? 1 : edit_distance(word, candidate);
    if (edits < fewest && edits < word.size()) {
      fewest = edits;
      best = candidate;
    }
  }
  return best;
}

std::string last_name(const std::string& names) { return names.substr(names.rfind(',') + 1); }

// The same for -map-by, --map-by and --map_by=core.
std::string bare_name(const std::string& word) {
  std::string name = word.substr(0, word.find('='));
  name.erase(0, name.find_first_not_of('-'));
  std::ranges::replace(name, '_', '-');
  return name;
}

}  // namespace

std::vector<std::string> split_list(const std::string& text) {
  if (text.empty()) return {};
  std::vector<std::string> words = CLI::detail::split(text, ',');
  for (std::string& word : words) CLI::detail::trim(word);
  return words;
}

double parse_number(const std::string& flag, const std::string& text, bool whole, Bounds bounds) {
  double value = 0;
  const char* last = text.data() + text.size();
  const auto [end, error] = std::from_chars(text.data(), last, value);
  const bool within = value >= bounds.lowest && value <= bounds.highest;
  if (error != std::errc() || end != last || !within || (whole && value != std::floor(value))) {
    fail<UsageError>("{} takes a {}number from {} to {}, not '{}'", flag, whole ? "whole " : "",
                     bounds.lowest, bounds.highest, text);
  }
  return value;
}

struct CommandLine::State {
  CLI::App app;
  std::string section = "Options";
  std::vector<std::string> known;
  std::map<std::string, std::string> refused;  // by bare name
  std::vector<std::string>* command = nullptr;

  CLI::Option* list(CLI::Option* option, const std::string& help) {
    if (!help.empty()) {
      for (const std::string& name : option->get_lnames()) known.push_back("--" + name);
    }
    return option->group(help.empty() ? "" : section);
  }

  CLI::Option* add(const std::string& names, const std::string& type, const std::string& help,
                   const std::function<void(const std::string&)>& set) {
    CLI::Option* option = app.add_option_function<std::string>(names, set, help);
    return list(option->type_name(type)->take_last(), help);
  }

  [[noreturn]] void reject(const std::string& word) const {
    const std::string name = word.substr(0, word.find('='));
    const std::string hint = fmt::format("See {} --help.", app.get_name());
    if (!name.starts_with('-')) fail<UsageError>("unexpected argument '{}'. {}", word, hint);
    if (const auto advice = refused.find(bare_name(word)); advice != refused.end()) {
      fail<UsageError>("Paceline has no {}. {}", name, advice->second);
    }
    const std::string respelled = "--" + bare_name(name);
    const std::string near =
        std::ranges::count(known, respelled) > 0 ? respelled : nearest_word(name, known);
    fail<UsageError>("unknown flag {}. {}", name,
                     near.empty() ? hint : fmt::format("Did you mean {}?", near));
  }

  bool needs_value(const std::string& word) const {
    const CLI::Option* option = word.starts_with('-') ? app.get_option_no_throw(word) : nullptr;
    return option != nullptr && option->get_items_expected_min() > 0;
  }

  // CLI11 would read mpirun's -np as -n p, and its -hostfile as -h.
  bool is_foreign(const std::string& word) const {
    if (word.size() < 3 || word[0] != '-' || word[1] == '-') return false;
    const std::string name = bare_name(word);
    return !needs_value(word.substr(0, 2)) || refused.contains(name) ||
           std::ranges::count(known, "--" + name) > 0;
  }

  // Returns the words for CLI11, which would take whatever follows for a missing or empty value.
  std::vector<std::string> pair_values(const std::vector<std::string>& words) const {
    std::vector<std::string> paired;
    for (auto word = words.begin(); word != words.end(); ++word) {
      const std::string flag = word->substr(0, word->size() - 1);
      if (word->ends_with('=') && needs_value(flag)) {
        paired.insert(paired.end(), {flag, ""});
        continue;
      }
      if (is_foreign(*word)) reject(*word);
      paired.push_back(*word);
      if (!needs_value(*word)) continue;
      if (++word == words.end() || word->starts_with("--"))
        fail<UsageError>("{} needs a value", paired.back());
      paired.push_back(*word);
    }
    return paired;
  }

  // Where the command starts. CLI11's own rule would still read some of its words.
  std::size_t count_flag_words(const std::vector<std::string>& words) const {
    std::size_t at = 0;
    while (at < words.size() && words[at].starts_with('-') && words[at] != "--") {
      at += needs_value(words[at]) ? 2 : 1;
    }
    return std::min(at, words.size());
  }
};

CommandLine::CommandLine(const std::string& program, const std::string& purpose)
    : state_(std::make_unique<State>()) {
  state_->app.name(program)->description(purpose)->allow_extras();
  state_->app.set_version_flag("--version", "Paceline " + std::string(build_name()));
  state_->app.get_formatter()->column_width(34);
}

CommandLine::~CommandLine() = default;

void CommandLine::section(const std::string& heading) { state_->section = heading; }

void CommandLine::text(const std::string& names, std::string& value, const std::string& help) {
  state_->add(names, "TEXT", help, [&value](const std::string& read) { value = read; });
}

void CommandLine::path(const std::string& names, std::string& value, const std::string& help) {
  state_->add(names, "PATH", help, [=, &value](const std::string& read) {
    if (read.empty()) fail<UsageError>("{} needs a path, and got an empty one", last_name(names));
    value = read;
  });
}

void CommandLine::choice(const std::string& names, std::string& value,
                         const std::vector<std::string>& choices, const std::string& help) {
  const std::string listed = fmt::format("{}", fmt::join(choices, ", "));
  state_->add(names, "NAME", help.empty() ? "" : fmt::format("{}: {}", help, listed),
              [=, &value](const std::string& read) {
                if (std::ranges::find(choices, read) == choices.end()) {
                  fail<UsageError>("{} takes one of {}; not '{}'", last_name(names), listed, read);
                }
                value = read;
              });
}

void CommandLine::add_on_off(const std::string& names, const std::string& help,
                             std::function<void(bool)> set) {
  const auto take = [=, set = std::move(set)](const std::string& read) {
    set(read.empty() || parse_number(last_name(names), read, true, {0, 1}) != 0);
  };
  state_->add(names, "[0|1]", help, take)->expected(0, 1);
}

void CommandLine::toggle(const std::string& names, bool& value, const std::string& help) {
  state_->list(state_->app.add_flag(names, value, help), help);
}

void CommandLine::add_number(const std::string& names, bool whole, Bounds bounds,
                             const std::string& help, std::function<void(double)> set) {
  state_->add(names, whole ? "N" : "X", help, [=, set = std::move(set)](const std::string& read) {
    set(parse_number(last_name(names), read, whole, bounds));
  });
}

void CommandLine::numbers(const std::string& names, std::vector<double>& values, bool whole,
                          Bounds bounds, const std::string& help) {
  state_->add(names, "LIST", help, [=, &values](const std::string& read) {
    values.clear();
    for (const std::string& word : split_list(read)) {
      values.push_back(parse_number(last_name(names), word, whole, bounds));
    }
  });
}

void CommandLine::member(MemberConfig& config) {
  state_->add("--scheduler", "HOST:PORT", "default: DMLC_PS_ROOT_URI and DMLC_PS_ROOT_PORT",
              [&config](const std::string& read) { config.set_scheduler(read); });
  number("--rank", config.rank, {0, kMaxWorkers - 1}, "default: RANK for a worker, or any");
  add_number(
      "--start-timeout", false, {0.1, 1e6}, "seconds to wait for the scheduler (300)",
      [&config](double read) { config.start_timeout = decltype(config.start_timeout)(read); });
  secret(config.secret);
}

void CommandLine::secret(std::string& value) {
  state_->add("--secret-file", "PATH", "holds the job's secret (PACELINE_SECRET_FILE)",
              [&value](const std::string& read) { value = read_secret_file(read); });
}

void CommandLine::encryption(bool& value) {
  const auto add = [&](const char* name, bool wanted, const char* other, const std::string& help) {
    const auto set = [this, &value, wanted, other] {
      if (given(other)) fail<UsageError>("give --encrypt or --no-encrypt, not both");
      value = wanted;
    };
    state_->list(state_->app.add_flag_callback(name, set, help), help);
  };
  add("--no-encrypt", false, "--encrypt", "send gradients and weights between hosts in clear");
  add("--encrypt", true, "--no-encrypt", "encrypt them, which is the default");
}

void CommandLine::each(const std::string& names, std::vector<std::string>& values,
                       const std::string& help) {
  state_->add(names, "TEXT", help, [&values](const std::string& read) { values.push_back(read); })
      ->trigger_on_parse();
}

void CommandLine::refuse(const std::string& name, const std::string& advice) {
  state_->refused[bare_name(name)] = advice;
}

void CommandLine::refuse_unless(const std::string& name, const std::string& harmless,
                                const std::string& advice) {
  state_->add(name, "TEXT", "", [=](const std::string& read) {
    if (read != harmless) fail<UsageError>("Paceline has no {} {}. {}", name, read, advice);
  });
}

void CommandLine::command(std::vector<std::string>& command) { state_->command = &command; }

bool CommandLine::parse(std::vector<std::string> arguments) {
  CLI::App& app = state_->app;
  if (state_->command != nullptr) {
    const std::size_t flags = state_->count_flag_words(arguments);
    auto first = arguments.begin() + static_cast<std::ptrdiff_t>(flags);
    if (first != arguments.end() && *first == "--") ++first;
    state_->command->assign(first, arguments.end());
    arguments.resize(flags);
  }
  arguments = state_->pair_values(arguments);
  std::ranges::reverse(arguments);
  try {
    app.parse(arguments);
  } catch (const CLI::Success& request) {
    app.exit(request);
    return false;
  } catch (const CLI::ParseError& error) {
    throw UsageError(error.what());
  }
  if (const auto unknown = app.remaining(); !unknown.empty()) state_->reject(unknown.front());
  return true;
}

bool CommandLine::given(const std::string& name) const { return state_->app.count(name) > 0; }

}  // namespace paceline
