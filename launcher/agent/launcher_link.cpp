#include "launcher/agent/launcher_link.h"

#include <fcntl.h>
#include <fmt/ranges.h>
#include <sys/socket.h>

#include <algorithm>
#include <csignal>

#include "common/base/error.h"
#include "common/base/unix_address.h"
#include "common/program/output_queue.h"

namespace paceline {
namespace {

constexpr std::size_t kMostCandidates = 8;

FileDescriptor copy_of(int descriptor) {
  FileDescriptor copy(::fcntl(descriptor, F_DUPFD_CLOEXEC, 0));
  if (!copy) fail_errno("the agent has no way to the launcher");
  return copy;
}

}  // namespace

std::string agent_socket_name(const std::string& public_key) {
  const Digest digest = keyed_digest(public_key, "agent socket");
  return fmt::format("paceline-agent-{:02x}", fmt::join(digest.begin(), digest.begin() + 16, ""));
}

LauncherLink::Connection::Connection(LauncherLink& link, int from, int to)
    : output(*link.loop_, copy_of(to)),
      input(*link.loop_, copy_of(from),
            [this, &link](std::string_view bytes) { link.on_input(*this, bytes); }) {}

LauncherLink::LauncherLink(EventLoop& loop, const wire::Hello& hello, Seconds timeout,
                           Handler on_order)
    : loop_(&loop),
      socket_name_(agent_socket_name(hello.public_key())),
      timeout_(timeout),
      on_order_(std::move(on_order)),
      current_(std::make_unique<Connection>(*this, STDIN_FILENO, STDOUT_FILENO)) {
  wire::FromAgent greeting;
  *greeting.mutable_hello() = hello;
  write(to_agent_line(greeting.SerializeAsString()));
}

void LauncherLink::send(wire::FromAgent news) {
  // srun and mpirun carry it in clear.
  if (news.has_output() && !launcher_key_.empty())
    news.mutable_output()->set_text(seal(news.output().text(), launcher_key_));
  write(session_.post(std::move(news)));
}

void LauncherLink::write(const std::string& lines) {
  spoke_ = loop_->now();
  current_->output.write(lines);
}

void LauncherLink::tick(bool heartbeats) {
  if (heartbeats && loop_->now() - spoke_ >= heartbeat_period(timeout_))
    write(session_.heartbeat());
  if (listener_) accept();
}

void LauncherLink::on_input(Connection& from, std::string_view bytes) {
  for (const AgentLineReader::Line& line : from.lines.add(bytes)) {
    wire::ToAgent order;
    if (!line.message || !order.ParseFromString(line.bytes)) continue;
    if (&from != current_.get() && order.has_proof()) check(from, order.proof());
    if (&from != current_.get()) continue;
    farewell_ = farewell_ || order.farewell();
    if (!session_.take(order)) continue;
    order.has_launcher_key() ? listen(order.launcher_key()) : on_order_(order);
  }
  if (&from != current_.get()) return;
  heard_ = loop_->now();
  ever_heard_ = true;
}

// Without the socket, the first connection is the only one.
void LauncherLink::listen(const std::string& launcher_key) {
  launcher_key_ = launcher_key;
  listener_ = FileDescriptor(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0));
  UnixAddress address = abstract_address(socket_name_);
  if (::bind(listener_.get(), address.get(), address.size) != 0 ||
      ::listen(listener_.get(), SOMAXCONN) != 0)
    close_socket();
}

void LauncherLink::accept() {
  const FileDescriptor caller(::accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC));
  if (!caller || peer_user(caller.get()) != ::geteuid()) return;
  if (candidates_.size() == kMostCandidates) candidates_.pop_front();
  Connection& candidate =
      *candidates_.emplace_back(std::make_unique<Connection>(*this, caller.get(), caller.get()));
  candidate.challenge = random_bytes(Digest().size());
  wire::FromAgent question;
  question.set_challenge(seal(candidate.challenge, launcher_key_));
  candidate.output.write(to_agent_line(question.SerializeAsString()));
}

void LauncherLink::check(Connection& candidate, const wire::ToAgent::Proof& proof) {
  // Each challenge has one try.
  const std::string challenge = std::exchange(candidate.challenge, {});
  if (challenge.empty() || proof.answer() != challenge || proof.connection() <= connection_number_)
    return;
  connection_number_ = proof.connection();
  const auto place = std::ranges::find(candidates_, &candidate, &std::unique_ptr<Connection>::get);
  current_ = std::move(*place);
  candidates_.erase(place);
  write(session_.untaken() + session_.heartbeat());
}

void attach_to_agent(const std::string& socket_name, Seconds patience) {
  const FileDescriptor agent(::socket(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0));
  if (!agent) fail_errno("cannot open a socket to the agent");
  UnixAddress address = abstract_address(socket_name);
  if (::connect(agent.get(), address.get(), address.size) != 0 ||
      peer_user(agent.get()) != ::geteuid()) {
    wire::FromAgent answer;
    answer.set_no_agent(true);
    return write_fully(STDOUT_FILENO, to_agent_line(answer.SerializeAsString()));
  }
  // When every process gets a signal, the way to the launcher must outlast the last checkpoint.
  EventLoop loop({SIGINT, SIGTERM, SIGHUP, SIGUSR1});
  Seconds heard{0};
  PipeWriter to_agent(loop, copy_of(agent.get()));
  PipeWriter to_launcher(loop, copy_of(STDOUT_FILENO));
  const PipeReader from_agent(loop, copy_of(agent.get()),
                              [&](std::string_view bytes) { to_launcher.write(bytes); });
  const PipeReader from_launcher(loop, copy_of(STDIN_FILENO), [&](std::string_view bytes) {
    heard = loop.now();
    to_agent.write(bytes);
  });
  loop.run([](int /*signal*/) {},
           [&] {
             const bool done = (from_agent.ended() && to_launcher.unwritten() == 0) ||
                               (from_launcher.ended() && to_agent.unwritten() == 0);
             return !done && loop.now() - heard <= patience;
           });
}

}  // namespace paceline
