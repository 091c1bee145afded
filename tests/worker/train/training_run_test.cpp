#include "worker/train/training_run.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <csignal>
#include <map>

#include "common/tensor/safetensors.h"
#include "tests/support/catch.h"
#include "tests/support/late_device.h"
#include "tests/support/temp_dir.h"
#include "tests/support/toy_data.h"
#include "tests/support/words.h"
#include "worker/nn/initializer.h"
#include "worker/train/config/loss_scale.h"
#include "worker/train/loop/validation.h"
#include "worker/train/model/model.h"

namespace paceline {
namespace {

using Tensors = std::map<std::string, std::vector<float>>;

struct Rig {
  test::TempDir folder;
  std::filesystem::path data = test::write_toy_idx(folder.path(), 25);
  std::filesystem::path model = folder / "model.safetensors";

  Tensors train(const std::string& line, const test::Words& more = {}, bool like_gpus = false) {
    test::Words words = test::words("--network convnet --batch-size 12 " + line, more);
    words.insert(words.end(), {"--data-train", data});
    const Flags flags = *parse_flags(words);
    std::vector<std::unique_ptr<Device>> devices;
    KVStore store({.type = flags.kv_store, .run_directory = folder.path()});
    run_training(flags, store, [&](int /*threads*/) {
      std::vector<Device*> made;
      for (int index = 0; index < flags.cpu_devices; ++index) {
        devices.push_back(like_gpus ? test::make_late_device(index, false)
                                    : make_cpu_device({index}));
        made.push_back(devices.back().get());
      }
      return made;
    });
    const SafetensorsReader file(model);
    Tensors tensors;
    for (const TensorHeader& tensor : file.tensors()) {
      if (tensor.dtype == "F32") tensors[tensor.name] = file.read_floats(tensor.name);
    }
    return tensors;
  }
};

TEST_CASE("late streams and separate memory change no bit in either local store") {
  Rig rig;
  // Each epoch's last step has one sample, so some devices idle.
  const std::string run = std::string("--num-epochs 2 --cpu-devices ") + GENERATE("1", "3");
  const Tensors plain = rig.train(run + " --kv-store local");
  CHECK((plain != rig.train(run + " --max-steps 5")));
  CHECK((plain == rig.train(run + " --kv-store device")));
  CHECK((plain == rig.train(run + " --kv-store local", {}, true)));
  CHECK((plain == rig.train(run + " --kv-store device", {}, true)));
}

TEST_CASE("late streams and separate memory change no bit of local steps") {
  Rig rig;
  const std::string plain = "--num-epochs 3 --cpu-devices 2";
  const std::string run = plain + " --local-steps 3 --wire-dtype int8";
  const Tensors prompt = rig.train(run);
  CHECK((prompt != rig.train(plain)));
  CHECK((prompt == rig.train(run, {}, true)));
  CHECK((prompt == rig.train(run + " --loss-scale 1024", {}, true)));
}

TEST_CASE("a loss scale that does not overflow changes no bit") {
  Rig rig;
  const std::string run =
      std::string("--num-epochs 2 --cpu-devices 2 --kv-store ") + GENERATE("local", "nccl");
  CHECK((rig.train(run) == rig.train(run + " --loss-scale 1024", {}, true)));
}

TEST_CASE("clipping bounds a step alike in either local store and under a loss scale") {
  Rig rig;
  const std::string run = "--mom 0 --wd 0 --lr 1 --lr-schedule constant --cpu-devices 2 ";
  const Tensors first = rig.train(run + "--max-steps 1 --clip-grad-norm 0.01 --kv-store local");
  const Tensors further = rig.train(run + "--max-steps 1 --clip-grad-norm 0.03 --kv-store local");
  double squares = 0;
  for (const auto& [name, values] : first) {
    for (std::size_t i = 0; i < values.size(); ++i) {
      squares += std::pow(values[i] - further.at(name)[i], 2);
    }
  }
  CHECK(std::sqrt(squares) == Approx(0.02).epsilon(1e-3));

  const std::string longer = "--num-epochs 2 --cpu-devices 2 --optimizer adamw";
  const Tensors clipped = rig.train(longer + " --clip-grad-norm 0.01 --kv-store local");
  CHECK((clipped != rig.train(longer)));
  CHECK((clipped == rig.train(longer + " --clip-grad-norm 0.01 --loss-scale 1024", {}, true)));
  CHECK((rig.train(longer) == rig.train(longer + " --clip-grad-norm 1e9")));
}

TEST_CASE("a stop that comes before validation's first batch finishes no pass") {
  const test::TempDir folder;
  const Flags flags = *parse_flags(test::words("--benchmark --network mlp --batch-size 2"));
  const Settings settings = choose_settings(flags, {});
  const Graph graph = build_network(settings.network);
  const auto device = make_cpu_device({});
  KVStore store({.type = "local", .run_directory = folder.path()});
  Model model(graph, flags, settings, std::array{device.get()}, store);
  model.initialize(std::vector<float>(graph.parameter_floats()));
  const auto feed =
      make_synthetic_feed({.shape = graph.input(), .batch = 2}, graph.classes(), 0, *device);
  CHECK(score_validation(model, *feed, {0, 7}, 2, store).value().samples == 7);
  REQUIRE(store.begin_step(0));
  store.request_stop(SIGTERM);
  REQUIRE(store.stop_requested());
  CHECK_FALSE(score_validation(model, *feed, {0, 7}, 2, store).has_value());
  store.abort("the test is over");
}

// How two steps change the weights, if each asks for `share` samples and gets passes of these
// sizes.
std::vector<float> step_in_passes(const std::string& line, const std::vector<int>& passes,
                                  int share) {
  const Flags flags = *parse_flags(test::words("--benchmark --batch-size 12 " + line));
  const Settings settings = choose_settings(flags, {});
  const Graph graph = build_network(settings.network);
  const std::size_t size = graph.input().size();
  Random random(0);
  std::vector<std::uint8_t> images(settings.batch * size);
  std::ranges::generate(images, [&] { return static_cast<std::uint8_t>(random.bits()); });
  std::vector<std::int32_t> labels(settings.batch);
  std::vector<std::uint64_t> seeds(settings.batch);
  std::ranges::generate(labels, [&] { return static_cast<std::int32_t>(random.below(10)); });
  std::ranges::generate(seeds, [&] { return random.bits(); });

  std::vector<std::unique_ptr<Device>> owners;
  std::vector<Device*> devices;
  for (int index = 0; index < flags.cpu_devices; ++index) {
    devices.push_back(owners.emplace_back(test::make_late_device(index, false)).get());
  }
  KVStore store({.type = "device"});
  Model model(graph, flags, settings, devices, store);
  std::vector<float> first(graph.parameter_floats());
  initialize_parameters(graph, {}, first);
  model.initialize(first);
  // Twice, so that what the first step sets aside would show in the second.
  for (std::uint64_t step = 0; step < 2; ++step) {
    std::size_t at = 0;
    for (const int& count : passes) {
      model.upload({count, images.data() + at * size, labels.data() + at, seeds.data() + at});
      model.forward(
          {static_cast<std::uint64_t>(share), &count == &passes.front(), &count == &passes.back()});
      model.backward(step, 0.01);
      model.finish();
      at += count;
    }
  }
  model.wait_for_exchange();
  const std::vector<float> last = model.weights();
  std::vector<float> change;
  for (const Parameter& parameter : graph.parameters()) {
    for (std::size_t i = parameter.offset; i < parameter.offset + parameter.count; ++i) {
      change.push_back(last[i] - first[i]);
    }
  }
  return change;
}

bool nearly_equal(const std::vector<float>& got, const std::vector<float>& expected) {
  double error = 0;
  double size = 0;
  for (std::size_t i = 0; i < got.size(); ++i) {
    error += std::pow(got[i] - expected[i], 2);
    size += std::pow(expected[i], 2);
  }
  return size > 0 && error < 1e-7 * size;
}

TEST_CASE("a step in several passes moves the weights as one pass does") {
  const std::string mlp = std::string("--network mlp --image-shape 1,6,6 ") +
                          GENERATE("--cpu-devices 1", "--cpu-devices 3 --loss-scale 64");
  const std::vector<float> whole = step_in_passes(mlp, {12}, 12);
  CHECK(nearly_equal(step_in_passes(mlp, {6, 6}, 12), whole));
  CHECK(nearly_equal(step_in_passes(mlp, {1, 10, 1}, 12), whole));
  // Damaged samples leave passes short or empty.
  CHECK(nearly_equal(step_in_passes(mlp, {0, 7, 5, 0}, 20), whole));
  CHECK_FALSE(nearly_equal(step_in_passes(mlp, {6, 5}, 11), whole));
}

TEST_CASE("passes treat batch norm and dropout as devices do") {
  const std::string convnet = "--network convnet --image-shape 1,12,12 --dropout 0.3 ";
  const std::vector<float> passes = step_in_passes(convnet, {4, 4, 4}, 15);
  CHECK(nearly_equal(passes, step_in_passes(convnet + "--cpu-devices 3", {12}, 12)));
  CHECK_FALSE(nearly_equal(passes, step_in_passes(convnet, {12}, 12)));
}

TEST_CASE("the loss scale halves on overflow and doubles after a run of clean steps") {
  LossScale scale(4);
  const auto clean = [&](int steps) {
    while (steps-- > 0) scale.after_step(false);
    return scale.value();
  };
  CHECK(clean(LossScale::kStepsToGrow - 1) == 4);
  scale.after_step(true);
  CHECK(clean(LossScale::kStepsToGrow - 1) == 2);
  CHECK(clean(1) == 4);
  CHECK(clean(30 * LossScale::kStepsToGrow) == LossScale::kLargest);
  for (int i = 0; i < 24; ++i) scale.after_step(true);
  CHECK(scale.value() == 1);
  CHECK_THROWS_WITH(scale.after_step(true), Says("diverged"));
}

TEST_CASE("saved weights load back unchanged and only into their own network") {
  Rig rig;
  const Tensors trained = rig.train("--num-epochs 1");
  CHECK((rig.train("--max-steps 0 --seed 9 --init-from", {rig.model}) == trained));
  CHECK_THROWS_WITH(rig.train("--num-classes 7 --init-from", {rig.model}),
                    Says("has shape (4, 128) in the file and (7, 128) in the network"));
  CHECK_THROWS_WITH(rig.train("--network mlp --init-from", {rig.model}), Says("does not fit mlp"));
}

TEST_CASE("weight decay reaches batch norm unless it is turned off there") {
  Rig rig;
  const std::string step = "--network resnet18 --max-steps 1 --lr 0.01 ";
  const Tensors none = rig.train(step + "--wd 0");
  const Tensors all = rig.train(step + "--wd 1");
  const Tensors exempt = rig.train(step + "--wd 1 --no-wd-norm");
  // A scale starts at 1, so one step of decay takes exactly the rate off it.
  CHECK(all.at("bn1.weight")[0] == Approx(none.at("bn1.weight")[0] - 0.01F));
  CHECK((exempt.at("bn1.weight") == none.at("bn1.weight")));
  CHECK((exempt.at("conv1.weight") == all.at("conv1.weight")));
  CHECK((exempt.at("conv1.weight") != none.at("conv1.weight")));
}

TEST_CASE("each training flag changes the result") {
  Rig rig;
  std::vector<Tensors> results;
  for (const char* flag :
       {"", "--optimizer nag", "--optimizer adam", "--optimizer adamw", "--mom 0",
        "--label-smoothing 0.1", "--seed 1", "--initializer xavier", "--warmup-epochs 1",
        "--random-mirror 1", "--pad-size 2", "--rgb-std 99"}) {
    CAPTURE(flag);
    Tensors result = rig.train(std::string("--network mlp --num-epochs 1 ") + flag);
    CHECK(std::ranges::count(results, result) == 0);
    results.push_back(std::move(result));
  }
  const Tensors zeroed = rig.train("--network resnet18 --max-steps 0 --zero-init-residual");
  CHECK(zeroed.at("layer1.0.bn2.weight") == std::vector<float>(64, 0));
}

}  // namespace
}  // namespace paceline
