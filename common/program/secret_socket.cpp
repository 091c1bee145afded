#include "common/program/secret_socket.h"

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <csignal>
#include <utility>

#include "common/base/error.h"
#include "common/base/unix_address.h"
#include "common/program/secret.h"

namespace paceline {

SecretSocket::SecretSocket(std::string secret)
    : name_("paceline-" + to_base64(random_bytes(12))),
      listener_(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0)) {
  UnixAddress address = abstract_address(name_);
  if (!listener_ || ::bind(listener_.get(), address.get(), address.size) != 0 ||
      ::listen(listener_.get(), SOMAXCONN) != 0) {
    fail_errno("cannot open a socket for the job's secret");
  }
  thread_ = std::thread([this, secret = std::move(secret)] { serve(secret); });
}

SecretSocket::~SecretSocket() {
  ::shutdown(listener_.get(), SHUT_RDWR);
  thread_.join();
}

void SecretSocket::serve(const std::string& secret) const {
  sigset_t all;
  sigfillset(&all);
  ::pthread_sigmask(SIG_BLOCK, &all, nullptr);
  for (;;) {
    const FileDescriptor caller(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
    if (!caller && errno != EINTR && errno != ECONNABORTED) break;
    const std::optional<uid_t> user = peer_user(caller.get());
    if (user == ::geteuid() || user == uid_t{0})
      ::send(caller.get(), secret.data(), secret.size(), MSG_NOSIGNAL);
    // A child that is being started holds a copy of the descriptor for a moment.
    ::shutdown(caller.get(), SHUT_RDWR);
  }
  ::shutdown(listener_.get(), SHUT_RDWR);
}

std::string fetch_secret(const std::string& socket_name) {
  const FileDescriptor agent(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  UnixAddress address = abstract_address(socket_name);
  std::string secret;
  if (agent && ::connect(agent.get(), address.get(), address.size) == 0) {
    std::array<char, 1024> part{};
    for (ssize_t size = 0;
         (size = TEMP_FAILURE_RETRY(::read(agent.get(), part.data(), part.size()))) > 0;) {
      secret.append(part.data(), size);
    }
  }
  return secret;
}

}  // namespace paceline
