#include "launcher/plan/torch_variables.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "common/net/endpoint.h"

namespace paceline {
namespace {

namespace fs = std::filesystem;

bool names_python(const std::string& word) {
  const std::string name = fs::path(word).filename();
  const bool interpreter =
      name.starts_with("python") &&
      name.find_first_not_of("0123456789.", sizeof("python") - 1) == std::string::npos;
  return interpreter || name.ends_with(".py");
}

// Those in the text of a script count too.
void add_words(const std::string& text, std::vector<std::string>& words) {
  std::istringstream stream(text);
  for (std::string word; stream >> word;) words.push_back(word);
}

std::string beginning_of_script(const fs::path& path) {
  constexpr std::size_t kMostBytes = 8192;
  std::error_code unreadable;
  if (!fs::is_regular_file(path, unreadable)) return "";
  std::string text(kMostBytes, ' ');
  std::ifstream(path).read(text.data(), kMostBytes);
  return text.starts_with("#!") || path.extension() == ".sh" ? text : "";
}

std::string interface_of(const WorkerSpot& worker) {
  if (worker.host == nullptr) return "";
  std::string loopback;
  for (const wire::Hello::Interface& interface : worker.host->interfaces()) {
    if (interface.address() == worker.address) return interface.name();
    if (is_loopback_address(interface.address())) loopback = interface.name();
  }
  return is_loopback_address(worker.address) ? loopback : "";
}

}  // namespace

bool runs_python(const std::vector<std::string>& command) {
  std::vector<std::string> words;
  for (const std::string& word : command) add_words(word, words);
  // The wheel's paceline-worker is a Python script that starts the real one.
  const auto is_ours = [](const std::string& word) { return word.ends_with("paceline-worker"); };
  if (std::ranges::any_of(words, is_ours)) return false;
  for (const std::string& word : command) add_words(beginning_of_script(word), words);
  return std::ranges::none_of(words, is_ours) && std::ranges::any_of(words, names_python);
}

std::string reachable_address(const std::string& chosen, const wire::Hello* host,
                              const std::string& scheduler) {
  if (!chosen.empty() || host == nullptr) return chosen;
  std::string best;
  std::ptrdiff_t longest = -1;
  for (const wire::Hello::Interface& interface : host->interfaces()) {
    const std::string& address = interface.address();
    const std::ptrdiff_t alike = std::ranges::mismatch(address, scheduler).in1 - address.begin();
    if (is_loopback_address(address)) continue;
    if (address == host->ssh_address()) return address;
    if (alike > longest) best = address;
    longest = std::max(longest, alike);
  }
  return best;
}

Variables rank_variables(const LaunchConfig& config, const WorkerSpot& worker) {
  Variables variables{{"LOCAL_RANK", std::to_string(worker.local_rank)},
                      {"LOCAL_WORLD_SIZE", std::to_string(worker.local_workers)}};
  if (config.joins()) return variables;
  variables["RANK"] = std::to_string(worker.rank);
  variables["WORLD_SIZE"] = std::to_string(config.workers);
  return variables;
}

Variables default_variables(const LaunchConfig& config, bool python, const WorkerSpot& worker,
                            const WorkerSpot& first) {
  Variables variables;
  if (!config.joins() && !first.address.empty()) variables["MASTER_ADDR"] = first.address;
  if (!config.joins() && first.host != nullptr && first.host->spare_port() != 0) {
    variables["MASTER_PORT"] = std::to_string(first.host->spare_port());
  }
  if (const std::string interface = interface_of(worker); !interface.empty()) {
    // Gloo would take the address of the host's name, which on Debian is loopback.
    variables["GLOO_SOCKET_IFNAME"] = interface;
    if (!config.interface.empty()) variables["NCCL_SOCKET_IFNAME"] = "=" + interface;
  }
  // Output that waits in a buffer comes late, and is lost when the job ends.
  variables["PYTHONUNBUFFERED"] = "1";
  if (python && worker.host != nullptr && worker.local_workers > 1) {
    variables["OMP_NUM_THREADS"] =
        std::to_string(std::max<std::uint32_t>(worker.host->cores() / worker.local_workers, 1));
  }
  return variables;
}

std::vector<int> gpus_by_local_rank(std::span<const std::vector<int>> shares) {
  std::vector<int> firsts;
  std::vector<int> others;
  for (const std::vector<int>& share : shares) {
    for (const int gpu : share) (gpu == share.front() ? firsts : others).push_back(gpu);
  }
  firsts.insert(firsts.end(), others.begin(), others.end());
  return firsts;
}

}  // namespace paceline
