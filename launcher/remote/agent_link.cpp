#include "launcher/remote/agent_link.h"

#include <algorithm>

#include "common/base/error.h"
#include "common/program/secret.h"

namespace paceline {

void Site::open() {
  retry_at_.reset();
  if (!first_tried_) first_tried_ = loop_->now();
  copying_ = plan_.copy.has_value();
  run(plan_.copy.value_or(plan_.agent));
}

void Site::run(const Command& command) {
  Command found = command;
  found.program = find_program(command.program);
  program_ = copying_ ? "rsync" : command.program.filename().string();
  if (program_ == "paceline") program_ = "the agent";
  last_words_.clear();
  child_ = std::make_unique<WatchedChild>(
      *loop_, found, [this](bool errors, std::string_view bytes) { hear(errors, bytes); });
  if (command.takes_input) orders_ = std::make_unique<PipeWriter>(*loop_, child_->take_input());
  started_ = loop_->now();
}

void Site::hear(bool errors, std::string_view bytes) {
  constexpr std::size_t kLinesKept = 12;
  constexpr std::size_t kLongestKept = 300;
  if (!errors) heard_ = loop_->now();
  for (const AgentLineReader::Line& line : (errors ? errors_ : output_).add(bytes)) {
    if (wire::FromAgent news; line.message && news.ParseFromString(line.bytes)) {
      if (news.has_hello() && !hello_) hello_ = news.hello();
      if (!news.has_hello() && !news.has_heartbeat()) events_.heard(news);
      continue;
    }
    events_.printed(line.bytes);
    const std::size_t last = line.bytes.find_last_not_of(" \t\r-*@");
    if (last == std::string::npos) continue;
    last_words_.push_back(line.bytes.substr(0, std::min(last + 1, kLongestKept)));
    if (last_words_.size() > kLinesKept) last_words_.pop_front();
  }
}

std::string Site::with_last_words(const std::string& cause) const {
  std::string text = cause;
  if (!last_words_.empty()) text += "\n  Its last output:";
  for (const std::string& line : last_words_)
    text += (last_words_.size() == 1 ? " " : "\n    ") + line;
  return text;
}

std::string Site::reap() {
  constexpr int kNotFound = 127;
  constexpr Seconds kBetweenTries{1};
  const std::optional<Exit> exit = connected() ? child_->reap() : std::nullopt;
  if (!exit) return "";
  for (const bool errors : {false, true}) hear(errors, "\n");
  orders_ = nullptr;
  if (abandoned_) return "";
  if (copying_ && exit->status == 0) {
    copying_ = false;
    run(plan_.agent);
    return "";
  }
  const Seconds next_try = loop_->now() + kBetweenTries;
  const Seconds timeout = std::min(plan_.timeout, plan_.start_timeout);
  if (plan_.persistent && !hello_ && next_try - *first_tried_ < timeout) {
    retry_at_ = next_try;
    return "";
  }
  std::string cause = with_last_words(fmt::format("{} {}.", program_, exit->describe()));
  if (exit->status == kNotFound && !hello_ && !copying_) {
    cause +=
        "\n  Put Paceline and its libraries at the same path as here or on that host's PATH, or "
        "use --sync-dst-dir.";
  }
  return cause;
}

std::string Site::heartbeat_line() {
  wire::ToAgent pulse;
  pulse.set_heartbeat(true);
  return to_agent_line(pulse.SerializeAsString());
}

std::string Site::tick() {
  if (retry_at_ && loop_->now() >= *retry_at_) open();
  if (!connected() || copying_ || abandoned_) return "";
  const Seconds now = loop_->now();
  if (now - spoke_ >= heartbeat_period(plan_.timeout)) {
    spoke_ = now;
    orders_->write(heartbeat_line());
  }
  if (hello_ ? now - heard_ <= plan_.timeout : now - started_ <= plan_.start_timeout) return "";
  hang_up();
  if (hello_) {
    return fmt::format("it has been silent for {:g} s: it is frozen, or cannot be reached.",
                       plan_.timeout.count());
  }
  return with_last_words(fmt::format("nothing came back through {} within {:g} s.", program_,
                                     plan_.start_timeout.count()));
}

void Site::send(const wire::ToAgent& order) {
  spoke_ = loop_->now();
  if (orders_) orders_->write(to_agent_line(order.SerializeAsString()));
}

void Site::assign(const wire::Assignment& assignment) {
  if (!(hello_.has_value())) fail<std::logic_error>("an agent got orders before its hello");
  wire::ToAgent order;
  order.set_assignment(seal(assignment.SerializeAsString(), hello_->public_key()));
  if (order.ByteSizeLong() > kLongestAgentLine / 2)
    fail("one host's commands take more than 32 MiB");
  assigned_ = true;
  send(order);
}

void Site::suspend(bool suspended) {
  wire::ToAgent order;
  order.set_suspend(suspended);
  send(order);
}

void Site::kill(std::size_t member) {
  wire::ToAgent order;
  order.set_kill(static_cast<std::uint32_t>(member));
  send(order);
}

void Site::stop() {
  retry_at_.reset();
  wire::ToAgent order;
  order.set_stop(true);
  send(order);
  if (assigned_ || !running()) return;
  abandoned_ = true;
  child_->signal(SIGHUP);
  child_->signal(SIGCONT);
}

void Site::hang_up() {
  retry_at_.reset();
  abandoned_ = true;
  if (running()) child_->signal(SIGKILL);
}

}  // namespace paceline
