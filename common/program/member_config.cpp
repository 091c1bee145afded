#include "common/program/member_config.h"

#include <algorithm>
#include <charconv>
#include <cstdlib>
#include <string_view>

#include "common/base/error.h"
#include "common/program/command_line.h"
#include "common/program/secret.h"
#include "common/program/secret_socket.h"

namespace paceline {
namespace {

constexpr int kHighestPort = 65535;

int whole_number(std::string_view what, std::string_view text, int lowest, int highest) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < lowest ||
      value > highest) {
    fail<UsageError>("{} must be a whole number from {} to {}, not '{}'", what, lowest, highest,
                     text);
  }
  return value;
}

// The launcher's comes first: a login script or a .env file may set one that is not this job's.
std::string secret_from_environment() {
  const std::string socket = environment_variable(kSecretSocketVariable);
  std::string secret = socket.empty() ? "" : fetch_secret(socket);
  if (secret.empty()) secret = read_secret_variable();
  const std::string file = environment_variable(kSecretFileVariable);
  if (secret.empty() && !file.empty()) secret = read_secret_file(file);
  if (!secret.empty() || socket.empty()) return secret;
  fail(
      "cannot get the job's secret from the launcher: the job is over, or this process has another "
      "user or network than the launcher gave it.\n"
      "  For such a worker, launch with --secret-file, and have its wrapper set {}.",
      kSecretFileVariable);
}

// Before main, since CUDA reads its variable once, at a program's first call.
[[gnu::constructor]] void hide_others_gpus() {
  const std::string own = environment_variable(kOwnGpusVariable);
  const std::vector<std::string> visible = split_list(environment_variable("CUDA_VISIBLE_DEVICES"));
  std::string numbers;
  bool all_visible = true;
  for (int count = 0; const std::string& gpu : split_list(own)) {
    all_visible = all_visible && std::ranges::count(visible, gpu) > 0;
    numbers += fmt::format("{}{}", numbers.empty() ? "" : ",", count++);
  }
  if (numbers.empty()) return;
  // Otherwise a wrapper has made its own choice.
  if (all_visible) ::setenv("CUDA_VISIBLE_DEVICES", own.c_str(), 1);
  ::setenv("PACELINE_GPUS", numbers.c_str(), 1);
}

}  // namespace

std::string environment_variable(const char* name) {
  const char* value = std::getenv(name);
  return value == nullptr ? "" : value;
}

int number_variable(const char* name, int lowest, int highest, int otherwise) {
  const std::string text = environment_variable(name);
  return text.empty() ? otherwise : whole_number(name, text, lowest, highest);
}

MemberConfig MemberConfig::from_environment() {
  return {.scheduler_host = environment_variable("DMLC_PS_ROOT_URI"),
          .scheduler_port = static_cast<std::uint16_t>(
              number_variable("DMLC_PS_ROOT_PORT", 1, kHighestPort, kDefaultSchedulerPort)),
          .rank = number_variable("PACELINE_RANK", 0, kMaxWorkers - 1, -1),
          .workers = number_variable("DMLC_NUM_WORKER", 1, kMaxWorkers, 0),
          .servers = number_variable("DMLC_NUM_SERVER", 1, kMaxServers, 0),
          .secret = secret_from_environment()};
}

void MemberConfig::set_scheduler(const std::string& address) {
  std::string_view host = address;
  const std::size_t colon = host.rfind(':');
  if (colon != std::string_view::npos && (host.find(':') == colon || host[colon - 1] == ']')) {
    scheduler_port = static_cast<std::uint16_t>(
        whole_number("the scheduler's port", host.substr(colon + 1), 1, kHighestPort));
    host = host.substr(0, colon);
  }
  if (host.starts_with('[') && host.ends_with(']')) host = host.substr(1, host.size() - 2);
  if (host.empty()) fail<UsageError>("the scheduler's address '{}' names no host", address);
  scheduler_host = host;
}

}  // namespace paceline
