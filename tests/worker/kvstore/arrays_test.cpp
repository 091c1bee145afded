#include <cmath>
#include <vector>

#include "common/tensor/safetensors.h"
#include "tests/support/catch.h"
#include "tests/support/temp_dir.h"
#include "tests/worker/kvstore/pulled.h"

namespace paceline {
namespace {

constexpr std::size_t kArrayLength = 40'000;  // several chunks

std::vector<float> array_of(float value) { return std::vector<float>(kArrayLength, value); }

std::vector<float> inspected(KVStore& store, const Key& key, KeyArray array) {
  std::vector<float> values = array_of(-1);
  store.inspect(key, array, values).wait();
  return values;
}

TEST_CASE("PyTorch's Adam decays the gradient and adds epsilon after the bias correction") {
  KVStore store({.type = "local"});
  const std::vector<float> ones = array_of(1);
  store.init("w", ones);
  store.set_optimizer(
      {.rule = UpdateRule::kTorchAdam, .learning_rate = 0.5F, .weight_decay = 2, .epsilon = 1});
  store.push("w", ones);
  CHECK(pulled(store, "w", kArrayLength).back() == Approx(1 - 0.5 * 3 / (3 + 1)));
}

TEST_CASE("a key that is given another's arrays goes on as that does") {
  KVStore store({.type = "local", .wire_type = GENERATE(DType::kFloat32, DType::kBFloat16)});
  const UpdateRule rule = GENERATE(UpdateRule::kNag, UpdateRule::kTorchAdam);
  const std::vector<float> gradient = array_of(0.3F);
  store.init("original", gradient);
  store.init("copy", gradient);
  store.push("copy", gradient, {.optimizer = Optimizer{.rule = UpdateRule::kAdamW}});
  CHECK(inspected(store, "original", KeyArray::kSecondMoment) == array_of(0));
  store.set_optimizer({.rule = rule, .learning_rate = 0.1F, .momentum = 0.9F, .weight_decay = 1});
  for (int step = 0; step < 3; ++step) store.push("original", gradient);
  CHECK(inspected(store, "original", KeyArray::kUpdates) == array_of(3));
  for (const KeyArray array :
       {KeyArray::kFirstMoment, KeyArray::kUpdates, KeyArray::kValues, KeyArray::kSecondMoment}) {
    const std::vector<float> values = inspected(store, "original", array);
    store.overwrite("copy", array, values, rule).wait();
  }
  for (const char* key : {"original", "copy"}) store.push(key, gradient);
  CHECK(inspected(store, "copy", KeyArray::kValues) ==
        inspected(store, "original", KeyArray::kValues));
}

TEST_CASE("state that no optimizer could have left is refused") {
  KVStore store({.type = "local"});
  const std::vector<float> bad = array_of(GENERATE(-1.0F, NAN, INFINITY));
  const KeyArray array = GENERATE(KeyArray::kSecondMoment, KeyArray::kUpdates);
  store.init("w", bad);
  CHECK_THROWS_WITH(store.overwrite("w", array, bad), Says("a rule that keeps none"));
  CHECK_THROWS_WITH(store.overwrite("w", array, bad, UpdateRule::kAdamW).wait(),
                    Says("state for key 'w'"));
}

TEST_CASE("the model file has overwritten values and only the counter of an unsaved key") {
  const test::TempDir folder;
  KVStore store({.type = "local", .run_directory = folder.path()});
  const std::vector<float> first = array_of(1);
  const std::vector<float> last = array_of(2);
  store.init(std::vector<KeyInit>{{.key = "hidden", .value = first, .saved = false},
                                  {.key = "c", .value = first, .counter_name = "n", .saved = false},
                                  {.key = "w", .value = first}});
  store.overwrite("w", KeyArray::kValues, last);
  store.close();
  const SafetensorsReader file(folder / "model.safetensors");
  CHECK(file.read_floats("w") == last);
  CHECK(file.find("n")->dtype == "I64");
  CHECK_FALSE(file.find("hidden"));
  CHECK_FALSE(file.find("c"));
}

}  // namespace
}  // namespace paceline
