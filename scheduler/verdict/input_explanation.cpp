#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <functional>

#include "common/base/units.h"
#include "common/net/interfaces.h"
#include "scheduler/verdict/explanation.h"

namespace paceline::verdict {
namespace {

// A cache may take this share of the memory that is free.
constexpr double kCacheRoom = 0.8;
// A change must take a stage to this share of its time to be worth making.
constexpr double kWorthwhile = 0.85;
// Advice aims at this share of the devices' time, so that a slow batch does not stall them.
constexpr double kMargin = 0.9;

double usable_cores(const wire::InputAccount& loader) {
  return std::clamp(loader.cores(), 1U, std::max(loader.threads(), 1U));
}

class InputExplainer {
 public:
  InputExplainer(Bottleneck cause, const Facts& facts)
      : cause_(cause),
        facts_(facts),
        worst_(*std::ranges::max_element(facts.breakdown.workers, {},
                                         [&](const WorkerLoad& one) { return stage(one); })) {}

  Explanation explain() {
    result_.subject = !worst_.input                ? "input"
                      : cause_ == kRead            ? "data to be read"
                      : worst_.input->loader.raw() ? "images to be prepared"
                                                   : "images to be decoded";
    for (const WorkerLoad& worker : facts_.breakdown.workers) {
      if (&worker == &worst_ || is_short(worker)) result_.finding.workers.push_back(worker.rank);
    }
    if (!worst_.input) {
      explain_foreign_loader();
    } else if (cause_ == kRead) {
      explain_reads(*worst_.input);
    } else {
      explain_decoding(*worst_.input);
    }
    if (std::vector<int> others = result_.finding.workers; others.size() > 1) {
      std::erase(others, worst_.rank);
      result_.finding.evidence +=
          others.size() + 1 == facts_.breakdown.workers.size()
              ? " Every worker is short."
              : fmt::format(" Also short: {}.", name_members("worker", others, facts_.job.workers));
    }
    return result_;
  }

 private:
  double stage(const WorkerLoad& worker) const {
    if (!worker.input) return worker.parts[cause_];
    return cause_ == kRead ? worker.input->read : worker.input->decode;
  }

  bool is_short(const WorkerLoad& worker) const {
    return worker.parts[cause_] > 0.05 * worker.step || stage(worker) > kTooSlow * worker.devices();
  }

  std::string who() const { return name_members("Worker", {worst_.rank}, facts_.job.workers); }

  // What a batch may take. With no devices to keep up with, advice aims at twice the speed.
  double target() const {
    return facts_.job.loader_only ? stage(worst_) / 2 : std::max(kMargin * worst_.devices(), 1e-6);
  }

  std::string demand() const {
    if (facts_.job.loader_only || worst_.devices() <= 0) return "";
    return fmt::format("; its devices could take {}",
                       format_figure(worst_.batch / worst_.devices()));
  }

  // Of the processor time that an image takes now.
  double share_of(double cost, const InputLoad& input) const {
    return cost > 0 && cost * worst_.batch < input.working ? cost * worst_.batch / input.working
                                                           : 1;
  }

  // The workers whose machine is in the same `place`, itself included.
  template <typename Place = std::identity>
  double workers_beside(int rank, Place place = {}) const {
    const auto place_of = [&](int one) { return place(facts_.job.workers.at(one).machine); };
    return static_cast<double>(
        std::ranges::count(facts_.breakdown.workers, place_of(rank),
                           [&](const WorkerLoad& one) { return place_of(one.rank); }));
  }

  // If decoding took `share` of its processor time. Loaders that share cores all gain, but other
  // work on those cores stays as it is.
  double decode_time(const InputLoad& load, double share) const {
    const double alone = load.working / usable_cores(load.loader);
    if (alone <= 0 || alone >= load.decode) return load.decode * share;
    const double loaders =
        std::min(std::floor(load.decode / alone + 0.05), workers_beside(worst_.rank, kernel_of));
    return load.decode - std::min(loaders * alone, load.decode) * (1 - share);
  }

  // `input` gives a loader's time for a batch after the change, from what it is before.
  void offer(const char* change, double amount, std::string text,
             const std::function<double(const InputLoad&, double before)>& input) {
    Option option{change, amount, std::move(text), facts_.before};
    for (std::size_t i = 0; i < option.stages.workers.size(); ++i) {
      const std::optional<InputLoad>& load = facts_.breakdown.workers[i].input;
      double& time = option.stages.workers[i].input;
      time = load ? std::min(time, input(*load, time)) : 0;
    }
    result_.options.push_back(std::move(option));
  }

