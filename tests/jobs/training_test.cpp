#include <fmt/core.h>

#include <cmath>
#include <csignal>
#include <regex>
#include <thread>

#include "tests/jobs/runs.h"
#include "tests/support/catch.h"
#include "tests/support/sanitizer.h"
#include "tests/support/toy_data.h"

namespace paceline::test {
namespace {

const std::filesystem::path kFashionMnist = "/usr/share/datasets/fashion-mnist";

TEST_CASE("workers and devices and servers do not change the answer", "[slow]") {
  Runs runs;
  // Not a multiple of the batch, so that every epoch ends with uneven slices.
  const auto data = write_toy_idx(runs.folder(), 1003);
  const auto train = [&](int workers, int devices, int servers, int steps) {
    return runs.train(fmt::format("-n {} -s {}", workers, servers), data,
                      words(fmt::format("--network mlp --lr 0.01 --max-steps {} --batch-size {} "
                                        "--cpu-devices {}",
                                        steps, 64 / workers, devices)));
  };
  const std::vector<float> alone = train(1, 1, 1, 50).weights();
  CHECK(relative_error(train(1, 1, 1, 49).weights(), alone) > 1e-4);
  for (const auto& [workers, devices] : {std::pair{1, 1}, {1, 4}, {2, 2}, {4, 1}}) {
    for (int servers = 1; servers <= 3; ++servers) {
      CAPTURE(workers, devices, servers);
      const Run run = train(workers, devices, servers, 50);
      CHECK(relative_error(run.weights(), alone) <= 1e-5);
      CHECK_THAT(run.output, Says(fmt::format("{} per device, {} per worker, 64 over the job",
                                              64 / workers / devices, 64 / workers)));
    }
  }
}

TEST_CASE("two sync runs give equal bytes whatever the timing and decoders and transport") {
  Runs runs;
  const auto data = write_toy_recordio(runs.folder(), 101);
  const std::string flags =
      "--network convnet --image-shape 3,16,16 --batch-size 8 --cpu-devices 2 "
      "--num-epochs 4 --disp-batches 1 ";
  const Run calm = runs.train("-n 3 -s 1", data, words(flags + "--data-nthreads 1"));
  Process job(
      runs.train_command("-n 3 -s 3", data, words(flags + "--data-nthreads 5 --transport tcp")));
  job.await_output("each worker");
  Random random(1);
  std::optional<Finished> finished;
  for (int stalls = 0; stalls < 100'000 && !(finished = job.poll()); ++stalls) {
    const auto members = job.members();
    if (members.empty()) continue;
    const pid_t pid =
        std::next(members.begin(), static_cast<int>(random.below(members.size())))->second;
    ::kill(pid, SIGSTOP);
    std::this_thread::sleep_for(std::chrono::milliseconds(random.below(10)));
    ::kill(pid, SIGCONT);
  }
  REQUIRE(finished);
  CHECK((runs.collect(*finished).model_bytes() == calm.model_bytes()));
}

TEST_CASE("any size of data set ends cleanly and a short batch weighs what it holds", "[slow]") {
  Runs runs;
  // With 3 workers of 4: one sample, too few to go round, a batch less and plus one, and a prime.
  const int size = GENERATE(1, 2, 11, 13, 37);
  const int epochs = GENERATE(1, 4);
  CAPTURE(size, epochs);
  const auto data = write_toy_recordio(runs.folder(), size);
  const std::string flags = fmt::format(
      "--network mlp --image-shape 3,8,8 --num-classes 4 --lr 0.01 --num-epochs {} ", epochs);
  const Run job = runs.train("-n 3 -s 2", data, words(flags + "--batch-size 4"));
  CHECK(job.number("/steps") == epochs * std::ceil(size / 12.0));
  CHECK(job.number("/samples") == epochs * size);
  const Run alone = runs.train("", data, words(flags + "--batch-size 12"));
  CHECK(relative_error(job.weights(), alone.weights()) <= 1e-5);
  const Run async = runs.train("-n 3", data, words(flags + "--batch-size 4 --kv-store dist_async"));
  CHECK(async.number("/steps") == epochs * std::ceil(size / 4.0));
  CHECK(async.series("epoch", "samples") == std::vector<double>(epochs, size));
}

TEST_CASE("every store learns and its servers apply one update for each step", "[slow]") {
  const auto [job, store] =
      GENERATE(table<std::string, std::string>({{"", "local"},
                                                {"", "device"},
                                                {"-n 1", "local"},
                                                {"-n 1", "dist_sync"},
                                                {"-n 1", "dist_async"},
                                                {"-n 2", "dist_sync"},
                                                {"-n 2", "dist_device_sync"},
                                                {"-n 2", "dist_async"},
                                                {"-n 2", "dist_device_async"}}));
  CAPTURE(job, store);
  Runs runs;
  const Run run = runs.train(job, write_toy_idx(runs.folder(), 640),
                             words("--batch-size 16 --cpu-devices 2 --num-epochs 2 --kv-store",
                                   {store, "--data-val", write_toy_idx(runs.folder(), 200)}));
  CHECK(run.number("/val_accuracy") > 0.95);
  CHECK(run.number("/samples") == 1280);
  CHECK(run.number("/shards/0/fewest_updates") == run.number("/steps"));
  CHECK(run.number("/shards/0/most_updates") == run.number("/steps"));
}

TEST_CASE("a rate of zero from step k freezes every shard at exactly k", "[slow]") {
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), 160);
  const auto train = [&](const std::string& more) {
    return runs.train(
        "-n 2 -s 3", data,
        words("--network mlp --batch-size 8 --mom 0 --lr-step-epochs 0.7 --lr-factor 0 "
              "--disp-batches 1 " +
              more));
  };
  const Run frozen = train("--max-steps 15");
  CHECK((frozen.weights() == train("--max-steps 7").weights()));
  CHECK((frozen.weights() != train("--max-steps 6").weights()));
  CHECK(frozen.count("Update[8]: Change learning rate to 0.00000e+00\n") == 1);
  CHECK(frozen.series("train", "lr") ==
        train("--max-steps 15 --cpu-devices 4").series("train", "lr"));
}

