// Whole networks on one fixed, random batch, through the trainer's own feed, model and store.

#include <cmath>

#include "common/base/clock.h"
#include "common/base/error.h"
#include "worker/device/cpu/cpu_device.h"
#include "worker/nn/initializer.h"
#include "worker/selftest/check.h"
#include "worker/train/input/feed.h"
#include "worker/train/model/model.h"

namespace paceline::selftest {
namespace {

struct TrainingCase {
  std::string network;
  std::optional<int> layers;
  std::vector<double> shape;  // empty: the network's usual
  int batch = 0;              // on each device
  int steps = 0;
  std::string store = "device";
};

struct TrainingResult {
  std::vector<double> losses;
  double images_per_second = 0;  // over the later half of the steps
  float loss_scale = 1;
};

TrainingResult train(const std::vector<Device*>& devices, const TrainingCase& run, DType type) {
  Flags flags;
  flags.network = run.network;
  flags.num_layers = run.layers;
  flags.benchmark = true;
  flags.image_shape = run.shape;
  if (!run.shape.empty()) {
    flags.num_classes = 10;
    flags.optimizer = "adam";
  }
  flags.batch_size = run.batch * static_cast<int>(devices.size());
  flags.dtype = type;
  const Settings settings = choose_settings(flags, {});
  const Graph graph = build_network(settings.network);

  const std::unique_ptr<Feed> feed = make_synthetic_feed(
      {.shape = graph.input(), .batch = settings.batch}, graph.classes(), 0, *devices.front());
  std::vector<float> weights(graph.parameter_floats());
  initialize_parameters(graph, {}, weights);

  KVStore store({.type = run.store});
  Model model(graph, flags, settings, devices, store);
  TrainingResult result;
  try {
    model.initialize(weights);
    Time start;
    for (int step = 0; step <= run.steps; ++step) {
      feed->request(0, {0, static_cast<std::uint64_t>(settings.batch)});
      feed->take([&](const BatchView& batch) { model.upload(batch); });
      if (step < run.steps) model.forward({});
      if (step > 0) result.losses.push_back(model.finish().loss / settings.batch);
      if (step == run.steps / 2) start = Clock::now();
      if (step < run.steps) model.backward(step, 1e-3);
    }
    store.wait_all();
    const int timed = run.steps - run.steps / 2;
    result.images_per_second = settings.batch * timed / Seconds(Clock::now() - start).count();
  } catch (const std::exception& error) {
    abandon(store, error);
    throw;
  }
  result.loss_scale = model.loss_scale();
  return result;
}

Outcome learn(const std::vector<Device*>& devices, const TrainingCase& run, DType type) {
  const TrainingResult result = train(devices, run, type);
  // As many devices, because each has batch statistics of its own.
  std::vector<std::unique_ptr<Device>> owned;
  std::vector<Device*> references;
  while (owned.size() < devices.size()) {
    references.push_back(owned.emplace_back(make_cpu_device({})).get());
  }
  TrainingCase once = run;
  once.steps = 1;
  const double expected = train(references, once, DType::kFloat32).losses.front();
  const double first = result.losses.front();
  const double last = result.losses.back();
  const bool good = std::abs(first - expected) <= 0.05 * expected && last < 0.9 * first;
  return {good ? Outcome::kPassed : Outcome::kFailed,
          fmt::format("loss {:.4f} (CPU {:.4f}) to {:.4f} in {} steps{}", first, expected, last,
                      run.steps,
                      type == DType::kFloat16 ? fmt::format("; scale {}", result.loss_scale) : "")};
}

Outcome repeat(const std::vector<Device*>& devices, TrainingCase run, DType type) {
  run.steps = 6;
  const double once = train(devices, run, type).losses.back();
  const double again = train(devices, run, type).losses.back();
  return {once == again ? Outcome::kPassed : Outcome::kFailed,
          fmt::format("last loss {} and {}", once, again)};
}

Outcome measure(const std::vector<Device*>& devices, const TrainingCase& run, DType type) {
  const TrainingResult result = train(devices, run, type);
  return {std::isfinite(result.losses.back()) ? Outcome::kPassed : Outcome::kFailed,
          fmt::format("{:.1f} images/s; last loss {:.3f}", result.images_per_second,
                      result.losses.back())};
}

}  // namespace

void add_training_checks(const Options& options, std::vector<Check>& checks) {
  const auto add = [&](const char* group, const std::string& name, Tuning tuning, auto body,
                       const TrainingCase& run) {
    for (const DType type : options.types) {
      checks.push_back({group, type, name, [=](TestDevices& tested) {
                          const std::vector<Device*> devices = tested.open(tuning);
                          return devices.front()->operations().computes_in(type)
                                     ? body(devices, run, type)
                                     : unsupported(*devices.front(), type);
                        }});
    }
  };
  const TrainingCase resnet{"resnet", 8, {3, 12, 12}, 8, 30};
  add("train", "lenet, updated on the host", Tuning::kFastest, learn,
      {"lenet", {}, {1, 16, 16}, 8, 30, "local"});
  add("train", "resnet with 8 layers", Tuning::kFastest, learn, resnet);
  add("train", "resnet18", Tuning::kFastest, learn, {"resnet18", {}, {3, 48, 48}, 8, 16});
  add("train", "a deterministic run repeats", Tuning::kDeterministic, repeat, resnet);
  const bool on_gpus = !options.gpus.empty();
  const int batch = options.batch > 0 ? options.batch : on_gpus ? 64 : 4;
  for (const std::string& network : options.networks) {
    add("speed", fmt::format("{}, {} images on each device", network, batch), Tuning::kFastest,
        measure, {network, {}, {}, batch, on_gpus ? 30 : 4});
  }
}

}  // namespace paceline::selftest
