// Logistic regression on made-up samples. Each worker computes the gradient of its share of a
// batch, and the servers average those and run SGD. Any number of workers follows the same path.
//
//   paceline launch -n 2 build/logistic_regression

#include <paceline/kvstore.h>
#include <paceline/program.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <random>
#include <span>
#include <vector>

namespace {

using Clock = std::chrono::steady_clock;

constexpr int kFeatures = 32;  // the last is always 1, so its weight is the bias
constexpr std::uint64_t kBatch = 128;
constexpr std::uint64_t kSteps = 200;
constexpr std::uint64_t kHeldOut = 2000;

struct Sample {
  std::array<float, kFeatures> features{};
  bool label = false;
};

// Stands for reading a data set. The label is the side of a fixed plane, with a little noise.
Sample load(std::uint64_t index) {
  std::mt19937_64 random(index);
  std::normal_distribution<float> normal;
  Sample sample;
  std::ranges::generate(sample.features, [&] { return normal(random); });
  sample.features.back() = 1;
  float side = 0.2F * normal(random);
  for (int i = 0; i < kFeatures; ++i) side += std::sin(static_cast<float>(i)) * sample.features[i];
  sample.label = side > 0;
  return sample;
}

// Sums over some samples.
struct Totals {
  std::uint64_t samples = 0;
  double loss = 0;
  double correct = 0;
  std::array<double, kFeatures> gradient{};

  std::vector<paceline::Metric> metrics() const {
    return {{"cross-entropy", loss}, {"accuracy", correct}};
  }
};

// Over this worker's share of the `count` samples from `first`.
Totals evaluate(const paceline::KVStore& store, std::span<const float> weights, std::uint64_t first,
                std::uint64_t count) {
  Totals totals;
  for (std::uint64_t i = store.rank(); i < count; i += store.num_workers()) {
    const Sample sample = load(first + i);
    const double logit =
        std::inner_product(weights.begin(), weights.end(), sample.features.begin(), 0.0);
    const double margin = sample.label ? logit : -logit;
    ++totals.samples;
    totals.loss += std::max(-margin, 0.0) + std::log1p(std::exp(-std::abs(margin)));
    totals.correct += margin > 0 ? 1 : 0;
    const double error = 1 / (1 + std::exp(-logit)) - (sample.label ? 1 : 0);
    for (int j = 0; j < kFeatures; ++j) totals.gradient[j] += error * sample.features[j];
  }
  return totals;
}

int train() {
  constexpr float kRate = 0.2F;
  auto store = paceline::KVStore::create();
  // Memory from the store is exchanged without a copy. A std::vector<float> would do too.
  const std::span<float> weights = store.allocate(kFeatures);
  const std::span<float> gradient = store.allocate(kFeatures);
  store.broadcast("weights", weights, weights);
  // A round sums the workers' gradients, and `rescale` makes that the mean over the batch.
  store.set_optimizer({.rule = paceline::UpdateRule::kSgd,
                       .learning_rate = kRate,
                       .momentum = 0.9F,
                       .rescale = 1.0F / kBatch});
  store.describe({.total_steps = kSteps, .log_every = 50});

  for (std::uint64_t step = 0; step < kSteps; ++step) {
    const Clock::time_point start = Clock::now();
    const Totals totals = evaluate(store, weights, step * kBatch, kBatch);
    std::ranges::copy(totals.gradient, gradient.begin());
    store.pushpull("weights", gradient, weights).wait();
    // Reports are optional. They give the job its log, its summary and its curves.
    store.report(paceline::StepReport{.step = step,
                                      .samples = totals.samples,
                                      .duration = Clock::now() - start,
                                      .learning_rate = kRate,
                                      .metrics = totals.metrics()});
  }

  const Totals held_out = evaluate(store, weights, kSteps * kBatch, kHeldOut);
  store.report(
      paceline::ValidationReport{.samples = held_out.samples, .metrics = held_out.metrics()});
  store.close();
  return 0;
}

}  // namespace

// run_program turns an exception into the message and the exit status that the launcher expects.
int main() { return paceline::run_program(train); }
