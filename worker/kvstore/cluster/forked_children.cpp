#include "worker/kvstore/cluster/forked_children.h"

#include <dirent.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <cstdlib>
#include <list>
#include <mutex>
#include <utility>

namespace paceline {
namespace {

struct SharedPages {
  std::span<std::byte> pages;
  FileDescriptor file;
};

// The mutex is held across a fork. In the child, the C library's allocator is usable again by the
// time that our handler runs.
struct ForkRules {
  std::mutex mutex;
  std::list<Endpoint> peers;  // numeric
  std::list<SharedPages> shared;
};

bool leads_to(int descriptor, const std::list<Endpoint>& peers) {
  const std::string host = peer_address(descriptor);
  sockaddr_in address{};  // an IPv6 address is cut short, but has its port in the same place
  socklen_t size = sizeof(address);
  if (::getpeername(descriptor, reinterpret_cast<sockaddr*>(&address), &size) != 0) return false;
  const std::uint16_t port = ntohs(address.sin_port);
  return std::ranges::any_of(peers, [&](const Endpoint& peer) {
    return peer.port == port && (peer.host == host || "::ffff:" + peer.host == host);
  });
}

// ZeroMQ opens its sockets on threads of its own, so they are known only by where they lead.
void drop_connections(const std::list<Endpoint>& peers) {
  const std::unique_ptr<DIR, int (*)(DIR*)> open(::opendir("/proc/self/fd"), ::closedir);
  // The numbers stay taken, since objects of the parent's still name them.
  const FileDescriptor null(::open("/dev/null", O_RDWR | O_CLOEXEC));
  while (const dirent* entry = open && null ? ::readdir(open.get()) : nullptr) {
    const int descriptor = std::atoi(entry->d_name);
    if (leads_to(descriptor, peers)) ::dup3(null.get(), descriptor, O_CLOEXEC);
  }
}

void apply_in_child(ForkRules& rules) {
  if (!rules.peers.empty()) drop_connections(rules.peers);
  for (SharedPages& shared : rules.shared) {
    // A grandchild inherits the private pages.
    const FileDescriptor file = std::move(shared.file);
    if (file && ::mmap(shared.pages.data(), shared.pages.size(), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_FIXED | MAP_NORESERVE, file.get(), 0) == MAP_FAILED) {
      ::mprotect(shared.pages.data(), shared.pages.size(), PROT_READ);
    }
  }
}

ForkRules& fork_rules() {
  static ForkRules* const rules = [] {
    auto* made = new ForkRules;
    static ForkRules& all = *made;
    ::pthread_atfork([] { all.mutex.lock(); }, [] { all.mutex.unlock(); },
                     [] {
                       apply_in_child(all);
                       all.mutex.unlock();
                     });
    return made;
  }();
  return *rules;
}

template <typename Entry>
ForkRule add_rule(std::list<Entry>& list, Entry entry) {
  const std::lock_guard lock(fork_rules().mutex);
  const auto place = list.insert(list.end(), std::move(entry));
  return {&*place, [&list, place](const void* /*entry*/) {
            const std::lock_guard inner(fork_rules().mutex);
            list.erase(place);
          }};
}

}  // namespace

ForkRule withhold_connections(const Endpoint& peer) {
  return add_rule(fork_rules().peers, resolve(peer));
}

ForkRule privatise_in_children(std::span<std::byte> pages, FileDescriptor file) {
  return add_rule(fork_rules().shared, SharedPages{pages, std::move(file)});
}

}  // namespace paceline
