#include "launcher/remote/ssh.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/net/endpoint.h"
#include "common/net/interfaces.h"
#include "common/program/member_config.h"
#include "common/program/program.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;
using Words = std::vector<std::string>;

Words operator+(Words first, const Words& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

Command command_of(const Words& words) { return {words.front(), {words.begin() + 1, words.end()}}; }

// Relative to the working directory, or empty if `path` is outside it.
fs::path within_working_directory(const fs::path& path) {
  const fs::path relative =
      fs::weakly_canonical(fs::absolute(path)).lexically_relative(fs::current_path());
  return relative.empty() || *relative.begin() == ".." ? fs::path() : relative;
}

// Such a host needs no sshd.
bool is_this_machine(const Host& host, const LaunchConfig& config) {
  if (!config.ssh_command.empty() || !host.user.empty() || host.port != 0) return false;
  if (host.name == "localhost" || host.name == host_name()) return true;
  const std::vector<Interface> ours = local_interfaces();
  return std::ranges::find(ours, host.name, &Interface::address) != ours.end();
}

// ssh keeps the first value that it gets for an option: the host's port, then the user's options,
// then ours. Nobody could answer a prompt, and a terminal would mangle our lines.
Words ssh_words(const Host& host, const LaunchConfig& config) {
  Words words = (config.ssh_command.empty() ? Words{"ssh"} : config.ssh_command) +
                Words{"-T", "-o", "BatchMode=yes"};
  if (host.port == 0) return words;
  const auto ssh =
      std::ranges::find_if(words, [](const fs::path& word) { return word.filename() == "ssh"; });
  words.insert(ssh == words.end() ? ssh : ssh + 1, {"-p", std::to_string(host.port)});
  return words;
}

std::string user_prefix(const Host& host) { return host.user.empty() ? "" : host.user + "@"; }

// Paceline is at the same path as here, or else on the host's PATH.
Words remote_agent(const Words& arguments, const LaunchConfig& config) {
  fs::path program = program_directory() / "paceline";
  if (const fs::path copied = within_working_directory(program);
      !config.sync_directory.empty() && !copied.empty()) {
    program = config.sync_directory / copied;
  }
  const Words words =
      Words{"sh", "-c", R"(test -x "$0" && exec "$0" "$@"; exec paceline "$@")", program} +
      arguments;
  const std::string libraries = environment_variable("LD_LIBRARY_PATH");
  return libraries.empty() ? words : Words{"env", "LD_LIBRARY_PATH=" + libraries} + words;
}

Command launch_agent(const Host& host, const LaunchConfig& config) {
  const Words arguments{"agent", fmt::format("--timeout={}", config.timeout)};
  const Words agent = remote_agent(arguments, config);
  // One mpirun or srun for each host, since only a first task is sure to get standard input.
  if (config.launcher == Launcher::kMpi) {
    Command command =
        command_of(Words{"mpirun", "-n", "1", "-host", host.name, "--bind-to", "none"} + agent);
    command.variables["SLURM_OVERLAP"] = "1";
    return command;
  }
  if (config.launcher == Launcher::kSlurm) {
    Words srun{"srun",
               "--nodes=1",
               "--ntasks=1",
               "--ntasks-per-node=1",
               "--nodelist=" + host.name,
               "--overlap",
               "--export=ALL",
               "--cpu-bind=none"};
    if (host.cores > 0) srun.push_back(fmt::format("--cpus-per-task={}", host.cores));
    return command_of(srun + agent);
  }
  if (config.launcher == Launcher::kLocal || is_this_machine(host, config)) {
    return {program_directory() / "paceline", arguments};
  }
  return command_of(ssh_words(host, config) +
                    Words{user_prefix(host) + host.name, join_for_shell(agent)});
}

// rsync splits at spaces, and reads a doubled quote as one.
std::string join_for_rsync(const Words& words) {
  std::string line;
  for (const std::string& word : words) {
    if (!line.empty()) line += ' ';
    if (!word.empty() && word.find_first_of(" '\"") == std::string::npos) {
      line += word;
      continue;
    }
    line += '\'';
    for (const char letter : word) line.append(letter == '\'' ? 2 : 1, letter);
    line += '\'';
  }
  return line;
}

// A pattern of rsync's reads a backslash as an escape only if it has a wildcard.
std::string exclusion_of(const fs::path& relative) {
  const std::string path = relative.string();
  const bool wild = path.find_first_of("*?[") != std::string::npos;
  std::string pattern = "--exclude=/";
  for (const char letter : path) {
    if (wild && std::string_view("*?[\\").find(letter) != std::string_view::npos) pattern += '\\';
    pattern += letter;
  }
  return pattern;
}

}  // namespace

Command agent_command_for(const Host& host, const LaunchConfig& config) {
  Command command = launch_agent(host, config);
  command.takes_input = true;
  // When every process gets SIGTERM, the way to the host must outlast the last checkpoint.
  command.shielded = true;
  command.orphan_signal = SIGHUP;
  return command;
}

Command copy_command_for(const Host& host, const LaunchConfig& config) {
  const std::string& target = config.sync_directory;
  Words words{"rsync", "-az", "--protect-args",
              fmt::format("--timeout={:.0f}", std::max(config.timeout, config.time_to_start())),
              "--exclude=/runs/"};
  for (const std::string& own : {config.out, config.secret_file, target}) {
    const fs::path inside = own.empty() ? fs::path() : within_working_directory(own);
    if (!inside.empty() && inside != ".") words.push_back(exclusion_of(inside));
  }
  if (is_this_machine(host, config)) {
    return command_of(Words{"sh", "-c", R"(mkdir -p "$0" && exec "$@")", target} + words +
                      Words{"./", target + "/"});
  }
  const bool six = host.name.find(':') != std::string::npos;
  return command_of(words + Words{"-e", join_for_rsync(ssh_words(host, config)),
                                  fmt::format("--rsync-path={} && rsync",
                                              join_for_shell(Words{"mkdir", "-p", target})),
                                  "./",
                                  fmt::format("{}{}{}{}:{}/", user_prefix(host), six ? "[" : "",
                                              host.name, six ? "]" : "", target)});
}

std::string join_for_shell(std::span<const std::string> words) {
  std::string line;
  for (const std::string& word : words) {
    if (word.find('\n') != std::string::npos)
      fail<UsageError>("a newline cannot pass through ssh, as in '{}'", word);
    if (!line.empty()) line += ' ';
    const auto plain = [](unsigned char letter) {
      return std::isalnum(letter) != 0 ||
             std::string_view("_-+=.,:/@").find(static_cast<char>(letter)) !=
                 std::string_view::npos;
    };
    if (!word.empty() && std::ranges::all_of(word, plain)) {
      line += word;
      continue;
    }
    line += '\'';
    for (const char letter : word) {
      // Even in single quotes, csh reads the second of these and fish the third.
      const bool special = letter == '\'' || letter == '!' || letter == '\\';
      line += special ? fmt::format("'\\{}'", letter) : std::string(1, letter);
    }
    line += '\'';
  }
  return line;
}

}  // namespace paceline
