#pragma once

// Lines of metrics.jsonl, as the scheduler writes them.

#include <fmt/core.h>

#include <filesystem>
#include <string>

#include "tests/support/read_text.h"
#include "tests/worker/data/sample_files.h"

namespace paceline::test {

struct SampleRun {
  int workers = 2;
  double rate = 600;
  std::string name = "gpu";  // in every place where a run holds text; as it stands in JSON
  std::string network = "resnet50";
  std::string devices = "1 GPU";
  bool paced = false;

  // `fields` once for each rank, with its host.
  std::string members(const std::string& fields) const {
    std::string list;
    for (int rank = 0; rank < workers; ++rank) {
      list += fmt::format(R"({}{{"rank":{},"host":"{}-{}"{}}})", rank > 0 ? "," : "", rank, name,
                          rank, fields);
    }
    return "[" + list + "]";
  }

  static std::string line(const std::string& event, int step, const std::string& fields) {
    return fmt::format("{{\"event\":\"{}\",\"seconds\":{},\"step\":{},{}}}\n", event, step * 0.5,
                       step, fields);
  }

  std::string start(int step = 0) const {
    return line("start", step,
                fmt::format(R"("mode":"sync","paced":{0},"total_steps":200,"unix_time":1.7e9,)"
                            R"("workers":{1},"servers":{1},"settings":{{"network":"{2}, 5 )"
                            R"(parameters","each worker":"{3}","{4}":"/data/{4}"}})",
                            paced, members(""), network, devices, name));
  }

  std::string placement() const {
    return line("placement", 0,
                fmt::format(R"("keys_total":7,"servers":{},"keys":[{{"name":"{}.weight",)"
                            R"("bytes":8000,"bytes_by_server":[6000,2000]}}])",
                            members(R"(,"bytes":5000,"chunks":3)"), name));
  }

  std::string train(int step, const std::string& loss = "0.5") const {
    return line("train", step,
                fmt::format(R"("epoch":0,"batch":1,"lr":0.125,"samples_per_sec":{},"samples":64,)"
                            R"("accuracy":0.25,"loss":{},"{}":3)",
                            rate, loss, name));
  }

  std::string account(int step, int compute = 30, int decode = 20) const {
    return line(
        "account", step,
        fmt::format(
            R"("samples_per_sec":{},"workers":{},"servers":{},"links":{})", rate,
            members(fmt::format(R"(,"steps":100,"samples":6400,"bytes_sent":11,"by_cause":)"
                                R"({{"compute":{},"decode":{}}})",
                                compute, decode)),
            members(R"(,"busy":0.25)"),
            members(R"(,"bytes_sent_per_step":102200000,"busy":0.93,"bits_per_sec":9.4e8)")));
  }

  std::string verdict(int step) const {
    return line(
        "verdict", step,
        fmt::format(
            R"("bottleneck":"decode","samples_per_sec":{0},"notes":["{1}"],"findings":[{{)"
            R"("cause":"decode","workers":[{2}],"headline":"Devices are idle on {1}.",)"
            R"("evidence":"{1} has few `num_workers`.","remedies":[{{"text":"Pack {1} with `paceline pack`.",)"
            R"("expected_samples_per_sec":900}}]}}])",
            rate, name, workers * 2 / 3));
  }

  std::string lines() const {
    const std::string text = fmt::format(R"("text":"saved {}")", name);
    return start() + placement() + train(20) + train(40) + line("checkpoint", 40, text) +
           line("skipped", 41, fmt::format(R"("place":"{0}","reason":"{0}","samples":1)", name)) +
           line("membership", 50, fmt::format(R"("workers":{},"text":"lost {}")", workers, name)) +
           line("validation", 100, R"("epoch":0,"samples":9,"accuracy":0.875,"loss":0.25)") +
           account(100) + verdict(100);
  }
};

}  // namespace paceline::test
