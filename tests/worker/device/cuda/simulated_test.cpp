// The programs with the CUDA module's own code, on the simulation in simulation/.

#include <algorithm>

#include "tests/worker/device/cuda/simulated_runs.h"

namespace paceline::test {
namespace {

TEST_CASE("our own kernels match the CPU device in every type") {
  const Finished finished = selftest("--gpus 1 --only stream,layer");
  check_passes(finished);
  CHECK(finished.count(" 0 skipped") == 1);
}

TEST_CASE("GPUs reduce through NCCL and through copies when it is unusable") {
  if (!kHasNccl) SKIP_TEST("this build has no NCCL");
  const Finished nccl = selftest("--gpus 2,0,1 --only reduce --dtype float32");
  check_passes(nccl);
  CHECK(nccl.count(" 0 skipped") == 1);
  const Finished twice = selftest("--gpus 0 --only reduce --dtype bfloat16");
  check_passes(twice);
  CHECK(twice.count(" 0 skipped") == 1);
  const Finished broken = selftest("--gpus 0,1 --only NCCL,rounding --dtype float32", "nccl-drops");
  check_passes(broken);
  CHECK(broken.count(" 1 fell back") == 1);
  CHECK_THAT(broken.output,
             Says("peer copies instead of NCCL: a trial of NCCL gave gpu:0 a wrong sum"));
}

TEST_CASE("peer access that loses data is refused and can be switched off") {
  const std::string flags = "--gpus 0,1 --only NCCL,rounding --dtype float32";
  const Finished refused = selftest(flags, "broken-peers");
  CHECK(refused.status == 1);
  CHECK_THAT(refused.output,
             Says("a copy from gpu:0 to gpu:1 arrived wrong") && Says("PACELINE_PEER_ACCESS=0"));
  const Finished staged = selftest(flags, "broken-peers", "0");
  check_passes(staged);
  CHECK(staged.count("skipped  reduce") == 1);
}

TEST_CASE("the selftest trains and measures and skips a type that the card lacks", "[slow]") {
  const Finished finished =
      selftest("--gpus 0,1 --only lenet,repeats,speed --network mlp --batch-size 2", "turing");
  check_passes(finished);
  CHECK(finished.count("images/s") == 2);
  CHECK(finished.count("has no bfloat16") == 3);
}

TEST_CASE("the selftest goes on after a crash and after a fault on the GPU") {
  const auto [quirk, sign] = GENERATE(table<const char*, const char*>(
      {{"add-crashes", "crashed with SIGABRT"}, {"add-faults", "a simulated error"}}));
  const Finished finished = selftest("--gpus 1 --dtype float32 --only add,softmax", quirk);
  INFO(finished.output);
  CHECK(finished.status == 1);
  CHECK(finished.count("FAILED") == 2);
  CHECK(finished.count(sign) == 2);
  CHECK(finished.count("ok       layer  float32  softmax") == 2);
}

TEST_CASE("every store trains on GPUs as on CPU devices without allocating in a step") {
  Rig rig;
  const std::vector<float> expected = rig.train("", "--cpu-devices 3").weights();
  const auto [launch, flags] =
      GENERATE(table<const char*, const char*>({{"", "--gpus 0,1,2 --kv-store nccl"},
                                                {"", "--gpus 0,0,0 --kv-store device"},
                                                {"", "--gpus 3,1,2 --kv-store local"},
                                                {"-n 1 -s 2", "--gpus 0,1,2"},
                                                {"-n 1", "--gpus 0,1,2 --kv-store dist_sync"}}));
  CAPTURE(launch, flags);
  const Run run = rig.train(launch, flags, "frozen-memory");
  CHECK(relative_error(run.weights(), expected) < 1e-3);
  CHECK(run.count("warning") == run.count("holds the training images"));
}

TEST_CASE("synthetic batches are pinned on pages of their own") {
  const TempDir folder;
  Words command =
      words("--network mlp --benchmark 1 --max-steps 2 --gpus 0", {"--out", folder / "run"});
  command.insert(command.begin(), program("paceline-worker"));
  const Finished finished = simulate(command);
  INFO(finished.output);
  CHECK(finished.status == 0);
}

TEST_CASE("a run whose streams ignore waits does not give those weights") {
  Rig rig;
  const std::vector<float> expected = rig.train("", "--cpu-devices 3").weights();
  const Run run = rig.attempt("", "--gpus 0,1,2", "no-waits");
  CHECK((run.status != 0 || !(relative_error(run.weights(), expected) < 1e-3)));
}

TEST_CASE("bytes on the network do not grow with the number of GPUs") {
  Rig rig;
  const auto bytes = [&](const std::string& gpus) {
    const Run run = rig.train("-n 1 -s 1", "--transport tcp --gpus " + gpus, "no-pinning");
    CHECK_THAT(run.output, Says("cannot pin"));
    return std::pair{run.number("/shards/0/bytes_received"), run.number("/shards/0/bytes_sent")};
  };
  const auto one = bytes("0");
  CHECK(one.first > 0);
  CHECK(bytes("0,1,2,3") == one);
}

TEST_CASE("float16 lowers a loss scale that overflows and still learns", "[slow]") {
  Rig rig;
  const char* launch = GENERATE("", "-n 2 -s 2");
  const Run run =
      rig.train(launch, "--gpus 0,1 --dtype float16 --loss-scale 16777216 --num-epochs 12");
  const std::vector<double> scales = run.series("train", "loss-scale");
  CHECK(scales.front() == 16777216);
  CHECK(std::ranges::is_sorted(scales, std::greater()));
  CHECK(scales.back() < scales.front() / 8);
  CHECK(scales.back() >= 256);
  CHECK(run.number("/val_accuracy") > 0.9);
}

TEST_CASE("a run that is resumed in another type says so") {
  Rig rig;
  const std::string flags = "--network mlp --gpus 0 --max-steps ";
  const Run first = rig.train("", flags + "1 --dtype bfloat16");
  const Words more = words(flags + "2 --batch-size 12 --allow-changes --resume", {first.directory});
  CHECK_THAT(simulate(rig.runs.train_command("", rig.data, more)).output,
             Says("--dtype was bfloat16 before the checkpoint, and is now float32"));
}

TEST_CASE("deterministic runs on GPUs give equal bytes") {
  Rig rig;
  const std::string flags = "--gpus 0,1 --dtype bfloat16 --deterministic --dropout 0.2";
  CHECK((rig.train("", flags).model_bytes() == rig.train("", flags).model_bytes()));
}

TEST_CASE("a GPU that cannot be used ends the run with its cause", "[slow]") {
  Rig rig;
  const auto [flags, quirk, cause] = GENERATE(table<const char*, const char*, const char*>(
      {{"--gpus 0", "no-driver", "this host has no NVIDIA driver"},
       {"--gpus 0", "old-driver", "the NVIDIA driver supports CUDA 11.4"},
       {"--gpus 0,7", "", "there is no GPU 7. This host has 4 GPUs"},
       {"--gpus 0 --dtype bfloat16", "turing", "Use --dtype float16"},
       {"--gpus 0 --batch-size 9000", "small", "does not fit in the memory of gpu:0"},
       {"--gpus 0 --batch-size 800", "small", "out of memory on gpu:0"},
       {"--gpus 0,1 --network resnet --num-layers 8", "add-faults", "error"},
       {"--gpus 0 --dtype float16 --lr 1e6 --network mlp --num-epochs 9", "", "diverged"}}));
  const Run run = rig.attempt("", flags, quirk);
  INFO(run.output);
  CHECK(run.status == 1);
  CHECK_THAT(run.output, Says(cause));
  CHECK_FALSE(std::filesystem::exists(run.directory / "model.safetensors"));
}

}  // namespace
}  // namespace paceline::test
