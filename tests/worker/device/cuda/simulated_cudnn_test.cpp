// How layers choose among cuDNN's methods, and what stands in when those fail.

#include "tests/worker/device/cuda/simulated_runs.h"

namespace paceline::test {
namespace {

// Of prepare_layer.cpp. The engines' numbers are those in simulation/engines.cpp.
std::string prepare(const std::string& arguments, const std::string& quirks = "") {
  Words command = words(arguments);
  command.insert(command.begin(), PREPARE_LAYER);
  return simulate(command, quirks).output;
}

TEST_CASE("the calls to cuDNN match the CPU device") {
  const Finished finished = selftest("--gpus 0 --only tuned");
  check_passes(finished);
  CHECK(finished.count("; cuDNN ") >= 27);
  CHECK(finished.count(", fused") >= 6);
  CHECK(finished.count("; cuDNN, ") >= 10);
  CHECK(finished.count("differ") == 0);
}

TEST_CASE("whatever cuDNN refuses or gets wrong is computed another way") {
  const char* quirks = GENERATE("no-16-bit-convolutions refuses-layers",
                                "nan-engine reversing-engine omitting-engine wrong-layers");
  const Finished finished = selftest("--gpus 0 --dtype float16 --only tuned", quirks);
  INFO(finished.output);
  CHECK(finished.count(" 0 failed") == 1);
}

TEST_CASE("the fastest plan is taken unless results must repeat") {
  CHECK_THAT(prepare("plain bfloat16 fastest", "slow-engine-0"),
             Says("[cuDNN 1t 1t 1t] fallback []"));
  CHECK_THAT(prepare("plain bfloat16 fastest", "slow-engine-1"),
             Says("[cuDNN 0t 0t 0t] fallback []"));
  CHECK_THAT(prepare("plain bfloat16 deterministic", "slow-engine-1"),
             Says("[cuDNN 1t 1t 1t] fallback []"));
}

TEST_CASE("a first layer with a stride is folded") {
  CHECK_THAT(prepare("first bfloat16 deterministic"), Says(", folded, 16 channels] fallback []"));
}

TEST_CASE("bias and ReLU are fused only where that is right and faster") {
  CHECK_THAT(prepare("bias-relu float16 fastest", "slow-unfused"), Says("fused] fallback []"));
  CHECK_THAT(prepare("bias-relu float16 fastest", "slow-fused"),
             !Says("fused]") && Says("fallback []"));
  CHECK_THAT(prepare("bias-relu float16 library", "no-fusion"),
             !Says("fused]") && Says("fallback []"));
  CHECK_THAT(prepare("bias-relu float16 deterministic", "slow-unfused"),
             !Says("fused]") && Says("fallback []"));
}

TEST_CASE("a kernel says why it fell back") {
  const auto [arguments, quirks, method, reason] =
      GENERATE(table<const char*, const char*, const char*, const char*>(
          {{"plain float32 deterministic", "nan-engine", "[cuDNN 1t 1t 1t]",
            "engine 2: its result is not finite"},
           {"plain bfloat16 deterministic", "reversing-engine", "[cuDNN 1t 1t 1t]",
            "engine 3: its result is wrong"},
           {"accumulating bfloat16 deterministic", "omitting-engine", "[cuDNN 4t 1t 4t]",
            "for the input's gradient, cuDNN's engine 4: its result is wrong"},
           {"bias-relu float16 library", "omitting-engine", ", fused]",
            "for the output, cuDNN's engine 4: its result is wrong"},
           {"plain float16 deterministic", "plain-engine", "[cuDNN 1 1 1]",
            "no plan with tensor cores runs"},
           {"first bfloat16 fastest", "no-16-channels", ", 4 channels]",
            "[in another form, cuDNN has no plan"},
           {"plain float16 fastest", "no-heuristics", "[cuDNN 10 10 10]", "only a last resort"},
           {"plain float16 fastest", "no-16-bit-convolutions", ", in float32]",
            "[float32 stands in, as cuDNN has no plan"},
           {"batch-norm float16 fastest", "refuses-layers", "[own kernel]", "NOT_SUPPORTED"},
           {"response-norm float32 fastest", "wrong-layers", "[own kernel]", "results differ"}}));
  CHECK_THAT(prepare(arguments, quirks), Says(method) && Says(reason));
}

TEST_CASE("our own kernel is no fallback where cuDNN has none") {
  const char* arguments = GENERATE("response-norm bfloat16 library", "batch-norm float32 library",
                                   "batch-norm float16 deterministic");
  CHECK_THAT(prepare(arguments, "refuses-layers"), Says("[own kernel] fallback []"));
}

TEST_CASE("a card before Turing needs a cuDNN that still has its kernels") {
  const std::string flags = "--gpus 0 --only rounding --dtype float16";
  const Finished refused = selftest(flags, "volta");
  CHECK(refused.status == 1);
  CHECK_THAT(refused.output, Says("cuDNN 9.11.0 cannot run on gpu:0") && Says("cu12<9.11"));
  check_passes(selftest(flags, "volta old-cudnn"));
}

TEST_CASE("only a GPU that works alone tries the persistent batch norm of cuDNN") {
  Rig rig;
  const std::string flags = " --network resnet --num-layers 8 --dtype float16 --max-steps 1";
  CHECK(rig.attempt("", "--gpus 0,1" + flags, "no-persistent").status == 0);
  CHECK_THAT(rig.attempt("", "--gpus 0" + flags, "no-persistent").output,
             Says("no persistent kernel is used"));
}

}  // namespace
}  // namespace paceline::test
