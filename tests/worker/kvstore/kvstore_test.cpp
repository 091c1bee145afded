#include "worker/kvstore/kvstore.h"

#include <array>
#include <cmath>
#include <cstdlib>
#include <limits>
#include <thread>

#include "common/base/random.h"
#include "common/tensor/safetensors.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/kvstore/pulled.h"

namespace paceline {
namespace {

using Floats = std::vector<float>;

static_assert(!std::is_convertible_v<Floats, Values>, "a temporary would dangle");
static_assert(!std::is_convertible_v<const Floats&, Outputs>);

TEST_CASE("store types are read in MXNet's spellings and no others") {
  const StoreType type = StoreType::parse("Dist_Async_Device");
  CHECK(type.name == "dist_async_device");
  CHECK((type.distributed && type.async && type.reduces_on_device));
  CHECK_FALSE(StoreType::parse("dist_sync").async);
  CHECK_FALSE(StoreType::parse("local").reduces_on_device);
  CHECK_THROWS_WITH(StoreType::parse("dist_synch"), Says("unknown store type 'dist_synch'"));
  CHECK_THROWS_WITH(KVStore({.type = "dist_sync"}), Says("paceline launch"));
  const MemberConfig job{.scheduler_host = "127.0.0.1", .workers = 2};
  CHECK(StoreType::choose("", job).name == "dist_device_sync");
  CHECK_THROWS_WITH(StoreType::choose("device", job), Says("each of the 2 workers"));
}

TEST_CASE("a copy that mpirun or srun has started trains alone only if it asks to") {
  const char* variable = GENERATE("OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID");
  ::setenv(variable, "1", 1);
  CHECK_THROWS_WITH(StoreType::choose("", {}), Says("each copy would train alone"));
  CHECK(StoreType::choose("device", {}).name == "device");
  CHECK(StoreType::choose("", {.scheduler_host = "127.0.0.1"}).distributed);
  ::unsetenv(variable);
}

TEST_CASE("a program that names no wire type takes the launcher's") {
  ::setenv("PACELINE_WIRE_DTYPE", "bfloat16", 1);
  KVStore store = KVStore::create("local");
  ::unsetenv("PACELINE_WIRE_DTYPE");
  const Floats values{257};
  store.init(0, values);
  store.push(0, values);
  CHECK(pulled(store, 0, 1) == Floats{256});
}

TEST_CASE("without an optimizer a pull returns the sum over devices") {
  KVStore store({.type = GENERATE("local", "device")});
  const Floats ones(40'000, 1);
  const Floats twos(40'000, 2);
  store.init(3, ones);
  store.init("three", twos);
  CHECK(pulled(store, 3, ones.size()) == ones);
  store.push(3, {ones, twos, twos});
  CHECK(pulled(store, "3", ones.size()) == Floats(ones.size(), 5));
  CHECK(pulled(store, "three", ones.size()) == twos);
}

TEST_CASE("four devices follow a double precision sum over ten rounds") {
  KVStore store({.type = GENERATE("local", "device")});
  store.set_optimizer({.learning_rate = -1, .rescale = 0.1F});
  Random random(1);
  for (const std::size_t count : {4 * 4, 100 * 100, 2000 * 2000}) {
    std::vector<Floats> parts(4, Floats(count));
    std::vector<double> expected(count);
    store.init(count, parts[0]);
    for (int round = 0; round < 10; ++round) {
      for (Floats& part : parts) {
        for (std::size_t i = 0; i < count; i += 1 + count / 5000) {
          expected[i] += 0.1 * (part[i] = static_cast<float>(random.uniform(-1, 1)));
        }
      }
      store.push(count, {parts[0], parts[1], parts[2], parts[3]}).wait();
    }
    const Floats got = pulled(store, count, count);
    double error = 0;
    double size = 0;
    for (std::size_t i = 0; i < count; ++i) {
      error += std::abs(got[i] - expected[i]);
      size += std::abs(expected[i]);
    }
    CHECK(error / size < 1e-6);
  }
}

TEST_CASE("calls on one key take effect in the order made whatever their priority") {
  KVStore store({.type = "local"});
  const Floats one{1};
  store.init("w", one);
  store.set_optimizer({.learning_rate = -1});
  std::vector<Floats> seen(100, Floats(1));
  for (int i = 0; i < 100; ++i) {
    store.push("w", one, {.priority = i});
    store.pull("w", seen[i], 2 * i);
  }
  store.wait_all();
  for (int i = 0; i < 100; ++i) CHECK(seen[i][0] == static_cast<float>(i + 2));
}

TEST_CASE("threads may share a store") {
  KVStore store({.type = "local"});
  const Floats one(100, 1);
  store.init(0, one);
  store.set_optimizer({.learning_rate = -1});
  std::vector<std::thread> threads(4);
  for (std::thread& thread : threads) {
    thread = std::thread([&] {
      for (int i = 0; i < 250; ++i) store.push(0, one);
    });
  }
  for (std::thread& thread : threads) thread.join();
  CHECK(pulled(store, 0, 100) == Floats(100, 1001));
}

TEST_CASE("a wrong argument is named and leaves the store working") {
  KVStore store({.type = "local"});
  Floats four(4, 1);
  Floats five(5);
  const Floats none;
  store.init("w", four);
  store.init("empty", none);
  CHECK_THROWS_WITH(store.init("w", four), Says("already initialised"));
  CHECK_THROWS_WITH(store.broadcast("w", four, four), Says("already initialised"));
  CHECK_THROWS_WITH(store.broadcast("new", four, five), Says("a tensor for it has 5"));
  CHECK_THROWS_WITH(store.init("\xff", four), Says("UTF-8"));
  CHECK_THROWS_WITH(store.init("big", {four.data(), 1ULL << 40}), Says("the limit is"));
  CHECK_THROWS_WITH(store.push("x", four), Says("'x' was never initialised"));
  CHECK_THROWS_WITH(store.push("w", five), Says("has 4 elements, but a tensor for it has 5"));
  CHECK_THROWS_WITH(store.push("w", {}), Says("no values"));
  CHECK_THROWS_WITH(store.push("w", four, {.weight = -1}), Says("weight -1"));
  CHECK_THROWS_WITH(store.pull("w", {}), Says("no output"));
  CHECK_THROWS_WITH(store.pushpull({{"w", four}, {"w", four}}), Says("twice"));
  CHECK_THROWS_WITH(store.set_optimizer({.learning_rate = NAN}), Says("finite"));
  store.push("empty", none).wait();
  store.init("new", five);
  store.pushpull_in_place("w", four, {.weight = 3}).wait();
  CHECK(four == Floats(4, 3));
  store.close();
  CHECK_THROWS_WITH(store.pull("w", four), Says("closed"));
}

TEST_CASE("after a failure every call and wait throws its cause") {
  KVStore store({.type = "local"});
  const Floats bad{std::numeric_limits<float>::infinity()};
  Floats value{1};
  store.init("w", value);
  store.set_optimizer({});
  CHECK_THROWS_WITH(store.pushpull("w", bad, value).wait(), Says("key 'w' in step 0"));
  CHECK(value == Floats{1});
  CHECK_THROWS_WITH(store.pull("w", value), Says("NaN"));
  CHECK_THROWS_WITH(store.barrier(), Says("NaN"));
  CHECK_THROWS_WITH(store.close(), Says("NaN"));
}

TEST_CASE("tensors on the host may start at any byte") {
  const DType type = GENERATE(DType::kFloat32, DType::kFloat16, DType::kBFloat16);
  const std::size_t offset = GENERATE(1, 2, 3);
  constexpr std::size_t kCount = 40'001;
  KVStore store({.type = GENERATE("local", "device")});
  // The servers would read such memory where it lies, if it were aligned.
  const std::span<std::byte> memory = std::as_writable_bytes(store.allocate(kCount + 1));
  const MutableTensorView tensor(&memory[offset], kCount, type);
  Floats values(kCount);
  for (std::size_t i = 0; i < kCount; ++i) values[i] = static_cast<float>(i % 61);
  narrow(values, type, tensor.data);
  store.init("w", tensor);
  CHECK(pulled(store, "w", kCount) == values);
  store.pushpull("w", {tensor, tensor}, tensor).wait();
  store.pushpull("w", tensor, tensor, {.weight = 2}).wait();
  Floats found(kCount);
  widen(tensor.data, type, found);
  for (float& value : values) value *= 4;
  CHECK(found == values);
}

TEST_CASE("a store that runs alone saves the tensors that it is given in place of its keys") {
  const test::TempDir directory;
  KVStore store({.run_directory = directory.path()});
  const Floats values(8 << 20, 1.5F);  // more than the scheduler keeps in memory
  store.init("key", std::span(values).first(1));
  store.describe({.model_json = "{}"});
  const auto bytes = [&] { return std::as_bytes(std::span(values)); };
  store.save_model(std::array{ModelTensor{"given", "F32", {values.size()}, bytes}});
  CHECK_FALSE(std::filesystem::exists(directory / "model.safetensors"));
  store.close();
  const SafetensorsReader file(directory / "model.safetensors");
  CHECK(file.tensors().size() == 1);
  CHECK((file.read_floats("given") == values));
  CHECK(std::filesystem::exists(directory / "model.json"));
}

TEST_CASE("closing saves every key in its file layout with its update count") {
  const test::TempDir folder;
  KVStore store({.type = "local", .run_directory = folder.path()});
  const Floats values{1, 2, 3, 4, 5, 6};
  const KeyInit key{"w", values, {{2, 3}, {1, 0}}, Optimizer{.learning_rate = -1}, "w.steps"};
  store.init({&key, 1});
  store.push("w", values);
  store.close();
  const SafetensorsReader file(folder / "model.safetensors");
  CHECK(file.find("w")->shape == Shape{3, 2});
  CHECK(file.read_floats("w") == Floats{2, 8, 4, 10, 6, 12});
  CHECK(file.find("w.steps")->dtype == "I64");
}

}  // namespace
}  // namespace paceline