  void explain_foreign_loader() {
    result_.finding.evidence =
        fmt::format("{} waits {} a step for its batch.", who(), format_time(worst_.parts[cause_]));
    offer("loader", 0, "with " + facts_.phrase("loader"),
          [](const InputLoad&, double) { return 0; });
  }

  void explain_decoding(const InputLoad& input) {
    const wire::InputAccount& loader = input.loader;
    const double cores = usable_cores(loader);
    result_.finding.evidence =
        fmt::format("{} {} {} images/s on {}{}.", who(), loader.raw() ? "prepares" : "decodes",
                    format_figure(worst_.batch / input.decode),
                    format_count(static_cast<std::uint64_t>(cores), "core"), demand());
    if (const double got = input.working / cores / input.decode; got < 0.75) {
      result_.finding.evidence +=
          fmt::format(" Other work takes {} of those cores.", format_percent(1 - got));
    }
    const wire::InputTrial& trial = loader.trial();
    if (const double share = share_of(trial.packed_cost(), input);
        share < kWorthwhile && loader.cache_bytes() == 0) {
      offer("pack", trial.side(), "with " + facts_.phrase("pack", trial.side()),
            [&](const InputLoad& load, double before) {
              return std::max(decode_time(load, share), std::min(load.read, before));
            });
    }
    offer_cache(input);
    const double needed = std::ceil(input.working / target());
    const double wanted = std::max(needed, input.working / cores < target() ? cores : cores + 1);
    // A pool with no more threads than cores was sized by its user, or has just one.
    const bool fixed = loader.threads() <= loader.cores() && wanted > loader.threads();
    offer("cores", wanted,
          fmt::format("with {}{} free for decoding in each worker",
                      fixed ? facts_.phrase("threads", wanted) + " and " : "",
                      format_count(static_cast<std::uint64_t>(wanted), "core")),
          [&](const InputLoad& load, double before) {
            return std::max(load.working / wanted, std::min(load.read, before));
          });
  }

  void explain_reads(const InputLoad& input) {
    constexpr double kMostThreads = 1024;
    result_.finding.evidence =
        fmt::format("{} reads {} images/s ({}/s), and waits {} for each{}.", who(),
                    format_figure(worst_.batch / input.whole),
                    format_bytes(static_cast<std::uint64_t>(input.bytes / input.whole)),
                    format_time(input.blocked / worst_.batch), demand());
    const double needed = input.bytes / target();
    offer("storage", needed,
          fmt::format("with the data on a local disk that gives {}/s",
                      format_bytes(static_cast<std::uint64_t>(needed))),
          [&](const InputLoad& load, double) {
            return facts_.job.loader_only ? std::max(load.decode, target()) : load.decode;
          });
    offer_cache(input);
    const double threads = std::ceil((input.blocked + input.working) / target());
    if (threads > input.loader.threads() && threads <= kMostThreads) {
      offer("threads", threads,
            fmt::format("with {}, if the storage serves that many reads at once",
                        facts_.phrase("threads", threads)),
            [&](const InputLoad& load, double) {
              return std::max(load.decode, (load.blocked + load.working) / threads);
            });
    }
  }

  // Every worker meets all of the data in time, so each needs room for all of it.
  void offer_cache(const InputLoad& input) {
    const wire::InputTrial& trial = input.loader.trial();
    const double bytes = static_cast<double>(trial.cached_bytes()) *
                         static_cast<double>(input.loader.data_samples()) * 1.1;
    const auto has = static_cast<double>(input.loader.cache_bytes());
    const double share = share_of(trial.cached_cost(), input);
    if (bytes <= has || (cause_ == kDecode && share >= kWorthwhile)) return;
    for (const WorkerLoad& worker : facts_.breakdown.workers) {
      if (!worker.input || worker.input->loader.trial().side() == 0) continue;
      const std::uint64_t free = worker.input->loader.trial().free_bytes();
      if (bytes * workers_beside(worker.rank) <= kCacheRoom * static_cast<double>(free)) {
        continue;
      }
      result_.finding.evidence += fmt::format(
          " A cache would not hold the data: it takes {} for each worker, and {} has {} free.",
          format_bytes(static_cast<std::uint64_t>(bytes)), worker.host, format_bytes(free));
      return;
    }
    const double gigabytes = std::ceil(bytes / 1e8) / 10;
    offer("cache", gigabytes,
          fmt::format("with {}, once it has filled", facts_.phrase("cache", gigabytes)),
          [&](const InputLoad& load, double) { return decode_time(load, share); });
  }

  Bottleneck cause_;
  const Facts& facts_;
  const WorkerLoad& worst_;
  Explanation result_;
};

}  // namespace

Explanation explain_input(Bottleneck cause, const Facts& facts) {
  return InputExplainer(cause, facts).explain();
}

}  // namespace paceline::verdict