TEST_CASE("the schedule follows the samples of the whole job in async mode too") {
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), 160);
  const std::string flags =
      "--network mlp --batch-size 8 --lr 0.003 --num-epochs 2 --disp-batches 1 --kv-store ";
  std::vector<double> rates =
      runs.train("-n 3", data, words(flags + "dist_async")).series("train", "lr");
  std::ranges::sort(rates, std::greater());
  CHECK(rates == runs.train("", data, words(flags + "local")).series("train", "lr"));
}

TEST_CASE("validation counts each image once and the saved model reproduces it", "[slow]") {
  Runs runs;
  // Sorted by class, so each worker validates on a different distribution.
  const auto validation = write_toy_idx(runs.folder(), 101);
  const auto data = write_toy_idx(runs.folder(), 60);
  const Run trained =
      runs.train("-n 3", data,
                 words("--batch-size 4 --max-steps 4 --lr 0.002 --kv-store",
                       {GENERATE("dist_sync", "dist_async"), "--data-val", validation}));
  CHECK(trained.number("/val_accuracy") > 0);
  CHECK(trained.number("/val_accuracy") < 1);
  for (const int workers : {1, 2, 3, 7}) {
    const Run run =
        runs.train(fmt::format("-n {} -s 1", workers), data,
                   words("--batch-size 6 --num-epochs 0 --data-val",
                         {validation, "--init-from", trained.directory / "model.safetensors"}));
    CHECK(run.number("/val_samples") == 101);
    CHECK(run.number("/val_accuracy") == trained.number("/val_accuracy"));
    CHECK(run.number("/val_loss") == Approx(trained.number("/val_loss")).epsilon(1e-5));
    CHECK(run.count("Validation-accuracy=") == 1);
  }
}

