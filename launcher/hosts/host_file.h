#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <vector>

namespace paceline {

struct Host {
  std::string name;                         // or an address, or an alias of ssh's
  std::string user;                         // empty: ssh's choice
  std::uint16_t port = 0;                   // of sshd; zero: ssh's choice
  int slots = 0;                            // its GPUs; zero: not stated
  int cores = 0;                            // that Slurm has granted; zero: not known
  std::size_t node = 0;                     // its rank under `paceline run`
  std::vector<std::string> device_request;  // srun's options for the devices that Slurm has granted

  // The name, and the port if it has one.
  std::string label() const;

  bool operator==(const Host&) const = default;
};

struct HostList {
  std::vector<Host> hosts;           // each once, with the slots of all its lines
  std::vector<std::size_t> entries;  // the host of each line

  void add(const Host& host);
};

// Takes lines of `[user@]host[:port] [slots=K] [# comment]`. No name or user that it returns can be
// taken for an option, or holds a character that a shell would read. Throws UsageError with
// `source` and the line's number.
HostList parse_hosts(std::string_view bytes, const std::string& source);

HostList read_host_file(const std::filesystem::path& path);

}  // namespace paceline
