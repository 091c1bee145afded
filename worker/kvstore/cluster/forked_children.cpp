#include "worker/kvstore/cluster/forked_children.h"

#include <dirent.h>
#include <fcntl.h>
#include <netdb.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/socket.h>

#include <algorithm>
#include <array>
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
  sockaddr_storage storage{};
  socklen_t size = sizeof(storage);
  auto* address = reinterpret_cast<sockaddr*>(&storage);
  if (::getpeername(descriptor, address, &size) != 0) return false;
  if (storage.ss_family != AF_INET && storage.ss_family != AF_INET6) return false;
  std::array<char, NI_MAXHOST> host{};
  std::array<char, NI_MAXSERV> port{};
  if (::getnameinfo(address, size, host.data(), host.size(), port.data(), port.size(),
                    NI_NUMERICHOST | NI_NUMERICSERV) != 0) {
    return false;
  }
  return std::ranges::any_of(peers, [&](const Endpoint& peer) {
    return peer.port == std::atoi(port.data()) &&
           (peer.host == host.data() || "::ffff:" + peer.host == host.data());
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
