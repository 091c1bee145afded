#include "tests/cluster/test_hosts.h"

#include <fcntl.h>
#include <sched.h>

#include <fstream>
#include <future>
#include <thread>

#include "common/base/error.h"
#include "tests/cluster/mock_ssh.h"

namespace paceline::test {
namespace {

namespace fs = std::filesystem;
constexpr const char* kSshd = "/usr/sbin/sshd";

Words inside(pid_t holder, const Words& command) {
  return words(fmt::format("{} -n -t {}", find_program("nsenter").string(), holder), command);
}

void run_inside(pid_t holder, const std::string& script) {
  const Finished finished = Process(inside(holder, {"sh", "-ec", script})).finish();
  if (finished.status != 0) fail("'{}' failed: {}", script, finished.output);
}

fs::path namespace_of(const std::string& pid) {
  std::error_code gone;
  return fs::read_symlink("/proc/" + pid + "/ns/net", gone);
}

std::vector<pid_t> processes_with(pid_t holder) {
  const fs::path wanted = namespace_of(std::to_string(holder));
  std::vector<pid_t> found;
  if (wanted.empty() || wanted == namespace_of("self")) return found;
  for (const auto& entry : fs::directory_iterator("/proc")) {
    const std::string pid = entry.path().filename();
    if (namespace_of(pid) == wanted) found.push_back(std::stoi(pid));
  }
  return found;
}

}  // namespace

std::unique_ptr<TestHosts> TestHosts::make(int count) {
  for (const char* needed : {"unshare", "nsenter", "ip", "ssh", "ssh-keygen", kSshd}) {
    if (!is_installed(needed)) return nullptr;
  }
  const Words trial =
      words(find_program("unshare").string() + " -n ip link add one type veth peer name two");
  if (Process(trial).finish().status != 0) return nullptr;
  return std::unique_ptr<TestHosts>(new TestHosts(count));
}

pid_t TestHosts::make_namespace() {
  const pid_t holder =
      children_.emplace_back(Command{find_program("unshare"), words("-n sleep 600")}).pid();
  while (namespace_of(std::to_string(holder)) == namespace_of("self")) std::this_thread::yield();
  return holder;
}

TestHosts::TestHosts(int count) : bridge_(make_namespace()) {
  run_inside(bridge_, "ip link add hub up type bridge");
  std::ofstream hosts(folder() / "hosts");
  for (int host = 0; host <= count; ++host) {
    hosts_.push_back(make_namespace());
    run_inside(bridge_, fmt::format("ip link add port{0} type veth peer name eth0 netns {1}; ip "
                                    "link set port{0} master hub up",
                                    host, hosts_.back()));
    run_inside(
        hosts_.back(),
        fmt::format("ip addr add 10.88.0.{}/24 dev eth0; ip link set eth0 up; ip link set lo up",
                    host + 1));
    if (host > 0) hosts << fmt::format("10.88.0.{}\n", host + 1);
  }
  start_sshd(count);
}

void TestHosts::start_sshd(int count) {
  const std::string key = folder() / "key";
  run_inside(bridge_, "mkdir -p /run/sshd; ssh-keygen -q -t ed25519 -N '' -f " + key);
  // A home of their own keeps logins from the user's scripts, which may not bear being killed.
  std::ofstream(folder() / "sshd_config") << fmt::format(
      "HostKey {0}\nAuthorizedKeysFile {0}.pub\nStrictModes no\nPidFile "
      "none\nPasswordAuthentication no\nAcceptEnv *SAN_OPTIONS\nSetEnv HOME={1}\n",
      key, folder().string());
  std::ofstream(folder() / "known_hosts") << "* " << read_text(key + ".pub");
  write_script(
      folder() / "ssh",
      fmt::format(
          R"(exec ssh -F none -i {} -o UserKnownHostsFile={} -o 'SendEnv *SAN_OPTIONS' -o ConnectionAttempts=20 "$@")",
          key, (folder() / "known_hosts").string()));
  for (int host = 1; host <= count; ++host) run_sshd(host);
}

void TestHosts::run_sshd(int host) {
  const Words command = on(host, {kSshd, "-D", "-f", folder() / "sshd_config"});
  children_.emplace_back(Command{command.front(), {command.begin() + 1, command.end()}});
}

TestHosts::~TestHosts() {
  for (const pid_t holder : hosts_) {
    for (const pid_t pid : processes_with(holder)) ::kill(pid, SIGKILL);
  }
}

std::string TestHosts::options(const std::string& more) const {
  return ssh_options(folder(), more);
}

Words TestHosts::on(int host, const Words& command) const {
  return inside(hosts_.at(host), command);
}

void TestHosts::enter(int host, const std::function<void()>& action) const {
  std::async(std::launch::async, [&] {
    const std::string path = fmt::format("/proc/{}/ns/net", hosts_.at(host));
    const FileDescriptor network(::open(path.c_str(), O_RDONLY | O_CLOEXEC));
    if (::setns(network.get(), CLONE_NEWNET) != 0) fail_errno("cannot enter test host {}", host);
    action();
  }).get();
}

void TestHosts::unplug(int host) const {
  run_inside(bridge_, fmt::format("ip link set port{} nomaster", host));
}

void TestHosts::plug_in(int host) const {
  run_inside(bridge_, fmt::format("ip link set port{} master hub", host));
}

void TestHosts::cut_power(int host) const {
  unplug(host);
  // Stopped first, so that none acts on another's end.
  for (const int signal : {SIGSTOP, SIGKILL}) {
    for (const pid_t pid : processes_with(hosts_.at(host))) {
      if (pid != hosts_[host]) ::kill(pid, signal);
    }
  }
}

void TestHosts::restore_power(int host) {
  plug_in(host);
  run_sshd(host);
}

bool TestHosts::shape(int host, const std::string& rate) const {
  const auto limit = [&](pid_t holder, const std::string& device) {
    const Words command = words(fmt::format(
        "tc qdisc replace dev {} root tbf rate {} burst 64k latency 50ms", device, rate));
    return Process(inside(holder, command)).finish().status == 0;
  };
  return limit(hosts_.at(host), "eth0") && limit(bridge_, fmt::format("port{}", host));
}

void TestHosts::separate(int first, int second) const {
  for (const int host : {first, second}) {
    run_inside(bridge_, fmt::format("ip link set port{} type bridge_slave isolated on", host));
  }
}

std::vector<pid_t> TestHosts::processes(int host) const {
  std::vector<pid_t> found = processes_with(hosts_.at(host));
  std::erase_if(found, [](pid_t pid) {
    const std::string name = read_text(fmt::format("/proc/{}/comm", pid));
    return !name.starts_with("paceline") && !name.starts_with("store-probe");
  });
  return found;
}

}  // namespace paceline::test