TEST_CASE("the log has MXNet's lines once for the whole job") {
  Runs runs;
  const auto data = write_toy_idx(runs.folder(), 100);
  const Run run = runs.train("-n 2 --print-placement", data,
                             words("--network mlp --batch-size 10 --num-epochs 1 --disp-batches 2 "
                                   "--top-k 2 --data-val",
                                   {data}));
  const std::string value = R"(=\d+\.\d{6})";
  const std::string speed = R"(\tSpeed: \d+\.\d\d samples/sec\taccuracy)" + value +
                            R"(\ttop_k_accuracy_2)" + value + R"(\tcross-entropy)" + value + "\n";
  const auto three = [&](const std::string& prefix) {
    return prefix + "accuracy" + value + "\n" + prefix + "top_k_accuracy_2" + value + "\n" +
           prefix + "cross-entropy" + value + "\n";
  };
  CAPTURE(run.output);
  CHECK(std::regex_search(
      run.output,
      std::regex(R"(\nEpoch\[0\] Batch \[0-2\])" + speed + R"(Epoch\[0\] Batch \[2-4\])" + speed +
                 three(R"(Epoch\[0\] Train-)") + R"(Epoch\[0\] Time cost=\d+\.\d{3}\n)" +
                 three(R"(Epoch\[0\] Validation-)") + "Saved checkpoint")));
  CHECK(std::regex_search(run.output,
                          std::regex(R"(fc1_weight +server 0: 65.5 kB +server 1: 8.2 kB)")));
  CHECK(run.count("\x1b") + run.count("\x01") == 0);
}

TEST_CASE("a benchmark needs no data and reports its speed") {
  Runs runs;
  const Run run =
      runs.launch("-n 2", words("paceline-worker --network lenet --benchmark 1 --max-steps 6"));
  REQUIRE(run.status == 0);
  CHECK(run.number("/samples") == 6 * 128);
  // The sum of the workers' rates times the mean of their steps, which is least if they are equal.
  CHECK(run.number("/samples_per_sec") * run.number("/step_ms") >= Approx(128'000));
  const Run alone =
      runs.launch("-n 1", words("paceline-worker --network mlp --benchmark 1 --max-steps 6"));
  CHECK(alone.number("/samples_per_sec") * alone.number("/step_ms") == Approx(64'000));
}

TEST_CASE("ResNet-50 learns from JPEGs at 224 pixels through two workers", "[slow]") {
  SKIP_UNDER_SANITIZER("it takes too long");
  Runs runs;
  const Run run =
      runs.train("-n 2 --keep-checkpoints 0", write_toy_recordio(runs.folder(), 8),
                 words("--network resnet50 --batch-size 4 --num-epochs 8 --augment none "
                       "--zero-init-residual --lr 0.01"));
  const std::vector<double> losses = run.series("epoch", "loss");
  CAPTURE(losses);
  CHECK(losses.back() < 0.8 * losses.front());
}

Run train_on_fashion_mnist(Runs& runs, const std::string& job, const std::string& flags) {
  return runs.train(job, kFashionMnist / "train-images-idx3-ubyte.gz",
                    words(flags, {"--data-val", kFashionMnist / "t10k-images-idx3-ubyte.gz"}));
}

TEST_CASE("convnet reaches 90 percent on Fashion-MNIST with two workers and two servers",
          "[slow]") {
  SKIP_UNDER_SANITIZER("it takes too long");
  if (!std::filesystem::exists(kFashionMnist)) SKIP_TEST("dataset-fashion-mnist is not installed");
  Runs runs;
  const Run run = train_on_fashion_mnist(runs, "-n 2 -s 2", "--num-epochs 2");
  CHECK(run.number("/val_samples") == 10'000);
  CHECK(run.number("/val_accuracy") >= 0.9);
}

}  // namespace
}  // namespace paceline::test
