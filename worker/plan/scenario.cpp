#include "worker/plan/scenario.h"

#include <algorithm>
#include <map>

#include "common/base/error.h"
#include "common/base/json.h"
#include "common/files/small_file.h"
#include "common/run/own_files.h"
#include "common/run/run_directory.h"

namespace paceline {
namespace {

constexpr std::size_t kLargestFile = std::size_t{256} << 20;

// A plan may also start from figures that were written by hand.
std::filesystem::path run_file(const std::filesystem::path& directory, const char* name) {
  const std::filesystem::path found = find_run_file(directory, name);
  return std::filesystem::exists(found) ? found : directory / name;
}

Json read_run_file(const std::filesystem::path& path) {
  return parse_json(read_small_file(path, kLargestFile, "the run's file"));
}

// Zero where it is unknown.
double number(const Json& object, const char* name) {
  return object.contains(name) && !object[name].is_null() ? object[name].get<double>() : 0;
}

// The least of the figures that are known, or zero.
double least(const Json& objects, const char* name) {
  double found = 0;
  for (const Json& object : objects) {
    if (const double value = number(object, name); value > 0 && (found == 0 || value < found)) {
      found = value;
    }
  }
  return found;
}

double most(const Json& objects, const char* name) {
  double found = 0;
  for (const Json& object : objects) found = std::max(found, number(object, name));
  return found;
}

// Of a step, in seconds. With balancing, a slower worker has a smaller batch.
double longest_compute(const Json& workers, bool counts_samples) {
  double longest = 0;
  for (const Json& worker : workers) {
    const double rate = number(worker, "compute_samples_per_sec");
    const double steps = number(worker, "steps");
    if (rate == 0 || steps == 0) continue;
    longest = std::max(longest, (counts_samples ? number(worker, "samples") / steps : 1) / rate);
  }
  return longest;
}

void read_network(const std::filesystem::path& path, double elements, Scenario& scenario) {
  scenario.subject = "the run's keys, spread evenly over the step";
  scenario.job.layers = even_layers(elements);
  if (!std::filesystem::exists(path)) return;
  // A program of the user's own may have written anything there.
  try {
    const Json model = read_run_file(path);
    const Json& input = model.at("input");
    const NetworkOptions network{model.at("network"),
                                 static_cast<int>(number(model, "num_layers")),
                                 {input.at("channels"), input.at("height"), input.at("width")},
                                 model.at("num_classes")};
    scenario.job.layers = layers_of(network);
    scenario.subject = network.name;
  } catch (const Json::exception&) {
    return;
  } catch (const UsageError&) {
    return;
  }
}

// Where no samples are counted, the accounts take a round of all sync workers for one step. A plan
// counts each worker's, or no job would be faster than one worker.
double steps_in_one(const Json& accounts, const Scenario& scenario, int workers) {
  const Json local = accounts.value("local_steps", Json());
  const bool in_step =
      accounts.value("mode", "") == "sync" && !(local.is_object() && local.value("leased", false));
  return scenario.unit == "steps" && in_step ? workers : 1;
}

// Returns the number of workers.
int read_members(const Json& accounts, Scenario& scenario) {
  ModelledJob& job = scenario.job;
  std::map<std::string, int> workers_on;
  int workers = 0;
  double samples = 0;
  double steps = 0;
  Json present = Json::array();
  for (const Json& worker : accounts.at("workers")) {
    if (!worker.value("present", true)) continue;
    present.push_back(worker);
    samples += number(worker, "samples");
    steps += number(worker, "steps");
    ++workers;
    job.workers_per_host = std::max(job.workers_per_host, ++workers_on[worker.at("host")]);
  }
  if (steps == 0) return 0;
  const bool counts_samples = scenario.unit != "steps" && samples > 0;
  job.batch = counts_samples ? samples / steps : 1;
  job.compute_seconds =
      longest_compute(present, counts_samples) / steps_in_one(accounts, scenario, workers);
  if (job.compute_seconds == 0) return 0;
  job.input_samples_per_second = least(present, "input_samples_per_sec");

  const Json& servers = accounts.at("servers");
  int shared = 0;
  for (const Json& server : servers) {
    ++(workers_on.contains(server.at("host")) ? shared : scenario.dedicated_servers);
  }
  // With at least one on every host, more hosts are taken to bring more.
  if (!servers.empty() && shared < std::ssize(workers_on)) scenario.shared_servers = shared;
  if (const double busy = most(servers, "seconds_per_step"); busy > 0) {
    const double pushes = workers + (job.backups ? 1 : 0);
    job.server_elements_per_second = number(accounts, "elements") * pushes / job.period() /
                                     static_cast<double>(servers.size()) / busy;
  }
  if (scenario.shared_servers || shared <= std::ssize(workers_on)) return workers;
  job.server_elements_per_second *= shared / static_cast<double>(workers_on.size());
  return workers;
}

void read_links(const Json& accounts, Scenario& scenario) {
  // A host's loopback says nothing of its link to others.
  Json links = Json::array();
  for (const Json& link : accounts.at("links")) {
    if (!link.value("loopback", false)) links.push_back(link);
  }
  scenario.job.link_bytes_per_second = least(links, "bits_per_sec") / 8;
  if (const double step = number(accounts, "step_seconds"); step > 0) {
    scenario.link_bytes_seen =
        std::max(most(links, "bytes_sent_per_step"), most(links, "bytes_received_per_step")) / step;
  }
  const Json encryption = accounts.value("encryption", Json());
  for (const Json& link : links) {
    if (number(encryption, "seconds_per_step") <= 0 || link.at("host") != encryption.at("host"))
      continue;
    const double bytes =
        number(link, "bytes_sent_per_step") + number(link, "bytes_received_per_step");
    scenario.job.cipher_bytes_per_second =
        bytes * number(encryption, "cores") / number(encryption, "seconds_per_step");
  }
  if (scenario.job.local_steps > 0) return;
  // The figures are averages, in which running statistics are float32.
  const Json sizes = accounts.value("wire_bytes_per_element", Json());
  const auto below = [&](const char* name, double bytes) {
    return number(sizes, name) > 0 && number(sizes, name) < bytes;
  };
  if (below("reply", 3)) scenario.job.wire_type = Coding::kBFloat16;
  scenario.job.two_bit = below("push", 1);
}

// The trainer states it, which also tells the 16-bit types apart, and holds where no TCP was used.
void read_wire_setting(const Json& summary, ModelledJob& job) {
  const std::string wire = summary.value("settings", Json::object()).value("wire", "");
  if (wire.starts_with("gradients in 2 bits")) job.two_bit = true;
  for (const Coding type : {Coding::kFloat16, Coding::kBFloat16}) {
    if (wire.ends_with(name_of(type))) job.wire_type = type;
  }
}

void read_local_steps_and_backups(const Json& summary, ModelledJob& job) {
  job.backups = most(summary.value("shards", Json::array()), "bytes_to_backups") > 0;
  const Json local = summary.value("local_steps", Json());
  if (!local.is_object()) return;
  job.local_steps = local.at("period");
  job.wire_type = parse_wire_type(local.at("wire_dtype").get<std::string>());
}

// The model knows only keys, whose bytes depend on the wire type and not on the batch.
void refuse_rows(const Json& accounts, const std::filesystem::path& directory) {
  constexpr double kMostRowShare = 0.1;
  const double rows = number(accounts.value("row_bytes_per_step", Json()), "reply");
  if (rows <= kMostRowShare * sizeof(float) * number(accounts, "elements")) return;
  fail(
      "much of the traffic of the run in {} is rows of embeddings, for which a plan has no "
      "model.\n  The verdict in its report.html tells what would make that run faster.",
      directory.string());
}

}  // namespace

ModelledJob Scenario::at(int workers) const {
  ModelledJob sized = job;
  sized.workers = workers;
  sized.shared_servers = shared_servers.value_or(sized.worker_hosts());
  sized.dedicated_servers = dedicated_servers;
  return sized;
}

std::vector<LayerCost> layers_of(const NetworkOptions& network) {
  const Graph graph = build_network(network);
  std::vector<LayerCost> layers;
  for (const Layer& layer : graph.layers()) {
    if (layer.parameters.empty()) continue;
    LayerCost& cost = layers.emplace_back();
    cost.work = multiply_adds(layer.operation, graph.layers()[layer.inputs.front()].output);
    for (const std::size_t index : layer.parameters) {
      cost.elements += static_cast<double>(graph.parameters()[index].count);
    }
  }
  return layers;
}

Scenario read_run(const std::filesystem::path& directory) {
  const std::filesystem::path path = run_file(directory, kSummaryFile);
  if (!std::filesystem::exists(path)) {
    fail("{} is not the directory of a finished run: it has no summary.json", directory.string());
  }
  try {
    const Json summary = read_run_file(path);
    const Json accounts = summary.value("accounts", Json());
    const Json verdict = summary.value("verdict", Json());
    Scenario scenario{.paced = summary.value("paced", false)};
    if (verdict.is_object() && verdict.value("unit", "") == "steps") scenario.unit = "steps";
    read_local_steps_and_backups(summary, scenario.job);
    const int workers = accounts.is_object() ? read_members(accounts, scenario) : 0;
    if (workers > 0) refuse_rows(accounts, directory);
    if (workers == 0 || number(accounts, "elements") == 0) {
      fail(
          "the run in {} timed no training steps.\n  Train for ten steps or more, or plan from "
          "--network and --device-rate.",
          directory.string());
    }
    read_network(run_file(directory, kModelFile), number(accounts, "elements"), scenario);
    read_links(accounts, scenario);
    read_wire_setting(summary, scenario.job);
    scenario.check = {
        workers, number(accounts, "samples_per_sec") * steps_in_one(accounts, scenario, workers),
        predict(scenario.at(workers)).samples_per_second};
    return scenario;
  } catch (const Json::exception& error) {
    fail("cannot read {}: {}", path.string(), error.what());
  }
}

}  // namespace paceline
