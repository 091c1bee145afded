#include "common/net/interfaces.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <filesystem>
#include <fstream>
#include <memory>
#include <sstream>

#include "common/base/error.h"
#include "common/net/endpoint.h"

namespace paceline {
namespace {

// Most significant first. Empty if `address` is not numeric.
std::vector<bool> bits_of(const std::string& address) {
  const bool six = address.find(':') != std::string::npos;
  std::array<unsigned char, sizeof(in6_addr)> bytes{};
  if (::inet_pton(six ? AF_INET6 : AF_INET, address.c_str(), bytes.data()) != 1) return {};
  std::vector<bool> bits(six ? 128 : 32);
  for (std::size_t i = 0; i < bits.size(); ++i) bits[i] = (bytes[i / 8] & (0x80U >> i % 8)) != 0;
  return bits;
}

bool in_subnet(const std::string& address, const std::string& subnet) {
  const std::size_t slash = subnet.find('/');
  if (slash == std::string::npos) return address == subnet;
  const std::vector<bool> network = bits_of(subnet.substr(0, slash));
  const std::vector<bool> ours = bits_of(address);
  std::uint8_t length = 0;
  const char* end = subnet.data() + subnet.size();
  const auto read = std::from_chars(subnet.data() + slash + 1, end, length);
  if (network.empty() || read.ec != std::errc() || read.ptr != end || length > network.size()) {
    fail<UsageError>("'{}' is not a subnet such as 10.0.0.0/24", subnet);
  }
  return ours.size() == network.size() &&
         std::equal(network.begin(), network.begin() + length, ours.begin());
}

}  // namespace

std::vector<Interface> local_interfaces() {
  ifaddrs* first = nullptr;
  if (::getifaddrs(&first) != 0) fail_errno("cannot list the network interfaces");
  const std::unique_ptr<ifaddrs, void (*)(ifaddrs*)> owner(first, ::freeifaddrs);
  std::vector<Interface> found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = first; entry != nullptr; entry = entry->ifa_next) {
      const sockaddr* address = entry->ifa_addr;
      if (address == nullptr || address->sa_family != family || (entry->ifa_flags & IFF_UP) == 0) {
        continue;
      }
      const void* bytes = &reinterpret_cast<const sockaddr_in*>(address)->sin_addr;
      if (family == AF_INET6) bytes = &reinterpret_cast<const sockaddr_in6*>(address)->sin6_addr;
      std::array<char, INET6_ADDRSTRLEN> text{};
      ::inet_ntop(family, bytes, text.data(), text.size());
      if (!in_subnet(text.data(), "fe80::/10")) found.push_back({entry->ifa_name, text.data()});
    }
  }
  return found;
}

std::string address_of(std::span<const Interface> interfaces, const std::string& wanted,
                       const std::string& where) {
  std::istringstream choices(wanted);
  for (std::string choice; std::getline(choices, choice, ',');) {
    for (const Interface& interface : interfaces) {
      if (interface.name == choice || in_subnet(interface.address, choice))
        return interface.address;
    }
  }
  std::string real;
  for (const Interface& interface : interfaces) {
    real += fmt::format("{}{} ({})", real.empty() ? "" : ", ", interface.name, interface.address);
  }
  fail<UsageError>("{} has no interface '{}' that is up and has an address.\n  It has {}.", where,
                   wanted, real.empty() ? "none" : real);
}

std::string machine_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  // Containers share a kernel, but each has limits of its own.
  return host_name() + " " + boot;
}

std::string kernel_of(const std::string& machine) {
  const std::string boot = machine.substr(machine.rfind(' ') + 1);
  return boot.empty() ? machine : boot;
}

std::string loopback_identity() {
  std::string boot;
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot)) boot = host_name();
  std::error_code unknown;
  return boot + " " + std::filesystem::read_symlink("/proc/self/ns/net", unknown).string();
}

}  // namespace paceline
