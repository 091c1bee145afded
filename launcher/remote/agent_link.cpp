#include "launcher/remote/agent_link.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/program/secret.h"

namespace paceline {

void AgentLink::open() {
  retry_at_.reset();
  if (!first_tried_) first_tried_ = loop_->now();
  copying_ = config_.copy.has_value();
  run(config_.copy.value_or(config_.agent));
}

void AgentLink::run(const Command& command) {
  Command found = command;
  found.program = find_program(command.program);
  program_ = copying_ ? "rsync" : command.program.filename().string();
  if (program_ == "paceline") program_ = "the agent";
  last_output_.clear();
  child_ = std::make_unique<WatchedChild>(
      *loop_, found, [this](bool errors, std::string_view bytes) { on_output(errors, bytes); });
  if (command.takes_input) orders_ = std::make_unique<PipeWriter>(*loop_, child_->take_input());
  started_ = loop_->now();
}

void AgentLink::on_output(bool errors, std::string_view bytes) {
  constexpr std::size_t kLinesKept = 12;
  constexpr std::size_t kLongestKept = 300;
  if (!errors) heard_ = loop_->now();
  for (const AgentLineReader::Line& line : (errors ? errors_ : output_).add(bytes)) {
    if (wire::FromAgent news; line.message && news.ParseFromString(line.bytes)) {
      if (news.has_hello() && !hello_) hello_ = news.hello();
      if (!news.has_hello() && !news.has_heartbeat()) events_.on_message(news);
      continue;
    }
    events_.on_text(line.bytes);
    const std::size_t last = line.bytes.find_last_not_of(" \t\r-*@");
    if (last == std::string::npos) continue;
    last_output_.push_back(line.bytes.substr(0, std::min(last + 1, kLongestKept)));
    if (last_output_.size() > kLinesKept) last_output_.pop_front();
  }
}

std::string AgentLink::with_last_output(const std::string& cause) const {
  std::string text = cause;
  if (!last_output_.empty()) text += "\n  Its last output:";
  for (const std::string& line : last_output_)
    text += (last_output_.size() == 1 ? " " : "\n    ") + line;
  return text;
}

void AgentLink::lose(const std::string& cause) {
  if (!std::exchange(lost_, true)) events_.on_loss(cause);
}

void AgentLink::reap() {
  constexpr int kNotFound = 127;
  constexpr Seconds kBetweenTries{1};
  const std::optional<Exit> exit = connected() ? child_->reap() : std::nullopt;
  if (!exit) return;
  for (const bool errors : {false, true}) on_output(errors, "\n");
  orders_ = nullptr;
  if (abandoned_) return;
  if (copying_ && exit->status == 0) {
    copying_ = false;
    return run(config_.agent);
  }
  const Seconds next_try = loop_->now() + kBetweenTries;
  const Seconds timeout = std::min(config_.timeout, config_.start_timeout);
  if (config_.retries && !hello_ && next_try - *first_tried_ < timeout) {
    retry_at_ = next_try;
    return;
  }
  std::string cause = with_last_output(fmt::format("{} {}.", program_, exit->describe()));
  if (exit->status == kNotFound && !hello_ && !copying_) {
    cause +=
        "\n  Put Paceline and its libraries at the same path as here or on that host's PATH, or "
        "use --sync-dst-dir.";
  }
  lose(cause);
}

std::string AgentLink::heartbeat_line() {
  wire::ToAgent order;
  order.set_heartbeat(true);
  return to_agent_line(order.SerializeAsString());
}

void AgentLink::tick() {
  if (retry_at_ && loop_->now() >= *retry_at_) open();
  if (!connected() || copying_ || abandoned_) return;
  const Seconds now = loop_->now();
  if (now - spoke_ >= heartbeat_period(config_.timeout)) {
    spoke_ = now;
    orders_->write(heartbeat_line());
  }
  if (hello_ ? now - heard_ <= config_.timeout : now - started_ <= config_.start_timeout) return;
  hang_up();
  if (hello_) {
    return lose(fmt::format("it has been silent for {:g} s: it is frozen, or cannot be reached.",
                            config_.timeout.count()));
  }
  lose(with_last_output(fmt::format("nothing came back through {} within {:g} s.", program_,
                                    config_.start_timeout.count())));
}

void AgentLink::send(const wire::ToAgent& order) {
  spoke_ = loop_->now();
  if (orders_) orders_->write(to_agent_line(order.SerializeAsString()));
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
  retry_at_.reset();
  wire::ToAgent order;
  order.set_stop(true);
  send(order);
  if (assigned_ || !running()) return;
  abandoned_ = true;
  child_->signal(SIGHUP);
  child_->signal(SIGCONT);
}

void AgentLink::hang_up() {
  retry_at_.reset();
  abandoned_ = true;
  if (running()) child_->signal(SIGKILL);
}

}  // namespace paceline
