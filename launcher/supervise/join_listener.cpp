#include "launcher/supervise/join_listener.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>

#include <array>

#include "common/base/error.h"
#include "common/base/version.h"
#include "common/net/unix_address.h"
#include "common/program/console.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;
constexpr int kMostWaiting = 64;

// Calls bind or connect. The directory's identity is the same under all of its names.
bool reach(const FileDescriptor& socket, const fs::path& directory,
           int (*call)(int, const sockaddr*, socklen_t)) {
  struct stat identity {};
  if (!socket || ::stat(directory.c_str(), &identity) != 0) return false;
  UnixAddress address =
      abstract_address(fmt::format("paceline-run-{}-{}", identity.st_dev, identity.st_ino));
  return call(socket.get(), address.get(), address.size) == 0;
}

bool is_same_user(const FileDescriptor& connection) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  return ::getsockopt(connection.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 &&
         peer.uid == ::geteuid();
}

wire::Invitation invite(const JobPlan& plan, const Endpoint& scheduler) {
  const LaunchConfig& config = plan.config();
  wire::Invitation invitation;
  invitation.set_build(build_name());
  if (config.min_workers == 0) {
    invitation.set_refusal("it was started without --min-workers, so its workers are fixed");
    return invitation;
  }
  invitation.set_scheduler_host(scheduler.host);
  invitation.set_scheduler_port(scheduler.port);
  invitation.set_secret(config.secret);
  invitation.set_secret_file(config.secret_file);
  for (const std::string& word : config.command) invitation.add_command(word);
  for (const std::string& word : config.ssh_command) invitation.add_ssh_command(word);
  for (const auto& [name, value] : config.worker_variables) {
    wire::Assignment::Variable& variable = *invitation.add_variables();
    variable.set_name(name);
    variable.set_value(value);
  }
  std::error_code gone;
  invitation.set_directory(fs::current_path(gone).string());
  invitation.set_sync_directory(config.sync_directory);
  invitation.set_timeout_seconds(config.timeout);
  invitation.set_start_timeout_seconds(config.time_to_start());
  invitation.set_restarts(plan.restarts());
  invitation.set_may_restart(plan.restarts() < config.max_restarts);
  return invitation;
}

}  // namespace

Reception::Reception(const fs::path& run_directory)
    : listener_(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
  if (!reach(listener_, run_directory, ::bind) || ::listen(listener_.get(), kMostWaiting) != 0)
    listener_ = {};
}

void Reception::serve(const JobPlan& plan, const Endpoint& scheduler) {
  for (int served = 0; listener_ && served < kMostWaiting; ++served) {
    const FileDescriptor guest(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!guest) return;
    if (!is_same_user(guest)) continue;
    // Only a command of hundreds of kilobytes has to wait for the guest to read.
    constexpr timeval kTimeout{.tv_usec = 200'000};
    ::setsockopt(guest.get(), SOL_SOCKET, SO_SNDTIMEO, &kTimeout, sizeof(kTimeout));
    const std::string bytes = invite(plan, scheduler).SerializeAsString();
    ::send(guest.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }
}

std::optional<wire::Invitation> ask_for_invitation(const fs::path& run_directory) {
  constexpr int kQuietMilliseconds = 3000;
  const std::string job = "the job in " + run_directory.string();
  const FileDescriptor launcher(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!reach(launcher, run_directory, ::connect)) return std::nullopt;
  if (!is_same_user(launcher)) fail("{} belongs to another user", job);
  if (pollfd answer{launcher.get(), POLLIN, 0}; ::poll(&answer, 1, kQuietMilliseconds) == 0)
    warn(fmt::format("{} is starting, stopping or suspended; still waiting", job));
  std::string bytes;
  std::array<char, 4096> part{};
  for (ssize_t size = 0; (size = ::read(launcher.get(), part.data(), part.size())) > 0;)
    bytes.append(part.data(), size);
  if (bytes.empty()) return std::nullopt;
  wire::Invitation invitation;
  if (!invitation.ParseFromString(bytes)) fail("the answer of {} was cut short. Try again.", job);
  if (invitation.build() != build_name()) {
    fail("{} has build {:.40} of Paceline, and this is {}", job, invitation.build(), build_name());
  }
  if (!invitation.refusal().empty()) fail("cannot join {}: {}", job, invitation.refusal());
  return invitation;
}

}  // namespace paceline
