#include "worker/train/loop/program_state.h"

#include "common/base/random.h"
#include "tests/support/catch.h"

namespace paceline {
namespace {

const ProgramState kState{.identity = {7, true, 100, 0xFEDC'BA98'7654'3210, false, 55},
                          .global_batch = 8,
                          .warmup_epochs = 0.1,
                          .position = {12, 1, 40, {{3, 5}, {30, 40}}},
                          .phase = Phase::kValidating,
                          .loss_scale = LossScale(512, 1999),
                          .saved_step = 10,
                          .dtype = DType::kBFloat16,
                          .inheritance = {.origin = Inheritance::Origin::kDescribed,
                                          .file = "w",
                                          .network = "mlp",
                                          .input = {{1, 2, 3}},
                                          .classes = 2,
                                          .class_names = {"b", "a"},
                                          .label_offset = -1,
                                          .resize = 0,
                                          .mean = {0.1F},
                                          .deviation = {58.393F}},
                          .recipe = {{"learning rate", {"0.5, constant", {{"--lr", "0.5"}}}}},
                          .run = "r"};

void resume_as(const RunIdentity& identity, bool allow_changes = false) {
  require_same_run(kState, {.identity = identity, .recipe = kState.recipe}, allow_changes);
}

TEST_CASE("the program state comes back from its text") {
  const ProgramState state = decode_program_state(encode(kState));
  CHECK((state.identity == kState.identity && state.position == kState.position));
  CHECK((state.global_batch == 8 && state.warmup_epochs == 0.1 && state.saved_step == 10));
  CHECK(state.phase == Phase::kValidating);
  CHECK(state.dtype == DType::kBFloat16);
  CHECK((state.inheritance == kState.inheritance && state.recipe == kState.recipe));
  CHECK(state.run == "r");
  LossScale scale = state.loss_scale.value();
  scale.after_step(false);
  CHECK(scale.value() == 1024);
}

TEST_CASE("any position comes back from the program state's text") {
  Random random(GENERATE(range(0, 50)));
  Position position{
      .step = random.below(100), .epoch = random.below(3), .cursor = random.below(41)};
  for (std::uint64_t at = 0; at < position.cursor; ++at) {
    if (random.below(2) == 0) position.owe({{at, at + 1}});
  }
  const ProgramState state{.identity = {.samples = 40}, .position = position};
  CHECK(decode_program_state(encode(state)).position == position);
}

TEST_CASE("a program state that cannot be is refused with the field named") {
  const auto [good, bad, text] = GENERATE(table<std::string, std::string, std::string>(
      {{R"("format":1)", R"("format":2)", "format 2"},
       {"paceline-worker", "other", "'program'"},
       {R"("cursor":40)", R"("cursor":101)", "'cursor'"},
       {R"("step":12)", R"("step":-1)", "'step'"},
       {"[30,40]", "[30,41]", "'owed'"},
       {"[30,40]", "[4,9]", "'owed'"},
       {R"("global_batch":8)", R"("global_batch":0)", "'global_batch'"},
       {"validating", "resting", "'phase'"},
       {"bfloat16", "int4", "int4"},
       {"512.0", "0", "'loss_scale'"},
       {R"("epoch":1,)", "", "'epoch'"},
       {"{", "", "--init-from"}}));
  std::string state = encode(kState);
  state.replace(state.find(good), good.size(), bad);
  CHECK_THROWS_WITH(decode_program_state(state), Says(text));
}

TEST_CASE("a resumed run with another seed or mode or training set is told each difference") {
  CHECK_NOTHROW(resume_as(kState.identity));
  CHECK_THROWS_WITH(resume_as({8, false, 100, 0x1234'5678'0000'0000}),
                    Says("--seed 7, and this run has 8") && Says("was async") &&
                        Says("labels fedcba98, and this run's is 100 images with labels 12345678"));
  CHECK_THROWS_WITH(resume_as({7, true, 100}), Says("synthetic") && !Says("--seed"));
  RunIdentity paced = kState.identity;
  paced.paced = true;
  CHECK(decode_program_state(encode({.identity = paced})).identity == paced);
  CHECK_THROWS_WITH(resume_as(paced), Says("made-up updates"));
  CHECK_THROWS_WITH(resume_as(paced, true), Says("made-up updates"));
}

TEST_CASE("other images or a forgotten flag end a resume unless the change is allowed") {
  ProgramState now = kState;
  now.identity.images = 56;
  now.recipe["learning rate"] = {"0.1, constant"};
  CHECK_THROWS_WITH(require_same_run(kState, now, false),
                    Says("other images") && Says("It had --lr 0.5") && Says("--allow-changes"));
  CHECK_NOTHROW(require_same_run(kState, now, true));
  ProgramState first_release{.identity = kState.identity};
  first_release.identity.images.reset();
  CHECK_NOTHROW(require_same_run(first_release, now, false));
}

TEST_CASE("the state of a run with very many inherited class names fits in a checkpoint") {
  ProgramState state = kState;
  state.inheritance.class_names.assign(100'000, "n01440764");
  CHECK(encode(state).size() < 1 << 20);
}

}  // namespace
}  // namespace paceline
