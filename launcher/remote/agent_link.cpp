#include "launcher/remote/agent_link.h"

#include <algorithm>

#include "common/base/error.h"
#include "launcher/agent/agent.h"
#include "launcher/agent/launcher_link.h"

namespace paceline {

void AgentLink::open() {
  if (!config_.awaits_host || !config_.redials) return begin();
  stage_ = Stage::kKnocking;
  dial("none");
}

void AgentLink::begin() {
  first_tried_ = loop_->now();
  run(config_.copy ? Stage::kCopying : Stage::kStarting);
}

void AgentLink::run(Stage stage) {
  first_ = std::make_unique<AgentConnection>(
      *loop_, stage == Stage::kCopying ? *config_.copy : config_.agent, events_.on_text);
  stage_ = stage;
  adopt(*first_);
  if (stage == Stage::kCopying) return;
  session_ = {};
  if (!config_.redials) return write(session_.heartbeat());
  wire::ToAgent order;
  order.set_launcher_key(std::string(bytes_of(keys_.public_key)));
  send(order);
}

void AgentLink::adopt(AgentConnection& connection) {
  current_ = &connection;
  connection.on_messages = [this, &connection](const std::vector<wire::FromAgent>& messages) {
    if (current_ == &connection) on_messages(messages);
  };
}

std::string AgentLink::program() const {
  if (copying()) return "rsync";
  const std::string name = config_.agent.program.filename();
  return name == "paceline" ? "the agent" : name;
}

void AgentLink::on_messages(const std::vector<wire::FromAgent>& messages) {
  bool took = false;
  for (const wire::FromAgent& news : messages) {
    if (news.has_hello() && stage_ == Stage::kStarting) {
      hello_ = news.hello();
      stage_ = Stage::kTalking;
    }
    if (!session_.take(news)) continue;
    took = true;
    ended_ = ended_ || news.has_ended();
    ending_ = ending_ || ended_ || news.has_interrupted() || news.has_failure();
    if (!news.has_ended()) events_.on_message(with_open_output(news));
  }
  if (took) write(session_.heartbeat());
  if (stage_ != Stage::kTalking) return;
  heard_ = loop_->now();
  out_of_reach_ = false;
  dialer_.reset();
}

wire::FromAgent AgentLink::with_open_output(wire::FromAgent news) const {
  if (!news.has_output() || !config_.redials) return news;
  const std::optional<std::string> text = unseal(news.output().text(), keys_);
  news.mutable_output()->set_text(text.value_or("(some output was changed on its way)\n"));
  return news;
}

void AgentLink::reap() {
  if (dialer_) dialer_->reap();
  for (AgentConnection* connection : {latest_.get(), first_.get()}) {
    const std::optional<Exit> exit = connection != nullptr ? connection->reap() : std::nullopt;
    if (!exit || connection != current_ || stage_ == Stage::kOver) continue;
    return stage_ == Stage::kTalking ? on_exit(*exit) : on_early_exit(*exit);
  }
}

void AgentLink::on_early_exit(const Exit& exit) {
  constexpr int kNotFound = 127;
  constexpr Seconds kBetweenTries{1};
  if (copying() && exit.status == 0) return run(Stage::kStarting);
  retry_at_ = loop_->now() + kBetweenTries;
  if (config_.retries &&
      retry_at_ - first_tried_ < std::min(config_.timeout, config_.start_timeout)) {
    stage_ = Stage::kPausing;
    return;
  }
  std::string cause = current_->with_last_output(fmt::format("{} {}.", program(), exit.describe()));
  if (exit.status == kNotFound && !copying()) {
    cause +=
        "\n  Put Paceline and its libraries at the same path as here or on that host's PATH, or "
        "use --sync-dst-dir.";
  }
  lose(cause);
}

void AgentLink::on_exit(const Exit& exit) {
  how_it_closed_ = current_->with_last_output(fmt::format("{} {}.", program(), exit.describe()));
  out_of_reach_ = !ended_;
  if (ended_ || !config_.redials) return lose(how_it_closed_);
  if (!dialer_) dial(agent_socket_name(hello_->public_key()));
}

void AgentLink::dial(const std::string& socket) {
  Command command = config_.agent;
  command.arguments.push_back("--attach=" + socket);
  out_of_reach_ = true;
  dialer_.emplace(*loop_,
                  HostDialer::Config{command, std::max(config_.timeout, config_.start_timeout),
                                     stage_ == Stage::kKnocking},
                  events_.on_text);
}

void AgentLink::on_answer(HostDialer::Answer answer) {
  if (answer.message.has_no_agent()) {
    out_of_reach_ = false;
    dialer_.reset();
    if (stage_ == Stage::kKnocking) return begin();
    return lose(how_it_closed_.empty() ? "its agent has gone, as it would in a reboot."
                                       : how_it_closed_);
  }
  const std::optional<std::string> solution = unseal(answer.message.challenge(), keys_);
  if (!solution) return;
  latest_ = std::move(answer.connection);
  adopt(*latest_);
  // The agent has answered, if not yet on this connection.
  heard_ = loop_->now();
  how_it_closed_.clear();
  dialer_.reset();
  wire::ToAgent order;
  order.mutable_proof()->set_answer(*solution);
  order.mutable_proof()->set_connection(++connections_);
  write(to_agent_line(order.SerializeAsString()) + session_.untaken() + session_.heartbeat());
  events_.on_text("The connection has been made again.");
}

void AgentLink::lose(const std::string& cause) {
  hang_up();
  if (!std::exchange(lost_, true)) events_.on_loss(cause);
}

std::string AgentLink::heartbeat_line() { return AgentSession<wire::ToAgent>().heartbeat(); }

void AgentLink::tick() {
  if (std::optional<HostDialer::Answer> answer = dialer_ ? dialer_->tick() : std::nullopt)
    on_answer(std::move(*answer));
  if (stage_ == Stage::kTalking) return watch_agent();
  if (stage_ == Stage::kPausing && loop_->now() >= retry_at_)
    run(config_.copy ? Stage::kCopying : Stage::kStarting);
  if (stage_ != Stage::kStarting || awaiting() || current_->age() <= config_.start_timeout) return;
  lose(current_->with_last_output(fmt::format("nothing came back through {} within {:g} s.",
                                              program(), config_.start_timeout.count())));
}

void AgentLink::watch_agent() {
  const Seconds beat = heartbeat_period(config_.timeout);
  if (loop_->now() - spoke_ >= beat) write(session_.heartbeat());
  if (obey_by_ && loop_->now() > *obey_by_) return hang_up();
  if (config_.redials && !dialer_ && !ended_ && silence() > 3 * beat)
    dial(agent_socket_name(hello_->public_key()));
  if (silence() <= agent_silence_limit(config_.timeout)) return;
  out_of_reach_ = true;
  const std::string cause =
      fmt::format("it has been silent for {:g} s: it is frozen, or cannot be reached.",
                  config_.timeout.count());
  lose(dialer_ ? dialer_->with_last_output(cause) : cause);
}

void AgentLink::send(const wire::ToAgent& order) {
  if (stage_ == Stage::kStarting || stage_ == Stage::kTalking) write(session_.post(order));
}

void AgentLink::write(const std::string& lines) {
  spoke_ = loop_->now();
  current_->write(lines);
}

bool AgentLink::running() const {
  if (stage_ != Stage::kOver) return opened();
  return (first_ && first_->running()) || (latest_ && latest_->running());
}

void AgentLink::assign(const wire::Assignment& assignment) {
  invariant(hello_.has_value(), "an agent got orders before its hello");
  wire::ToAgent order;
  order.set_assignment(seal(assignment.SerializeAsString(), hello_->public_key()));
  if (order.ByteSizeLong() > kLongestAgentLine / 2)
    fail("one host's commands take more than 32 MiB");
  assigned_ = true;
  send(order);
}

void AgentLink::suspend(bool suspended) {
  wire::ToAgent order;
  order.set_suspend(suspended);
  send(order);
}

void AgentLink::kill(std::size_t member) {
  wire::ToAgent order;
  order.set_kill(static_cast<std::uint32_t>(member));
  send(order);
}

void AgentLink::signal_workers(int signal) {
  wire::ToAgent order;
  order.set_signal_workers(signal);
  send(order);
}

void AgentLink::stop_after_saving() {
  if (!assigned_) return stop();
  wire::ToAgent order;
  order.set_stop_after_saving(true);
  send(order);
}

void AgentLink::stop() {
  constexpr Seconds kTimeToObey{1};
  wire::ToAgent order;
  order.set_stop(true);
  send(order);
  ending_ = true;
  if (assigned_ || stage_ == Stage::kOver) return;
  if (stage_ == Stage::kTalking) {
    if (!obey_by_) obey_by_ = loop_->now() + kTimeToObey;
    return;
  }
  stage_ = Stage::kOver;
  dialer_.reset();
  if (!first_) return;
  first_->signal(SIGHUP);
  first_->signal(SIGCONT);
}

void AgentLink::hang_up() {
  stage_ = Stage::kOver;
  dialer_.reset();
  for (const AgentConnection* connection : {first_.get(), latest_.get()}) {
    if (connection != nullptr) connection->signal(SIGKILL);
  }
}

void AgentLink::give_up() {
  const std::string cause = "it had stopped answering, and has not come back.";
  lose(dialer_ ? dialer_->with_last_output(cause) : cause);
}

}  // namespace paceline
