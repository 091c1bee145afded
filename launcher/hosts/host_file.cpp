#include "launcher/hosts/host_file.h"

#include <arpa/inet.h>

#include <algorithm>
#include <boost/algorithm/string/replace.hpp>
#include <charconv>
#include <sstream>

#include "common/base/error.h"
#include "common/base/text.h"
#include "common/files/small_file.h"
#include "common/net/endpoint.h"
#include "common/program/member_config.h"

namespace paceline {
namespace {

constexpr std::size_t kLargestFile = 1'000'000;
constexpr std::size_t kMostEntries = kMaxWorkers + kMaxServers;
constexpr std::size_t kLongestName = 253;
constexpr int kMostSlots = 4096;
constexpr int kSshPort = 22;

// For a message: short, and with nothing that a terminal would act on.
std::string cited(std::string_view text) {
  constexpr std::size_t kMostShown = 60;
  std::string shown;
  for (const unsigned char letter : text.substr(0, kMostShown)) {
    shown += letter < ' ' || letter > '~' ? fmt::format("\\x{:02x}", letter)
                                          : std::string(1, static_cast<char>(letter));
  }
  return fmt::format("'{}{}'", shown, text.size() > kMostShown ? "..." : "");
}

int number(std::string_view text, std::string_view what, int highest) {
  int value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  if (error != std::errc() || end != text.data() + text.size() || value < 1 || value > highest) {
    fail("{} must be a whole number from 1 to {}, not {}", what, highest, cited(text));
  }
  return value;
}

void require_plain(std::string_view word, std::string_view what, std::string_view marks) {
  if (word.empty()) fail("the {} is missing", what);
  if (word.front() == '-')
    fail("the {} {} starts with a dash, as an option does", what, cited(word));
  const auto plain = [&](unsigned char letter) {
    return (letter < 0x80 && std::isalnum(letter) != 0) ||
           marks.find(static_cast<char>(letter)) != std::string_view::npos;
  };
  if (word.size() > kLongestName || !std::ranges::all_of(word, plain)) {
    fail("{} is not a {}, which has up to {} letters, digits and any of {}", cited(word), what,
         kLongestName, marks);
  }
}

bool is_ipv6(std::string_view text) {
  in6_addr address{};
  return text.find('\0') == std::string_view::npos &&
         ::inet_pton(AF_INET6, std::string(text).c_str(), &address) == 1;
}

Host parse_destination(std::string_view word) {
  Host host;
  if (word.starts_with('-')) require_plain(word, "host name", "");
  if (const std::size_t at = word.rfind('@'); at != std::string_view::npos) {
    require_plain(host.user = word.substr(0, at), "user name", "._-@");
    word.remove_prefix(at + 1);
  }
  std::size_t end = is_ipv6(word) ? word.size() : std::min(word.find(':'), word.size());
  host.name = word.substr(0, end);
  if (word.starts_with('[')) {
    end = word.find(']') + 1;
    if (end == 0 || !is_ipv6(host.name = word.substr(1, end - 2)) ||
        (end < word.size() && word[end] != ':')) {
      fail("{} is not an IPv6 address in brackets", cited(word));
    }
  }
  if (!is_ipv6(host.name)) require_plain(host.name, "host name", "._-");
  if (end == word.size()) return host;
  host.port = static_cast<std::uint16_t>(number(word.substr(end + 1), "the ssh port", 65535));
  if (host.port < kSshPort) {
    fail("the number after a colon is ssh's port. For {0} GPUs, write: {1} slots={0}", host.port,
         host.name);
  }
  return host;
}

void parse_line(std::string line, HostList& list) {
  line.erase(std::min(line.find('#'), line.size()));
  boost::replace_all(line, "=", " = ");
  std::istringstream words(line);
  std::string first;
  if (!(words >> first)) return;
  if (first == "slots" && (words >> std::ws).peek() == '=') fail("the host name is missing");
  Host host = parse_destination(first);
  for (std::string key; words >> key;) {
    std::string sign;
    std::string value;
    words >> sign >> value;
    // Open MPI's other names for slots, and its limit on oversubscription, which we never do.
    const bool slots = key == "slots" || key == "cpu" || key == "count";
    if (sign != "=" || !(slots || key == "max_slots" || key == "max-slots")) {
      fail("{} follows the host. Write one host on a line, as: [user@]host[:port] [slots=K]",
           cited(key));
    }
    if (slots && host.slots != 0) fail("the slots are given twice");
    const int count = number(value, key, kMostSlots);
    if (slots) host.slots = count;
  }
  if (list.entries.size() == kMostEntries) fail("a host file has at most {} hosts", kMostEntries);
  list.add(host);
}

}  // namespace

std::string Host::label() const { return port == 0 ? name : Endpoint{name, port}.text(); }

void HostList::add(const Host& host) {
  const auto known = std::ranges::find_if(hosts, [&](const Host& other) {
    return other.name == host.name && other.user == host.user && other.port == host.port;
  });
  entries.push_back(known - hosts.begin());
  if (known == hosts.end()) {
    hosts.push_back(host);
  } else {
    known->slots += host.slots;
  }
}

HostList parse_hosts(std::string_view bytes, const std::string& source) {
  std::string text(require_text(bytes, source));
  boost::replace_all(text, "\r\n", "\n");
  boost::replace_all(text, "\r", "\n");
  // No-break spaces come with text pasted from a page, and marks with files that were joined.
  for (const char* blank : {"\xC2\xA0", "\xEF\xBB\xBF"}) boost::replace_all(text, blank, " ");
  HostList list;
  std::istringstream lines(text);
  int count = 0;
  for (std::string line; std::getline(lines, line);) {
    ++count;
    try {
      parse_line(line, list);
    } catch (const Error& error) {
      fail<UsageError>("{}, line {}: {}", source, count, error.what());
    }
  }
  if (list.hosts.empty()) fail<UsageError>("the host file {} lists no host", source);
  return list;
}

HostList read_host_file(const std::filesystem::path& path) {
  if (path.string().find_first_of(",:") != std::string::npos && !std::filesystem::exists(path)) {
    fail<UsageError>("there is no host file {}. -H takes a file with one host on each line.",
                     path.string());
  }
  return parse_hosts(read_small_file(path, kLargestFile, "the host file"), path.string());
}

}  // namespace paceline
