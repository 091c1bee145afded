#pragma once

#include <functional>
#include <list>
#include <memory>
#include <string>
#include <vector>

#include "tests/jobs/runs.h"

#define REQUIRE_HOSTS(hosts) \
  if (!(hosts)) SKIP_TEST("test hosts need root, iproute2 and openssh-server")

namespace paceline::test {

// Network namespaces on a private bridge, which no packet can leave, each with a real sshd. Host I
// is 10.88.0.I+1; host 0 is for the launcher and is not in the host file. They leave nothing
// behind, and end by themselves after ten minutes.
class TestHosts : public Runs {
 public:
  // Null without root's privileges, iproute2 or OpenSSH.
  static std::unique_ptr<TestHosts> make(int count);
  ~TestHosts();

  // -H and --ssh-command, and then `more`.
  std::string options(const std::string& more) const;
  Words on(int host, const Words& command) const;
  // Runs `action` on a thread in that host's network, where the sockets that it makes stay.
  void enter(int host, const std::function<void()>& action) const;

  void unplug(int host) const;
  void plug_in(int host) const;
  // Unplugs the host and kills all that runs there, so that nobody hears of their end.
  void cut_power(int host) const;
  void restore_power(int host);
  // Limits the link both ways to `rate`, as tc spells it. Returns false if the kernel cannot.
  bool shape(int host, const std::string& rate) const;
  // Drops what these two send each other, and nothing else.
  void separate(int first, int second) const;

  // Those of Paceline on that host.
  std::vector<pid_t> processes(int host) const;

 private:
  explicit TestHosts(int count);
  pid_t make_namespace();
  void start_sshd(int count);
  void run_sshd(int host);

  std::list<Child> children_;
  pid_t bridge_ = 0;
  std::vector<pid_t> hosts_;
};

}  // namespace paceline::test
