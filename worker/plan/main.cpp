#include <fmt/core.h>
#include <unistd.h>

#include <set>

#include "common/base/json.h"
#include "common/base/units.h"
#include "common/program/console.h"
#include "common/program/program.h"
#include "worker/plan/flags.h"
#include "worker/plan/recommendation.h"

namespace paceline {
namespace {

std::string format_rate(double rate) {
  return fmt::format("{:.{}f}", rate, rate < 10 ? 2 : rate < 100 ? 1 : 0);
}

std::string describe_wire(const ModelledJob& job) {
  if (job.local_steps > 0)
    return fmt::format("{}, {}", name_of(job.wire_type),
                       format_count(job.local_steps, "local step"));
  return fmt::format("{}{}", job.two_bit ? "2bit, " : "", name_of(job.wire_type));
}

std::string describe_servers(const ModelledJob& job) {
  if (job.dedicated_servers == 0) return std::to_string(job.shared_servers);
  return fmt::format("{}+{}", job.shared_servers, job.dedicated_servers);
}

std::string describe_scenario(const Scenario& scenario) {
  const ModelledJob& job = scenario.job;
  std::string text = "These figures come from a model, and were not measured.\n";
  const auto line = [&](const char* name, const std::string& value) {
    text += fmt::format("  {:<9}{}\n", name, value);
  };
  double elements = 0;
  for (const LayerCost& layer : job.layers) elements += layer.elements;
  line("network", fmt::format("{}; {} of float32, sent as {}", scenario.subject,
                              format_bytes(static_cast<std::uint64_t>(elements) * sizeof(float)),
                              describe_wire(job)));
  line("worker",
       fmt::format("{} {}/s{}, {:.3g} s a step, {} on each host",
                   format_rate(job.batch / job.compute_seconds), scenario.unit,
                   scenario.paced ? " (paced)" : "", job.compute_seconds, job.workers_per_host));
  line("link", fmt::format("{} Mbit/s of payload{}", format_rate(job.link_bytes_per_second * 8e-6),
                           scenario.link_assumed ? ", ASSUMED: state yours with --link-rate" : ""));
  line("input", job.input_samples_per_second > 0
                    ? fmt::format("{} {}/s for each worker",
                                  format_rate(job.input_samples_per_second), scenario.unit)
                    : "taken to be no limit; see --decode-rate");
  line("server", job.server_elements_per_second > 0
                     ? fmt::format("{:.3g} GB/s of gradients each",
                                   job.server_elements_per_second * sizeof(float) / 1e9)
                     : "taken to be no limit; see --server-rate");
  line("cipher", job.cipher_bytes_per_second > 0
                     ? fmt::format("{:.3g} GB/s on each host", job.cipher_bytes_per_second / 1e9)
                     : "taken to be no limit; see --encryption-rate");
  if (job.backups) line("backups", "one of each shard, on another host");
  if (const auto& check = scenario.check) {
    line("the run",
         fmt::format("{} {}/s with {}, for which the model gives {}", format_rate(check->measured),
                     scenario.unit, format_count(check->workers, "worker"),
                     format_rate(check->modelled)));
  }
  return text;
}

std::string cells(const ModelledJob& job) {
  const Prediction prediction = predict(job);
  return fmt::format("{:>7}  {:>9}  {:>9.1f}%  {:<7}", describe_servers(job),
                     format_rate(prediction.samples_per_second), 100 * prediction.efficiency,
                     name_of(prediction.limit));
}

Json to_json(const ModelledJob& job) {
  const Prediction prediction = predict(job);
  return {{"servers", job.shared_servers + job.dedicated_servers},
          {"server_hosts", job.dedicated_servers},
          {"wire_dtype", name_of(job.wire_type)},
          {"gc_type", job.two_bit ? "2bit" : "none"},
          {"local_steps", job.local_steps},
          {"replicas", job.backups ? 1 : 0},
          {"samples_per_sec", prediction.samples_per_second},
          {"step_ms", 1000 * prediction.step_seconds},
          {"efficiency", prediction.efficiency},
          {"limit", name_of(prediction.limit)},
          {"link_bytes_per_step", prediction.link_bytes}};
}

// What was assumed, a table with a row for each size, and how to follow its advice.
std::string plan_as_text(const PlanRequest& request) {
  const Scenario& scenario = request.scenario;
  const std::string heads =
      fmt::format("servers  {:>9}  efficiency  limit  ", scenario.unit + "/s");
  std::string text = describe_scenario(scenario);
  text += fmt::format("\n{:9}{:<{}} | recommended\nworkers  {} | {}  wire\n", "", "as it is",
                      heads.size(), heads, heads);
  std::set<std::string> notes;
  for (const int workers : request.sizes) {
    const ModelledJob job = scenario.at(workers);
    const ModelledJob best = recommend(job);
    text +=
        fmt::format("{:>7}  {} | {}  {}\n", workers, cells(job), cells(best), describe_wire(best));
    if (best.local_steps != job.local_steps ||
        (best.local_steps > 0 && best.wire_type != job.wire_type)) {
      notes.insert(
          "H local steps: give paceline launch --local-steps H --wire-dtype int4, and check the "
          "accuracy that it reaches.");
    } else if (best.wire_type != job.wire_type) {
      notes.insert("bfloat16: give paceline-worker --wire-dtype bfloat16.");
    }
    if (best.two_bit && !job.two_bit) {
      notes.insert(
          "2bit: give paceline-worker --gc-type 2bit, and check the accuracy that it reaches.");
    }
    if (best.dedicated_servers > 0) {
      notes.insert(
          "A+B servers: A on the workers' hosts, and B on further hosts that have no worker.");
    }
    if (predict(job).limit == Limit::kCipher) {
      notes.insert(
          "cipher: more cores or a current OpenSSL help, or --no-encrypt on a network that "
          "you trust.");
    }
    if (predict(best).limit == Limit::kInput) {
      notes.insert(
          "input: more decoding cores or smaller images (paceline pack) help, and servers do not.");
    }
  }
  if (!notes.empty()) text += "\n";
  for (const std::string& note : notes) text += note + "\n";
  return text;
}

// A line for each size.
std::string plan_as_json(const PlanRequest& request) {
  std::string text;
  for (const int workers : request.sizes) {
    const ModelledJob job = request.scenario.at(workers);
    Json row{
        {"modelled", true}, {"link_assumed", request.scenario.link_assumed}, {"workers", workers}};
    row.update(to_json(job));
    row["recommended"] = to_json(recommend(job));
    text += to_text(row, -1);
  }
  return text;
}

}  // namespace
}  // namespace paceline

int main(int argc, char** argv) {
  using namespace paceline;
  return run_program([&] {
    if (const auto request = read_request({argv + 1, argv + argc})) {
      write_output(request->json ? plan_as_json(*request) : plan_as_text(*request));
    }
    return 0;
  });
}
