#include "launcher/commands/bench_arguments.h"

#include <algorithm>
#include <utility>

#include "common/base/error.h"

namespace paceline {
namespace {

// Without a value that is joined to it, as in -n4 or --port=9000.
std::string_view flag_name(std::string_view word) {
  return word.substr(0, word.starts_with("--") ? word.find('=') : 2);
}

bool is_one_of(std::string_view word, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, flag_name(word)) != names.end();
}

}  // namespace

bool asks_for_help(const std::string& word) { return word == "-h" || word == "--help"; }

bool has_flag(const std::vector<std::string>& words,
              std::initializer_list<std::string_view> names) {
  return std::ranges::any_of(words, [&](const auto& word) { return is_one_of(word, names); });
}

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

LaunchConfig launch_for_bench(const std::string& program, std::vector<std::string> words,
                              int workers) {
  std::vector<std::string> line =
      take_flags(words,
                 {"-n", "--num-workers", "-s", "--num-servers", "-H", "--hostfile", "--launcher",
                  "--ssh-command", "--sync-dst-dir", "--interface", "--port", "--secret-file",
                  "--env", "--env-worker", "--env-server", "--out", "--timeout", "--start-timeout"},
                 {"--encrypt", "--overwrite"});
  line.insert(line.begin(), fmt::format("--num-workers={}", workers));
  line.push_back(program);
  line.insert(line.end(), words.begin(), words.end());
  LaunchConfig config = parse_launch_flags(line).value();
  config.bare = true;
  return config;
}

}  // namespace paceline
