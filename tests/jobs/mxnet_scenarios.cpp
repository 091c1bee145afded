#include "tests/jobs/mxnet_scenarios.h"

#include <numeric>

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

using Ids = std::vector<std::int64_t>;

Ids ids_below(std::uint64_t count) {
  Ids ids(count);
  std::iota(ids.begin(), ids.end(), 0);
  return ids;
}

// A row-sparse key that starts at 1, and what each of its rows must hold.
class SparseKey {
 public:
  SparseKey(KVStore& store, int number, const Shape& shape, DType type, Device* device)
      : store_(&store), key_(number), shape_(shape), type_(type), device_(device) {
    ProbeTensor ones(element_count(shape), 1, type, device);
    const Ids all = ids_below(shape[0]);
    store.init_tables(std::array{row_sparse_key(key_, shape, {all, ones.view()})});
  }

  // Worker r pushes r + 1 in the rows `rows_of(r)`.
  template <typename RowsOf>
  void round(RowsOf rows_of) {
    const Ids own = rows_of(store_->rank());
    ProbeTensor values(own.size() * shape_[1], static_cast<float>(store_->rank() + 1), type_,
                       device_);
    if (store_->type().async) store_->barrier();
    store_->push_rows(std::array{RowPush{store_->table(key_), {{own, values.view()}}}});
    if (store_->type().async) store_->barrier();
    for (int rank = 0; rank < store_->num_workers(); ++rank) {
      for (const std::int64_t row : rows_of(rank)) expected_[row] += 2.0 * (rank + 1);
    }
  }

  void require(const Ids& ids) const {
    ProbeTensor pulled(element_count(shape_), -1, type_, device_);
    store_->row_sparse_pull(key_, pulled.view(), ids);
    std::vector<double> rows(shape_[0]);
    for (const std::int64_t id : ids) rows[id] = expected_[id];
    pulled.require_rows(rows, key_);
  }

 private:
  KVStore* store_;
  Key key_;
  Shape shape_;
  DType type_;
  Device* device_;
  std::vector<double> expected_ = std::vector<double>(shape_[0], 1);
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

void expect_row_sparse_rounds(KVStore& store, Device* device, int rounds) {
  store.set_optimizer({.learning_rate = -1, .rescale = 2});
  Random own(store.rank());
  // As many as there are rows, so some repeat and some are missing.
  const auto draw_ids = [&](std::uint64_t rows) {
    Ids ids(rows);
    for (std::int64_t& id : ids) id = static_cast<std::int64_t>(own.below(rows));
    return ids;
  };
  Random shared(123);
  Ids chosen = ids_below(1200);
  std::erase_if(chosen, [&](std::int64_t) { return shared.uniform() >= 0.3; });
  const auto share_of_chosen = [&](int rank) {
    Ids ids;
    for (std::size_t i = 0; i < chosen.size(); i += 2 * static_cast<std::size_t>(rank + 1))
      ids.push_back(chosen[i]);
    return ids;
  };
  const auto no_rows = [](int) { return Ids(); };

  for (const int number : {9, 10, 11, 12, 13, 14, 97, 98}) {
    const bool big = number > 14;
    const Shape shape = big ? Shape{1200, 1200} : Shape{2, 3};
    SparseKey key(store, number, shape, number % 2 == 0 ? DType::kFloat16 : DType::kFloat32,
                  device);
    key.round(no_rows);
    key.require(ids_below(shape[0]));
    key.require({});
    for (int round = 0; round < rounds; ++round) {
      key.round([&](int rank) { return big ? share_of_chosen(rank) : Ids{rank % 2}; });
      key.require(draw_ids(shape[0]));
    }
  }
}

void expect_one_row_sparse_sgd_step(KVStore& store) {
  const Ids all = ids_below(2);
  ProbeTensor weights(20, 1);
  ProbeTensor gradient(20, static_cast<float>(store.rank() + 1));
  const Table table =
      store.init_tables(std::array{row_sparse_key("x", {2, 10}, {all, weights.view()})}).front();
  store.set_optimizer({.learning_rate = 1});
  store.push_rows(std::array{RowPush{table, {{all, gradient.view()}}}});
  if (store.type().async) store.barrier();
  store.row_sparse_pull("x", weights.view(), all);
  const double n = store.num_workers();
  weights.require(1 - n * (n + 1) / 2, "x");
}

}  // namespace paceline::test
