#include "worker/plan/flags.h"

#include <algorithm>
#include <cctype>
#include <cstdlib>
#include <map>
#include <set>

#include "common/base/error.h"
#include "common/program/command_line.h"
#include "common/program/member_config.h"
#include "common/protocol/chunk_layout.h"

namespace paceline {
namespace {

constexpr int kLargestSize = 256;
constexpr double kAssumedLinkBits = 10e9;

struct Flags {
  std::string directory;
  std::string network;
  std::optional<int> num_layers;
  std::vector<double> image_shape;
  std::optional<int> classes;
  std::optional<double> parameters;
  std::optional<int> batch;
  std::optional<double> device_rate;
  std::optional<double> decode_rate;
  std::optional<double> server_rate;
  std::optional<double> encryption_rate;
  bool encrypt = true;
  std::string link_rate;
  double round_trip_ms = 0;
  std::vector<double> sizes;
  std::optional<int> workers_per_host;
  std::optional<int> servers;
  std::optional<int> server_hosts;
  std::string wire_dtype;
  std::string gc_type;
  std::optional<int> local_steps;
  std::optional<int> replicas;
  std::optional<int> min_workers;
  bool json = false;
};

// Leaves in `words` the first that is no flag, and all after it.
bool parse(std::vector<std::string>& words, Flags& flags) {
  CommandLine line(
      "paceline plan",
      "Models a job's speed with 1 to 256 workers, and recommends servers, a wire type and local "
      "steps.\n"
      "  paceline plan RUN_DIRECTORY\n"
      "  paceline plan --network resnet50 --batch-size 360 --device-rate 477 --link-rate 1Gbit\n"
      "Flags take the place of what a run measured.");
  line.section("The network");
  line.choice("--network", flags.network, network_names(), "as for paceline-worker");
  line.number("--num-layers", flags.num_layers, {1, 10'000}, "of --network resnet");
  line.numbers("--image-shape", flags.image_shape, true, {1, 65536},
               "channels,height,width (3,224,224)");
  line.number("--num-classes", flags.classes, {1, 1 << 24}, "(1000)");
  line.number("--parameters", flags.parameters, {1, kMaxStoreElements},
              "their number, for any other network");
  line.number("--batch-size", flags.batch, {1, 1e7}, "of one worker");
  line.section("Rates");
  line.number("--device-rate,--paced-rate", flags.device_rate, {1e-3, 1e9},
              "samples/s of one worker alone, on all its devices");
  line.text("--link-rate", flags.link_rate, "of each host, such as 500Mbit or 25Gbit (10Gbit)");
  line.number("--round-trip-ms", flags.round_trip_ms, {0, 1e4}, "between hosts (0)");
  line.number("--decode-rate", flags.decode_rate, {1e-3, 1e9},
              "samples/s that one worker can read and decode (no limit)");
  line.number("--server-rate", flags.server_rate, {1e-3, 1e4},
              "GB/s of float32 gradients that one server takes (no limit)");
  line.number("--encryption-rate", flags.encryption_rate, {1e-3, 1e4},
              "GB/s that one host encrypts on all its cores (no limit)");
  line.section("The job");
  line.encryption(flags.encrypt);
  line.numbers("-n,--num-workers", flags.sizes, true, {1, kMaxWorkers},
               "counts, such as 3,6 (1,2,4...256)");
  line.number("--workers-per-host", flags.workers_per_host, {1, kMaxWorkers}, "(1)");
  line.number("-s,--num-servers", flags.servers, {0, kMaxServers},
              "on the workers' hosts (one on each)");
  line.number("--server-hosts", flags.server_hosts, {0, kMaxServers},
              "further hosts, with one server and no worker (0)");
  line.choice("--wire-dtype", flags.wire_dtype, wire_type_names(), "(float32)");
  line.number("--local-steps", flags.local_steps, {0, kMostLocalSteps}, "(0: none)");
  line.choice("--gc-type", flags.gc_type, {"none", "2bit"}, "(none)");
  line.number("--replicas", flags.replicas, {0, 1},
              "backups of each shard (0; with --min-workers, 1)");
  line.number("--min-workers", flags.min_workers, {1, kMaxWorkers}, "only sets that default");
  line.toggle("--json", flags.json, "print a line of JSON for each size");
  line.refuse_all({"-np", "--np"}, "The nearest is -n, which takes counts such as 3,6.");
  line.refuse_all({"--fp16", "--fp16-allreduce"}, "The nearest is --wire-dtype float16.");
  line.refuse_all({"--gpus", "--dtype"},
                  "State the speed of a worker's devices with --device-rate.");
  line.refuse("--kv-store", "The plan is for a sync job.");
  std::vector<std::string> rest;
  line.command(rest);
  if (!line.parse(words)) return false;
  words = std::move(rest);
  return true;
}

// A bare number is refused, since it could be meant in any unit.
double parse_link_bits(const std::string& text) {
  const std::map<char, double> prefixes{{'k', 1e3}, {'m', 1e6}, {'g', 1e9}, {'t', 1e12}};
  const std::set<std::string> endings{"", "b", "bit", "bps", "b/s", "bit/s"};
  char* end = nullptr;
  const double number = std::strtod(text.c_str(), &end);
  while (*end == ' ') ++end;
  const auto prefix =
      prefixes.find(static_cast<char>(std::tolower(static_cast<unsigned char>(*end))));
  const double bits =
      prefix != prefixes.end() && endings.contains(end + 1) ? number * prefix->second : 0;
  if (!(bits >= 1e3 && bits <= 1e14)) {
    fail<UsageError>(
        "--link-rate takes bits a second from 1kbit to 100Tbit, such as 500Mbit or 25Gbit, not "
        "'{}'",
        text);
  }
  return bits;
}

void apply_network_flags(const Flags& flags, Scenario& scenario) {
  if (flags.parameters && !flags.network.empty())
    fail<UsageError>("give --network or --parameters, not both");
  if (flags.network.empty() && (flags.num_layers || flags.classes || !flags.image_shape.empty()))
    fail<UsageError>("--num-layers, --image-shape and --num-classes need --network");
  if (!flags.image_shape.empty() && flags.image_shape.size() != 3)
    fail<UsageError>("--image-shape takes channels,height,width, such as 3,224,224");
  if (flags.parameters) {
    scenario.subject = "a network spread evenly over the step";
    scenario.job.layers = even_layers(*flags.parameters);
  } else if (!flags.network.empty()) {
    if (!flags.device_rate)
      fail<UsageError>("--network needs --device-rate: the run measured only its own network");
    const auto side = [&](int axis) { return static_cast<int>(flags.image_shape[axis]); };
    const ImageShape input =
        flags.image_shape.empty() ? ImageShape{3, 224, 224} : ImageShape{side(0), side(1), side(2)};
    scenario.subject = flags.network;
    scenario.job.layers = layers_of(
        {flags.network, flags.num_layers.value_or(0), input, flags.classes.value_or(1000)});
  }
}

void apply_rate_flags(const Flags& flags, Scenario& scenario) {
  ModelledJob& job = scenario.job;
  if (scenario.unit == "steps" && flags.batch) {
    if (!flags.device_rate)
      fail<UsageError>("the run counted no samples, so --batch-size needs --device-rate");
    scenario.unit = "samples";
    // The run's other rates are in steps.
    job.input_samples_per_second = 0;
    scenario.check.reset();
  }
  const double device_rate =
      flags.device_rate ? *flags.device_rate : job.batch / job.compute_seconds;
  if (flags.batch) job.batch = *flags.batch;
  job.compute_seconds = job.batch / device_rate;
  job.round_trip_seconds = flags.round_trip_ms / 1000;
  if (flags.decode_rate) job.input_samples_per_second = *flags.decode_rate;
  if (flags.server_rate) job.server_elements_per_second = *flags.server_rate * 1e9 / sizeof(float);
  if (flags.encryption_rate && !flags.encrypt)
    fail<UsageError>("give --encryption-rate or --no-encrypt, not both");
  if (flags.encryption_rate) job.cipher_bytes_per_second = *flags.encryption_rate * 1e9;
  if (!flags.encrypt) job.cipher_bytes_per_second = 0;
  if (!flags.link_rate.empty())
    job.link_bytes_per_second = payload_rate(parse_link_bits(flags.link_rate));
  scenario.link_assumed = job.link_bytes_per_second == 0;
  if (scenario.link_assumed) {
    job.link_bytes_per_second = std::max(payload_rate(kAssumedLinkBits), scenario.link_bytes_seen);
  }
}

void apply_job_flags(const Flags& flags, Scenario& scenario) {
  if (flags.workers_per_host) scenario.job.workers_per_host = *flags.workers_per_host;
  if (flags.servers) scenario.shared_servers = flags.servers;
  if (flags.server_hosts) scenario.dedicated_servers = *flags.server_hosts;
  if (scenario.shared_servers == 0 && scenario.dedicated_servers == 0) {
    fail<UsageError>("a job needs a server: raise -s or --server-hosts");
  }
  ModelledJob& job = scenario.job;
  if (flags.replicas || flags.min_workers) job.backups = flags.replicas.value_or(1) > 0;
  if (!flags.gc_type.empty()) job.two_bit = flags.gc_type == "2bit";
  if (flags.local_steps) {
    job.local_steps = *flags.local_steps;
    // What the run had would not go with them.
    if (job.local_steps > 0 && flags.gc_type.empty()) job.two_bit = false;
    if (job.local_steps == 0 && has_blocks(job.wire_type)) job.wire_type = Coding::kFloat32;
  }
  if (!flags.wire_dtype.empty()) {
    job.wire_type = job.local_steps > 0 ? parse_wire_type(flags.wire_dtype)
                                        : coding_of(parse_dtype(flags.wire_dtype));
  }
  if (job.local_steps > 0 && job.two_bit)
    fail<UsageError>("--gc-type 2bit codes gradients, and local steps send none. Drop one.");
}

}  // namespace

std::optional<PlanRequest> read_request(const std::vector<std::string>& words) {
  Flags flags;
  for (std::vector<std::string> rest = words;; rest.erase(rest.begin())) {
    if (!parse(rest, flags)) return std::nullopt;
    if (rest.empty()) break;
    if (!flags.directory.empty())
      fail<UsageError>("name one run directory, not also '{}'", rest.front());
    flags.directory = rest.front();
  }
  const bool has_network = flags.parameters || !flags.network.empty();
  if (flags.directory.empty() && !(has_network && flags.batch && flags.device_rate)) {
    fail<UsageError>(
        "name a run directory, or give --network, --batch-size and --device-rate.\n  See paceline "
        "plan --help.");
  }
  PlanRequest request{.json = flags.json};
  if (!flags.directory.empty()) request.scenario = read_run(flags.directory);
  apply_network_flags(flags, request.scenario);
  apply_rate_flags(flags, request.scenario);
  apply_job_flags(flags, request.scenario);

  std::set<int> sizes;
  for (const double size : flags.sizes) sizes.insert(static_cast<int>(size));
  if (sizes.empty()) {
    for (int size = 1; size <= kLargestSize; size *= 2) sizes.insert(size);
    if (request.scenario.check) sizes.insert(request.scenario.check->workers);
  }
  request.sizes.assign(sizes.begin(), sizes.end());
  return request;
}

}  // namespace paceline
