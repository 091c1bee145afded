#include "tests/jobs/mxnet_scenarios.h"

#include "common/base/random.h"
#include "tests/jobs/probe_tensor.h"

namespace paceline::test {
namespace {

constexpr std::uint64_t kSmall = std::uint64_t{2} * 3;
constexpr std::uint64_t kBig = std::uint64_t{1200} * 1200;

struct Tensors {
  std::vector<ProbeTensor> tensors;
  Outputs views;

  Tensors(std::uint64_t count, int value, DType type, std::span<Device* const> devices) {
    for (std::size_t i = 0; i < std::max<std::size_t>(devices.size(), 1); ++i) {
      tensors.emplace_back(count, value, type, devices.empty() ? nullptr : devices[i]);
    }
    for (ProbeTensor& tensor : tensors) views.push_back(tensor.view());
  }

  void require(double expected, const Key& key) const {
    for (const ProbeTensor& tensor : tensors) tensor.require(expected, key);
  }
};

}  // namespace

void expect_dense_rounds(KVStore& store, std::span<Device* const> devices, int rounds) {
  // MXNet's test optimizer: the weight grows by twice the sum.
  store.set_optimizer({.learning_rate = -1, .rescale = 2});
  const double n = store.num_workers();
  for (const int number : {3, 4, 5, 6, 7, 8, 9, 10, 99, 100}) {
    const Key key = std::to_string(number);
    const std::uint64_t count = number < 99 ? kSmall : kBig;
    const DType type = number % 2 == 0 && devices.empty() ? DType::kFloat16 : DType::kFloat32;
    store.init(key, ProbeTensor(count, 1, type).view());
    const Tensors pushed(count, store.rank() + 1, type, devices);
    // Each round expects another value, so one that is left over from the last cannot pass.
    const Tensors pulled(count, 0, type, devices);
    for (int round = 1; round <= rounds; ++round) {
      if (number % 10 == 0) {
        store.pushpull(key, pushed.views, pulled.views).wait();
      } else {
        store.push(key, pushed.views);
        store.pull(key, pulled.views).wait();
      }
      pulled.require(1 + n * (n + 1) * static_cast<double>(pushed.views.size()) * round, key);
    }
  }
}

void expect_initial_values(KVStore& store, Device& device) {
  for (int number = 200; number < 600; ++number) {
    const int place = number % 100;
    const bool big = number / 100 % 2 == 1;
    // A tenth of the big keys says as much as all, in a tenth of the memory.
    if (big && place % 10 != 3) continue;
    const DType type = place < 50 ? DType::kFloat32 : DType::kFloat16;
    Device* owner = number >= 400 ? &device : nullptr;
    // Only worker 0's value counts.
    const auto value = static_cast<float>(store.rank() == 0 ? place : -1);
    store.init(number, ProbeTensor(big ? kBig : kSmall, value, type, owner).view());
    ProbeTensor pulled(big ? kBig : kSmall, -2, type, owner);
    store.pull(number, pulled.view()).wait();
    pulled.require(place, number);
  }
}

void expect_sums_without_optimizer(KVStore& store, std::span<Device* const> devices) {
  const double n = store.num_workers();
  for (const std::uint64_t count : {kSmall, kBig}) {
    const Tensors copies(count, 0, DType::kFloat32, devices);
    store.broadcast(count, ProbeTensor(count, static_cast<float>(store.rank() + 1)).view(),
                    copies.views);
    copies.require(1, count);
    for (int round = 0; round < 3; ++round) {
      const Tensors values(count, store.rank() + 1, DType::kFloat32, devices);
      store.pushpull_in_place(count, values.views).wait();
      values.require(static_cast<double>(devices.size()) * n * (n + 1) / 2, count);
    }
  }
}

void expect_compressed_rounds(KVStore& store) {
  constexpr std::uint64_t kIrregular = std::uint64_t{1211} * 1211;
  store.set_optimizer({.learning_rate = -1, .rescale = 2});
  store.set_gradient_compression({"2bit", 0.5F});
  const auto n = static_cast<float>(store.num_workers());
  for (const auto& [number, count] : {std::pair{1000, kSmall}, {1200, kIrregular}, {1300, kBig}}) {
    ProbeTensor pulled(count, -1);
    for (const int start : {0, 1}) {
      store.init(number + start, ProbeTensor(count, static_cast<float>(start)).view());
      store.pull(number + start, pulled.view()).wait();
      pulled.require(start, number + start);
    }
    for (const auto& [pushed, expected] :
         {std::pair{0.0F, 0.0F}, {0.4F, 0}, {0.1F, n}, {0.2F, n}, {0.3F, 2 * n}, {0.5F, 3 * n}}) {
      store.pushpull(number, ProbeTensor(count, pushed).view(), pulled.view()).wait();
      pulled.require(expected, number);
    }

    std::vector<float> gradient(count);
    std::vector<float> residual(count);
    std::vector<float> expected(count);
    std::vector<float> got(count);
    store.init(number + 2, expected);
    Random random(123);
    for (int round = 0; round < 3; ++round) {
      for (std::uint64_t i = 0; i < count; ++i) {
        residual[i] += gradient[i] = static_cast<float>(random.uniform());
        if (residual[i] < 0.5F) continue;
        residual[i] -= 0.5F;
        expected[i] += n;
      }
      store.push(number + 2, gradient);
      store.pull(number + 2, got).wait();
      if (got != expected) fail("key {} is wrong after round {}", number + 2, round);
    }
  }
}

void expect_one_sgd_step(KVStore& store) {
  ProbeTensor weights(10, 1);
  ProbeTensor gradient(10, static_cast<float>(store.rank() + 1));
  store.init("x", weights.view());
  store.set_optimizer({.learning_rate = 1});
  store.pushpull("x", gradient.view(), weights.view()).wait();
  const double n = store.num_workers();
  weights.require(1 - n * (n + 1) / 2, "x");
}

}  // namespace paceline::test
