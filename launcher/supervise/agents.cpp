#include "launcher/supervise/agents.h"

#include <fmt/core.h>

#include <algorithm>
#include <csignal>
#include <utility>

#include "launcher/process/heartbeat_proxy.h"

namespace paceline {
namespace {

// A jump host's sshd drops connections when more than ten are logging in.
constexpr int kMostOpening = 8;

}  // namespace

Fleet::Fleet(EventLoop& loop, const JobPlan& plan, Console& console, Events events)
    : plan_(&plan), console_(&console), events_(std::move(events)), lost_(plan.posts().size()) {
  for (std::size_t post = 0; post < plan.posts().size(); ++post) {
    sites_.emplace_back(
        loop, plan.site(post),
        Site::Events{[this, post](const wire::FromAgent& news) { events_.heard(post, news); },
                     [this, post](const std::string& line) { events_.printed(post, line); }});
  }
}

bool Fleet::open() {
  // One goes ahead where they would race: mpiruns to make their common folder, and copies to fill a
  // directory that hosts share.
  const LaunchConfig& config = plan_->config();
  const bool cautious =
      (config.launcher == Launcher::kMpi || !config.sync_directory.empty()) &&
      std::ranges::none_of(sites_, [](const Site& site) { return site.hello().has_value(); });
  int opening = 0;
  for (std::size_t post = 0; post < sites_.size(); ++post) {
    Site& site = sites_[post];
    if (site.hello() || lost_[post]) continue;
    if (++opening > (cautious ? 1 : kMostOpening) || site.opened()) continue;
    site.open();
    if (site.copying() && post == 0) {
      console_->print(
          fmt::format("Copying this directory to {} on each host", config.sync_directory));
    }
  }
  return opening == 0;
}

void Fleet::reap() {
  for (std::size_t post = 0; post < sites_.size(); ++post) note_loss(post, sites_[post].reap());
}

void Fleet::tick() {
  for (std::size_t post = 0; post < sites_.size(); ++post) note_loss(post, sites_[post].tick());
}

void Fleet::note_loss(std::size_t post, const std::string& cause) {
  if (cause.empty() || lost_[post]) return;
  lost_[post] = true;
  events_.lost(post, cause);
}

void Fleet::suspend() {
  for (Site& site : sites_) site.suspend(true);
  console_->settle();
  {
    std::vector<int> pipes;
    for (const Site& site : sites_) pipes.push_back(site.idle_pipe());
    const StandIn stand_in(pipes, Site::heartbeat_line(),
                           heartbeat_period(Seconds(plan_->config().timeout)));
    std::raise(SIGSTOP);
  }
  for (Site& site : sites_) site.suspend(false);
}

void Fleet::stop() {
  for (Site& site : sites_) site.stop();
}

bool Fleet::running() const { return std::ranges::any_of(sites_, &Site::running); }

Hellos Fleet::hellos() const {
  Hellos all;
  for (const Site& site : sites_) all.push_back(site.hello());
  return all;
}

}  // namespace paceline
